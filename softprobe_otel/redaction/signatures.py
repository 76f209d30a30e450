"""The signatures that this process has made lately, by which one in a request is told from data that looks like one."""

from __future__ import annotations

import base64
import contextlib
import re
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from urllib.parse import unquote

from softprobe_otel.redaction import jwts
from softprobe_otel.redaction.placeholders import for_literal
from softprobe_otel.redaction.secrets import Secrets
from softprobe_otel.tape.format import Setup

_KEPT = 4096
_TAIL = 16  # an ECDSA signature ends alike in DER and in a JWT
_WORD = re.compile(r"(?<![\w+/-])[\w+/-]{22,1400}+(?![\w+/-])", re.ASCII)
_HEX = re.compile(r"(?:[0-9a-fA-F]{2}){16,}")


@dataclass(repr=False)
class Signing:
    """How a signature was made. `key` is an HMAC's key, or the secret number of a private key in hex."""

    key: bytes
    is_hmac: bool
    message: bytes = b""  # kept only if it is a JWT's header and claims
    was_sent: bool = False
    was_received: bool = False  # a server in this very process made it, and the program only passes it on

    def key_texts(self) -> list[str]:
        """Return the ways in which the program may have been given the key, the plain one first if there is one."""
        plain = [self.key.decode()] if re.fullmatch(rb"[ -~]+\s*", self.key) else []
        encoded = (encode(self.key).decode() for encode in (base64.b64encode, base64.urlsafe_b64encode))
        return [*plain, *encoded, self.key.hex(), self.key.hex().upper()]


_recent: OrderedDict[bytes, Signing] = OrderedDict()


def note_signature(signature: bytes, key: bytes, message: object, *, is_hmac: bool) -> None:
    """Remember a signature. A key that is itself an HMAC counts as the key that it was derived from."""
    root = _recent.get(key[-_TAIL:])
    unsigned = message if isinstance(message, bytes) and message.startswith(b"eyJ") and len(message) < 1 << 16 else b""
    _recent.pop(signature[-_TAIL:], None)
    _recent[signature[-_TAIL:]] = Signing(root.key if root else key, is_hmac, unsigned)
    if len(_recent) > _KEPT:
        _recent.popitem(last=False)


def forget_signatures() -> None:
    """Drop all signatures and their keys."""
    _recent.clear()


def signing_of(signature: bytes) -> Signing | None:
    """Return how this process made a signature, or None if it did not."""
    return _recent.get(signature[-_TAIL:])


def signings_in(text: str) -> Iterator[Signing]:
    """Yield how each of this process's signatures in `text` was made. They may be in hex, base64, or both."""
    for word in _WORD.findall(text) if _recent else ():
        decoded = b""
        with contextlib.suppress(ValueError):
            decoded = base64.urlsafe_b64decode(word + "==")
        in_hex = _HEX.findall(word) + _HEX.findall(decoded.decode("latin-1"))
        found = map(signing_of, [decoded, *map(bytes.fromhex, in_hex)])
        yield from (signing for signing in found if signing and not signing.was_received)


def note_received(text: str) -> None:
    """Note that the signatures in an answer are not the program's, unless it sent them first."""
    for signing in signings_in(unquote(text)) if _recent else ():
        signing.was_received = not signing.was_sent


def signer(secrets: Secrets, scope: str, signing: Signing) -> str:
    """Return the placeholder of an HMAC's key, or nothing for a key that cannot be recognised in another run."""
    texts = signing.key_texts() if signing.is_hmac else []
    plain = [text.strip() for text in texts[:1] if text.encode() == signing.key]
    given = next((text for text in plain + texts if text in secrets.known.names), plain[0] if plain else "")
    return given and secrets.for_request_credential(scope, "signing key", given)


def verdict(secrets: Secrets, key: bytes, message: bytes, signature: bytes, *, is_hmac: bool, is_valid: bool) -> bool:
    """Return whether a JWT's signature counts as valid under an HMAC's key or a public key.

    A recording puts each success on the tape. A stand-in signature is valid where its real one was.
    """
    known, unsigned = secrets.known, message.decode("latin-1")
    encoded = jwts.encode(signature)
    names = known.names.get(f"{unsigned}.{encoded}", []) + known.names.get(encoded, [])
    identifier = jwts.signed_token_id(unsigned, signature)
    if not (identifier or (known.sink and names)):
        return is_valid
    if is_hmac:
        shown = signer(secrets, "jwt", Signing(key, is_hmac)) or for_literal("a binary key", guessable=False)
    else:
        shown = for_literal(key.hex(), guessable=False)
    if identifier:
        return shown in known.recorded.credentials.get(f"verified {identifier.hex()}", ())
    if is_valid and known.sink:
        known.sink.remember(Setup(credentials={f"verified {jwts.token_id(name).hex()}": [shown] for name in names}))
    return is_valid
