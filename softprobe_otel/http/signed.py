"""Takes out of a signed request what differs each time it is signed, and leaves who signed it.

docs/logins.md gives the same rules.
"""

from __future__ import annotations

import base64
import contextlib
import datetime
import email.utils
import functools
import hashlib
import re
import struct
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from softprobe_otel.redaction import jwts, signatures
from softprobe_otel.redaction.placeholders import MARK, PLACEHOLDER, placeholder
from softprobe_otel.redaction.secret_names import snake_case
from softprobe_otel.redaction.secrets import Secrets
from softprobe_otel.redaction.values import is_opaque
from softprobe_otel.tape.format import encode_sorted

Fields = dict[str, Any]
IsNow = Callable[[float, float], bool]

_ROLES = {
    "authorization": r"authorization$",
    "named signature": r"^(oauth_signature|api_sig|appsecret_proof)$",  # beside which the request names its account
    "signature": r"(^|_)(signature|sig|sign|signed|hmac|mac|proof)(_v_\d+|_sha_\d+|_\d+)?$",
    "possible signature": r"(^|_)(hash|digest|checksum|token|auth|authent|s)$",
    "oauth stamp": r"^oauth_(nonce|timestamp)$",
    "nonce": r"(^|_)(c?nonce(_?str)?|salt|rand(om)?)$",
    "range": r"(^|_)(start|end|from|to|since|until|min|max)_",
    "time": r"(^|_)(time_?stamp|time|ts|t|date|datetime|created|epoch)$",
    "expiry": r"(^|_)(expires|exp)$",
}
_LONGEST_LIFE_S = 7 * 86400
_SHORTEST_NONCE = 8
_BODY_DIGESTS = ("content-md5", "content-digest", "digest", "x-ms-content-sha256")  # the body itself is matched
_CHECKS_SIGNATURES = re.compile(r"(?i)verif|validat|check")
_ENCODED = re.compile(r"(?=.*[A-Za-z])[\w+/=%~,:.-]{27,}", re.ASCII)  # SHA-1 in base64 is the shortest
_SAS_TIMES = ("st", "se", "skt", "ske")
_PARAMETER = re.compile(r'(?<![\w-])([\w-]++)=(?:"([^"]*)"|([^\s,&;]*))')
_ACCOUNT_THEN_SIGNATURE = re.compile(r"(?i)SharedKey(Lite)?|AWS|OSS|OBS|acs|APIAuth.*|amx|.*hmac.*")
_ACCOUNT_PARAMETERS = ("username", "realm", "sr", "skn", "type")
_KEY_ID = re.compile(r"(?i)(key_?)?id|credential|(api|access|client|app)[_-]?(key|id|token)")
_NTLM = b"NTLMSSP\0"


