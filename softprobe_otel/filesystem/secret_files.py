"""Tells which files hold credentials, and finds the secrets of a real file by the placeholders of its taped form."""

from __future__ import annotations

import contextlib
import functools
import os
import re

import msgspec

from softprobe_otel.filesystem.passthrough import below
from softprobe_otel.redaction.judging import Syntax, is_credential as is_credential_value
from softprobe_otel.redaction.placeholders import MARK, PLACEHOLDER_BYTES
from softprobe_otel.redaction.replacements import apply_edits, without_overlaps
from softprobe_otel.redaction.secret_names import Label, label_of
from softprobe_otel.redaction.secrets import Secrets
from softprobe_otel.redaction.values import is_distinctive

_IN_HOME = (
    ".ssh .aws .azure .gnupg .kube .docker .oci .boto .netrc _netrc .pgpass .npmrc .pypirc .git-credentials "
    ".vault-token .databrickscfg .huggingface .config/gcloud .config/gh .config/anthropic .config/openai"
)
_MOUNTED = ("/run/secrets", "/var/run/secrets")
_NAMED_BY = (
    "GOOGLE_APPLICATION_CREDENTIALS AWS_SHARED_CREDENTIALS_FILE AWS_CONFIG_FILE AWS_WEB_IDENTITY_TOKEN_FILE "
    "AZURE_FEDERATED_TOKEN_FILE KUBECONFIG NETRC SSL_CERT_FILE SSL_CERT_DIR REQUESTS_CA_BUNDLE CURL_CA_BUNDLE"
)
_DOTENV = re.compile(r"\.env(\..*|rc)?|\.flaskenv|.*\.env")
_KEY_FILE = re.compile(
    r".*\.(key|pem|p8|p12|pfx|ppk|jks|keystore|kdbx|token|secret)|id_(rsa|dsa|ecdsa|ed25519)(_\w+)?"
    r"|[._]netrc|\.(npmrc|pypirc|pgpass|git-credentials|htpasswd)|kubeconfig"
    r"|\.?(credentials|secrets?|token|client_secrets?[\w.-]*|service[_-]?account[\w.-]*)(\.(json|toml|ya?ml|ini|pickle))?"
    r"|\.?(key|token|[\w.-]*(api[_-]?(key|token)|(secret|private|openai|anthropic)[_-]key|access[_-]token))(\.txt)?",
    re.IGNORECASE,
)
_SECRETS_FOLDER = re.compile(r"(?i)/([\w.-]*[._-])?(secrets?|credentials|creds)(/[^/]+)?$")
_STARTS_AS_KEY = re.compile(rb"\s*-----BEGIN [A-Z ]*PRIVATE KEY(?!-----[\s.]*-----END)")
_KEY_IN_JSON = re.compile(rb'"private_key"\s*:\s*"-----BEGIN')
_ANY_SECRET = rb"(-----BEGIN[^-]+-----[^-]+-----END[^-]+-----|\S+?)"


@functools.lru_cache(maxsize=8)
def _credential_folders(home: str, *named: str) -> tuple[str, ...]:
    return below([*(os.path.join(home, name) for name in _IN_HOME.split()), *_MOUNTED, *filter(os.path.isabs, named)])


def is_credential(path: str) -> bool:
    """Return whether a path lies where cloud libraries look for credentials. Not even its existence is taped."""
    named = (os.environ.get(variable, "") for variable in _NAMED_BY.split())
    return (path + os.sep).startswith(_credential_folders(os.path.expanduser("~"), *named))


def is_dotenv(path: str) -> bool:
    """Return whether a path is named as a dotenv file."""
    return bool(_DOTENV.fullmatch(os.path.basename(path)))


def is_key_file(path: str, data: bytes) -> bool:
    """Return whether a file holds credentials, by its name, its folder or its content."""
    if _KEY_FILE.fullmatch(os.path.basename(path)) or path.startswith(("/proc/", "/etc/")) or is_credential(path):
        return True
    if _is_lone_secret(path, data):
        return True
    return len(data) < 1 << 15 and bool(_STARTS_AS_KEY.match(data) or _KEY_IN_JSON.search(data))


def _is_lone_secret(path: str, data: bytes) -> bool:
    """Return whether a file is one value under a credential's name or in a folder of secrets, as Docker keeps them."""
    folder, name = os.path.split(path)
    stem, value = name.removesuffix(".txt"), data[:4097].decode(errors="replace").strip()
    if not value or len(data) > 4096 or "\n" in value or value.startswith(("{", "[", "#")):
        return False
    label = label_of(stem)
    if _SECRETS_FOLDER.search(folder):
        return label is not None or is_credential_value(Label.PASSWORD, stem, value, Syntax.NEARBY)
    return label is not None and is_credential_value(label, stem, value, Syntax.LINE)


def secrets_in(real: bytes, taped: bytes) -> list[tuple[bytes, bytes]] | None:
    """Pair each placeholder of a taped file with what the real one has there. None means that more differs."""
    first, *pieces = PLACEHOLDER_BYTES.split(taped)
    if not real.startswith(first):
        return None
    at, values = len(first), []
    for piece in pieces:  # piece by piece, so that a tape cannot make the search backtrack for ever
        if not (found := re.compile(_ANY_SECRET + (re.escape(piece) or rb"(?!\S)")).match(real, at)):
            return None
        at = found.end()
        values.append(found[1])
    return list(zip(PLACEHOLDER_BYTES.findall(taped), values, strict=True)) if at == len(real) else None


def adopt_real_secrets(real: bytes, taped: bytes, secrets: Secrets) -> bool:
    """Have each secret of the real file match as the taped one's placeholder. Return whether nothing else differs."""
    pairs = secrets_in(real, taped)
    if pairs is None and len(real) == len(taped):  # binary data has stand-ins of the secrets' own length
        places = without_overlaps(secrets.known.literals.find(taped))
        if apply_edits(real, places) == apply_edits(taped, places):
            pairs = [(name, real[start:end]) for start, end, name in places]
    for name, raw in pairs or ():
        values = {raw.decode(errors="surrogateescape")}
        with contextlib.suppress(ValueError):
            values.add(msgspec.json.decode(b'"%b"' % raw))
        for value in values:
            if MARK not in value:
                secrets.known.learn(value, name.decode(), everywhere=is_distinctive(value))
    return pairs is not None
