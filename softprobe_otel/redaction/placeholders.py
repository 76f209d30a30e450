"""The format of placeholders, which survives URLs, headers, cookies, JSON and shell quoting unchanged."""

import base64
import hashlib
import re

import msgspec

from softprobe_otel.redaction import jwts

MARK = "__secret_"
PLACEHOLDER = re.compile(r"__secret_\w+?__")
PLACEHOLDER_BYTES = re.compile(PLACEHOLDER.pattern.encode())
NAMED_FOR_SOURCE = re.compile(r"__secret_(?!literal_)")
VARIABLE_PLACEHOLDER = re.compile(r"__secret_env_(\w+?)__")


def placeholder(*words: object) -> str:
    """Return the placeholder that is named by these words."""
    return f"{MARK}{re.sub(r'[^A-Za-z0-9]+', '_', '_'.join(map(str, words))).strip('_')}__"


def is_encoded_placeholder(value: str) -> bool:
    """Return whether a value is a placeholder or a same-length stand-in in base64, as in a Kubernetes Secret."""
    if not value.startswith(("X19zZWNyZXRf", "c2VjcmV0X", "c19", "c18")):
        return False
    try:
        plain = base64.b64decode(value + "==")
    except ValueError:
        return False
    return bool(re.fullmatch(rb"(__secret_\w+__|(secret|s)_[0-9a-f]+)\s*", plain))


def for_variable(name: str) -> str:
    """Return the placeholder for the value of an environment variable."""
    return placeholder("env", name)


def for_literal(value: str, *, guessable: bool) -> str:
    """Return the placeholder for a credential of unknown source: a fingerprint that is the same in any process.

    A `guessable` one's is 12 bits, which one guess in 4,096 shares: too few to confirm a guess.
    """
    digest = hashlib.sha256(b"softprobe literal " + _identity(value)).hexdigest()
    return placeholder("literal", digest[: 3 if guessable else 10])


def _identity(value: str) -> bytes:
    """Return what is fingerprinted: the value, or a JWT's lasting claims, since it may be signed afresh in each run."""
    if value.startswith("eyJ") and value.count(".") == 2:
        claims = jwts.part_of(value, 1)
        if lasting := {name: claims[name] for name in claims.keys() - jwts.PER_TOKEN_CLAIMS}:
            return msgspec.json.encode(lasting, order="deterministic")
    return value.encode(errors="surrogatepass")
