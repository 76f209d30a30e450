"""The random values of an OAuth or OpenID Connect login: left out of requests, and put back into their answers."""

from __future__ import annotations

import hashlib
import re
from typing import Any
from urllib.parse import quote, quote_plus

from softprobe_otel.redaction import jwts, stand_ins
from softprobe_otel.redaction.placeholders import placeholder
from softprobe_otel.redaction.replacements import Literals, apply_edits, without_overlaps
from softprobe_otel.redaction.secrets import Secrets

_PKCE = re.compile(r"[\w.~=-]{32,256}", re.ASCII)
_PLAIN = re.compile(r"[a-z/_-]{,15}|.{,7}")  # no generator made it, and its echoes could not be told from other text
_ACCESS_TOKEN = re.compile(rb'"access_token"\s*:\s*"([^"\\]+)"')
_JWT = re.compile(jwts.JWT.pattern.encode())


class LoginNonces:
    """Follows the `state` and `nonce` of an episode's logins. The server only hands them back."""

    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets
        self._sent = Literals()  # from this run's values to their names
        self._echoes = Literals()  # from the recording's values to this run's

    def normalise(self, *parts: dict[str, Any]) -> dict[str, str]:
        """Replace the random values among a request's fields. Return those of a login that it starts, by name."""
        started = {}
        for part in parts:
            for name in part.keys() & {"code_challenge", "code_verifier"}:
                if isinstance(part[name], str) and _PKCE.fullmatch(part[name]):
                    self._secrets.mask_reversibly(part[name])
                    part[name] = placeholder(name)
            if "client_id" in part and ("response_type" in part or "redirect_uri" in part):
                for name in part.keys() & {"state", "nonce"}:
                    if isinstance(value := part[name], str) and not _PLAIN.fullmatch(value):
                        started[name] = value
                        for form in _forms(value):
                            self._sent.add(form, f"<{name}>".encode())
        for part in parts if self._sent.replacements else ():
            for name, value in part.items():
                if isinstance(value, str):
                    data = _replaced(self._sent, value.encode(errors="surrogatepass"))
                    part[name] = data.decode(errors="surrogatepass")
        return started

    def pair(self, recorded: dict[str, str], sent: dict[str, str]) -> None:
        """Note that this run sent other values than the recording did."""
        for name in recorded.keys() & sent.keys():
            if recorded[name] != sent[name] and not _PLAIN.fullmatch(recorded[name]):
                for old, new in zip(_forms(recorded[name]), _forms(sent[name]), strict=True):
                    self._echoes.add(old, new)

    @property
    def has_echoes(self) -> bool:
        """Whether an answer may hold a value that must become this run's."""
        return bool(self._echoes.replacements)

    def in_answer(self, data: bytes) -> bytes:
        """Return part of an answer with this run's values, also among the claims of its stand-in tokens."""
        if b"eyJ" not in data:
            return _replaced(self._echoes, data)
        access_token = _ACCESS_TOKEN.search(data)

        def changed(found: re.Match[bytes]) -> bytes:
            token, changes = found[0].decode(), {}
            claims = jwts.part_of(token, 1)
            if nonce := self._echoes.replacements.get(str(claims.get("nonce")).encode()):
                changes["nonce"] = nonce.decode()
            if access_token and "at_hash" in claims and access_token[1] != found[0]:
                bits = re.search("256|384|$", str(jwts.part_of(token, 0).get("alg")))
                digest = hashlib.new(f"sha{(bits and bits[0]) or 512}", access_token[1]).digest()
                changes["at_hash"] = jwts.encode(digest[: len(digest) // 2])
            return stand_ins.with_changed_claims(self._secrets.known, token, changes).encode()

        return _replaced(self._echoes, _JWT.sub(changed, data))


def _forms(value: str) -> list[bytes]:
    raw = value.encode(errors="replace")
    return [
        raw,
        *(text.encode() for text in (quote(raw, safe=""), quote_plus(raw), quote(raw), quote(quote_plus(raw)))),
    ]


def _replaced(literals: Literals, data: bytes) -> bytes:
    return apply_edits(data, without_overlaps(edits)) if (edits := literals.find(data)) else data