class SignedRequest:
    """Edits the headers, query and top-level body fields of one request.

    `is_now` tells whether a time, in seconds since 1970, is when the request was made, or at most so many seconds
    later. Without `names_key`, an HMAC's key is left out.
    """

    def __init__(self, secrets: Secrets, scope: str, is_now: IsNow, *, names_key: bool) -> None:
        self._secrets, self._scope, self._is_now, self._names_key = secrets, scope, is_now, names_key
        self.is_signed = False

    def normalise(self, path: str, headers: Fields, query: Fields, body: Fields) -> None:
        """Replace each signature by a placeholder for its signer, and drop its nonce and time."""
        parts = headers, query, body
        self._shared_access_signature(query)
        is_stamped = any(self._is_stamp(name, value) for part in parts for name, value in part.items())
        # With no sight of the signing, a signature beside a nonce or the time is taken for the request's own.
        # So is a `sign`, which is what APIs that hash their secret with the fields call the result.
        by_name = (is_stamped or "sign" in query or "sign" in body) and not _CHECKS_SIGNATURES.search(path)
        signed = []
        for part in parts:
            for name, value in part.items():
                if not isinstance(value, str):
                    continue
                if shown := self._own_token(value):
                    part[name] = shown
                elif shown := self._signature(name, value, is_stamped=is_stamped, by_name=by_name):
                    part[name] = shown
                    signed.append(part)
        if not signed:
            return
        self.is_signed = True
        for part in parts:
            has_times = part is headers or any(part is one for one in signed)
            for name, value in list(part.items()):
                if (has_times or _role(name) == "nonce") and self._is_stamp(name, value):
                    del part[name]
        for name in _BODY_DIGESTS:
            headers.pop(name, None)
        if "signature-input" in headers:  # RFC 9421
            headers["signature-input"] = re.sub(r";(created|expires|nonce)=[^;,]*", "", headers["signature-input"])

    def _is_stamp(self, name: str, value: Any) -> bool:
        """Return whether a field is a nonce, or the time of signing or of the signature's expiry."""
        role = _role(name)
        if role in ("time", "expiry"):
            seconds = _seconds(str(value)) if role == "time" or str(value).isdecimal() else None
            return seconds is not None and self._is_now(seconds, _LONGEST_LIFE_S if role == "expiry" else 0)
        return role == "oauth stamp" or (role == "nonce" and len(str(value)) >= _SHORTEST_NONCE)

    def _shared_access_signature(self, query: Fields) -> None:
        if "sv" not in query or not isinstance(query.get("sig"), str):
            return
        if self._secrets.known.sink:
            self._secrets.for_pattern_match(query["sig"])  # it is good until it expires, so no echo may hold it
        query["sig"] = placeholder("signature")
        for name in _SAS_TIMES:
            query.pop(name, None)

    def _own_token(self, value: str) -> str | None:
        """Name a JWT that the program has signed by its lasting claims."""
        scheme, space, token = value.rpartition(" ")
        if not token.startswith("eyJ") or not (parts := jwts.JWT.fullmatch(token)):
            return None
        signing, names = next(signatures.signings_in(parts[2]), None), self._secrets.known.names
        if signing is None or (not signing.was_sent and (token in names or parts[2] in names)):
            return None
        signing.was_sent = True
        # DPoP's `ath` is a hash of the access token, which is matched itself.
        claims = {
            name: claim
            for name, claim in jwts.part_of(token, 1).items()
            if name not in jwts.PER_TOKEN_CLAIMS and name != "ath"
        }
        return scheme + space + placeholder("jwt", _digest(self._secrets.scrub_text(encode_sorted(claims).decode())))

    def _signature(self, name: str, value: str, *, is_stamped: bool, by_name: bool) -> str | None:
        role = _role(name)
        if role == "authorization" and (shown := self._authorization(value)) is not None:
            return shown
        is_possible = is_stamped and role in ("authorization", "possible signature")
        if not (is_possible or role in ("signature", "named signature")):
            return None
        signing = next(signatures.signings_in(unquote(value)), None)
        if role == "named signature":
            signing = None
        elif signing:
            signing.was_sent = True
        elif is_possible or not (by_name and (MARK in value or _ENCODED.fullmatch(value))):
            return None
        self._secrets.mask_reversibly(value)
        key = signatures.signer(self._secrets, self._scope, signing) if signing and self._names_key else ""
        return placeholder("signature", *(["by", _bare(key)] if key else []))

    def _authorization(self, value: str) -> str | None:
        """Return a signed Authorization header as its scheme and account. Nothing means: leave it as it is."""
        scheme, _, rest = value.strip().partition(" ")
        if scheme.lower() == "basic":
            return ""
        if not rest:  # Cosmos DB sends its parameters with no scheme
            scheme, rest = "", unquote(value)
        if scheme == "OAuth" or scheme.startswith(("AWS4-", "GOOG4-")):
            return ""  # `SentCredentials` knows these by their key
        if scheme.lower() in ("ntlm", "negotiate") and (account := _ntlm_account(rest)) is not None:
            return self._signed_by(scheme, rest, [account])
        named = {match[1].lower(): match[2] or match[3] or "" for match in _PARAMETER.finditer(rest)}
        if proof := next(
            (text for name, text in named.items() if _role(name) == "signature" or name == "response"), ""
        ):
            accounts = [
                self._key_id(text.partition("/")[0] if name == "credential" else text)
                if _KEY_ID.fullmatch(name)
                else text
                for name, text in sorted(named.items())
                if name in _ACCOUNT_PARAMETERS or _KEY_ID.fullmatch(name)
            ]
            return self._signed_by(scheme, proof, accounts) if accounts else None
        account, colon, proof = rest.partition(":")
        if colon and (_ACCOUNT_THEN_SIGNATURE.fullmatch(scheme) or any(signatures.signings_in(proof))):
            is_name = scheme.startswith("SharedKey")
            return self._signed_by(scheme, proof, [account if is_name else self._key_id(account)])
        return None

    def _key_id(self, value: str) -> str:
        """Return a plain account name as it is. A generated id is a credential, and may replay under another."""
        if is_opaque(value) or value in self._secrets.known.names or MARK in value:
            return self._secrets.for_request_credential(self._scope, "authorization 0", value)
        return value

    def _signed_by(self, scheme: str, proof: str, accounts: list[str]) -> str:
        self._secrets.mask_reversibly(proof)
        account = self._secrets.scrub_text(" ".join(accounts))
        readable = re.sub(r"[^A-Za-z0-9]+", "_", _bare(account))[:48]
        return f"{scheme} {placeholder('signature', 'by', readable, _digest(account)[:6])}".strip()


@functools.lru_cache(maxsize=4096)
def _role(name: str) -> str:
    words = snake_case(name[:128])
    return next((role for role, pattern in _ROLES.items() if re.search(pattern, words)), "")


def _bare(text: str) -> str:
    return PLACEHOLDER.sub(lambda found: found[0].removeprefix(MARK), text)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:10]


def _seconds(text: str) -> float | None:
    """Parse a count of seconds to nanoseconds since 1970, an ISO 8601 time or an HTTP date."""
    if re.fullmatch(r"\d{10}(\.\d+)?|\d{13}|\d{16}|\d{19}", text):
        return float(text if "." in text else text[:10])
    for parse in (datetime.datetime.fromisoformat, email.utils.parsedate_to_datetime):
        with contextlib.suppress(ValueError, OverflowError):
            moment = parse(text[:40])
            return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()
    return None


def _ntlm_account(encoded: str) -> str | None:
    """Return the domain and user of an NTLM message, bare or within SPNEGO. Its first message names nobody."""
    try:
        data = base64.b64decode(encoded)
        message = data[data.index(_NTLM) :]
        if message[8] != 3:
            return "nobody yet"
        coding = "utf-16-le" if message[60] & 1 else "latin-1"
        fields = (struct.unpack_from("<H2xI", message, at) for at in (28, 36))
        return "\\".join(message[start : start + size].decode(coding) for size, start in fields)
    except (ValueError, IndexError, struct.error):
        return None
