"""Finds credentials in bytes and replaces them with placeholders."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import msgspec

from softprobe_otel.redaction import labelled
from softprobe_otel.redaction.bodies import (
    JSON_START,
    Scrubbed,
    Search,
    decoded_blocks,
    holds_bytes,
    keeping_lengths,
    rewrite_body,
)
from softprobe_otel.redaction.encoded import Fit
from softprobe_otel.redaction.placeholders import MARK
from softprobe_otel.redaction.replacements import Edit, apply_edits, without_overlaps
from softprobe_otel.redaction.secret_names import (
    KEY_FORMATS,
    PRIVATE_KEY,
    Secrecy,
    is_distinctive,
    is_password,
    is_stand_in,
    is_subject,
    looks_generated,
    secrecy,
)
from softprobe_otel.redaction.secrets import Secrets
from softprobe_otel.tape import codings
from softprobe_otel.tape.fields import places
from softprobe_otel.tape.format import encode_sorted
from softprobe_otel.tape.spool import Spool

_JSON_FIELD = re.compile(
    rb'"(?<=[yYnNtTdDeElL]")(?=\s*:\s*")(?i:%b)\s*:\s*"(?!(?:\w+ )?__secret_\w+?__")((?:[^"\\]++|\\.)++)"'
    % b"|".join(b'(?<=%b")' % ending.encode() for ending in labelled.ENDINGS)
)
_URL_PASSWORD = re.compile(rb"://[^\s/:@\"'\\]*:([^\s/\"'\\?#]+)@(?=[\w\[])")
_URL_USER = re.compile(rb"://(?!__secret_)([\w-]{16,}):?@(?=\w)")
_URL_PATH = re.compile(rb'"url":"\w+://[^/"]*([^"]*)"}\Z')
_MARK = MARK.encode()
_PLACEHOLDER = re.compile(rb"%b(?:literal_[0-9a-f]{1,10}|env_[A-Z_\d]{1,40})__" % _MARK)
_LONGEST_NAME = 64
_BLOB = 64 << 10
_ENDS_A_KEY = b"-_\\\r\n"
_AT, _DASH, _BACKSLASH = b"@-\\"


class Scrubber:
    def __init__(self, secrets: Secrets) -> None:
        self.secrets = secrets

    def scrub(self, data: bytes, scope: str | None = None) -> bytes:
        """`scope` names whom a request is for; an answer has none."""
        fit = None if scope else self.secrets.known.fit
        edits = self.find(data, scope, fit=fit)
        if edits and fit and holds_bytes(data):
            edits = keeping_lengths(data, edits, fit)
        return apply_edits(data, edits) if edits else data

    def scrub_json(self, data: bytes) -> bytes:
        """For JSON that is stored as JSON, and so must stay valid and sorted."""
        return resorted(scrubbed) if (scrubbed := self.scrub(data)) is not data else data

    def scrub_text(self, text: str) -> str:
        return self.scrub(text.encode(errors="backslashreplace")).decode(errors="replace")

    def find(
        self, data: bytes, scope: str | None = None, *, is_json: bool = True, fit: Fit | None = None
    ) -> list[Edit]:
        # These searches come first because they learn secrets, which may stand elsewhere in the same data.
        secrets = self.secrets
        edits: list[Edit] = []
        found = labelled.elsewhere(data)
        if labelled.AT_COLON.search(data):
            if is_json:
                edits += self._in_json_fields(data, scope)
            found += labelled.after_colons(data)
        if _AT in data:
            edits += self._in_url_passwords(data)
        if (words := secrets.known.encoded.long_words(data)) and _PLACEHOLDER.fullmatch(words):
            words = b""  # as in most requests, whose one long word stands for their key
        if words:
            keylike = _without_blobs(words) if len(words) > _BLOB else words
            for byte, trigger, key_format in KEY_FORMATS:
                # `in` would first try the trigger as a number, at thrice the cost.
                if byte in keylike and keylike.find(trigger) >= 0:
                    edits += [self._spot(match, key_format.groups) for match in key_format.finditer(data)]
            if _DASH in data and data.find(b"PRIVATE KEY-----") >= 0:
                edits += [self._spot(match, 0) for match in PRIVATE_KEY.finditer(data)]
        if secrets.redact.patterns:
            edits += self._by_users_patterns(data)
        for start, end, value, guessable in found:
            edits.append((start, end, secrets.for_labelled_value(value, guessable=guessable).encode()))
        if secrets.known.literals.replacements:
            edits += self._known(data) if 0 in data or _BACKSLASH in data else secrets.known.literals.find(data)
        if words:
            edits += list(secrets.known.encoded.find(data, words, fit, edits))
        return without_overlaps(edits) if edits else edits

    def _known(self, data: bytes) -> list[Edit]:
        edits = self.secrets.known.literals.find(data)
        if 0 in data or (_BACKSLASH in data and data.find(b"\\u0000") >= 0):
            edits += self.secrets.known.wide.find(data)
        return edits

    def _in_json_fields(self, data: bytes, scope: str | None) -> Iterator[Edit]:
        for match in _JSON_FIELD.finditer(data):
            opening = data.rfind(b'"', max(match.start() - _LONGEST_NAME, 0), match.start())
            name = data[opening + 1 : match.start()].decode("latin-1") if opening >= 0 else ""
            if (_MARK in match[1] and scope is None) or " " in name or secrecy(name) is not Secrecy.CERTAIN:
                continue
            try:
                value = msgspec.json.decode(b'"%b"' % match[1])
            except ValueError:
                value = match[1].decode("latin-1")
            if name.lower() == "cookie" and "=" not in value:
                continue
            if name.lower().endswith("authorization") and not _authorises(value):
                continue
            if scope is not None:
                shown = self.secrets.for_request_credential(
                    scope, name, value, exact=_is_data(name, value, scope, data)
                )
            elif name.lower().endswith("authorization") and re.fullmatch(r"[A-Za-z]{1,12} \S{8,}", value):
                scheme, _, token = value.partition(" ")
                shown = f"{scheme} {self.secrets.for_response_credential(name, token)}"
            elif name.lower().endswith("cookie"):
                shown = re.sub(r"([^\s;=]+)=([^;]+)", self._issue_cookie, value, count=int(name.lower() != "cookie"))
            elif (" " in value and not name.lower().endswith("phrase")) or is_stand_in(value):
                continue  # such as {"password": "must not be empty"}
            else:
                shown = self.secrets.for_response_credential(name, value)
            yield match.start(1), match.end(1), msgspec.json.encode(shown)[1:-1]

    def _issue_cookie(self, pair: re.Match[str]) -> str:
        return f"{pair[1]}={self.secrets.for_response_credential(pair[1], pair[2], cookie=True)}"

    def _in_url_passwords(self, data: bytes) -> Iterator[Edit]:
        for match in _URL_PASSWORD.finditer(data):
            value = unquote(match[1].decode(errors="replace"))
            if MARK not in value and not is_stand_in(value):
                yield match.start(1), match.end(1), self.secrets.for_pattern_match(value, guessable=True).encode()
        for match in _URL_USER.finditer(data):
            if looks_generated(match[1].decode()):
                yield self._spot(match, 1)

    def _by_users_patterns(self, data: bytes) -> Iterator[Edit]:
        text = data.decode(errors="surrogateescape")
        for pattern in self.secrets.redact.patterns:
            characters = offset = 0
            for match in pattern.finditer(text):
                start, end = match.span(1 if pattern.groups and match[1] else 0)
                offset += len(text[characters:start].encode(errors="surrogateescape"))
                characters = start
                if (value := text[start:end]) and MARK not in value:
                    size = len(value.encode(errors="surrogateescape"))
                    yield offset, offset + size, self.secrets.for_pattern_match(value).encode()

    def _spot(self, match: re.Match[bytes], group: int) -> Edit:
        return match.start(group), match.end(group), self.secrets.for_pattern_match(match[group].decode()).encode()

    def hide_paths(self, content: Any, scope: str | None = None) -> bool:
        """Replace what the user's json:PATH fields reach in parsed JSON. Returns whether there was any."""
        found = [place for path in self.secrets.redact.paths for place in places(content, path)]
        for container, key in found:
            value = container[key]
            text = value if isinstance(value, str) else msgspec.json.encode(value, order="deterministic").decode()
            if value is not None and MARK not in text:
                container[key] = (
                    self.secrets.for_request_credential(scope, str(key), text)
                    if scope
                    else self.secrets.for_pattern_match(text)
                )
        return bool(found)

    def scrub_json_paths(self, data: bytes) -> bytes:
        if self.secrets.redact.paths and JSON_START.match(data):
            with contextlib.suppress(ValueError, RecursionError):
                if self.hide_paths(content := msgspec.json.decode(data)):
                    return msgspec.json.encode(content)
                return data
            # An event stream or JSON lines: each line is a document of its own.
            return re.sub(rb"(?m)^((?:data: ?)?)(\{.*\})", lambda line: line[1] + self._hide_in_line(line[2]), data)
        return data

    def _hide_in_line(self, line: bytes) -> bytes:
        with contextlib.suppress(ValueError, RecursionError):
            if self.hide_paths(content := msgspec.json.decode(line)):
                return msgspec.json.encode(content)
        return line

    def scrub_body(self, body: Spool, coding: str = "", *, scope: str | None = None, whole: bool = True) -> Scrubbed:
        """Scrub inside the body's compression and across its chunks. One that is not `whole` may end in mid-secret."""
        is_json: bool | None = None
        fit = None if scope else self.secrets.known.fit

        def find(window: bytes) -> list[Edit]:
            nonlocal is_json
            if is_json is None:
                is_json = bool(JSON_START.match(window))
            return self.find(window, scope, is_json=is_json, fit=fit)

        def in_pieces(text: bytes) -> list[Edit]:
            last = None if whole else self._cut_off_secret(text)
            return self.find(text, is_json=False, fit=fit) + ([last] if last else [])

        changed = False
        if self.secrets.redact.paths:
            body, changed = self._scrub_paths_in_body(body, coding)
        # Only known secrets count in an archive: a package is full of sample keys, and its digest gets checked.
        search = Search(find, fit, None if whole else self._cut_off_secret, self._known, None if scope else in_pieces)
        scrubbed = rewrite_body(body, coding, search)
        return scrubbed._replace(changed=True) if changed else scrubbed

    def is_taped_as(self, real: bytes, taped: bytes) -> bool:
        """Whether the tape would hold `real` as `taped`, or the two differ only where `taped` has stand-ins."""
        if len(real) == len(taped):
            blanks = self.find(taped, is_json=False, fit=lambda _, length: b"~" * length)
            if blanks and apply_edits(real, blanks) == apply_edits(taped, blanks):
                return True
        return self.scrub_body(Spool((real,))).body.read() == taped

    def _scrub_paths_in_body(self, body: Spool, coding: str) -> tuple[Spool, bool]:
        if not JSON_START.match(next(decoded_blocks(body, coding), b"")):
            return body, False
        plain = b"".join(decoded_blocks(body, coding))
        hidden = self.scrub_json_paths(plain)
        return (body, False) if hidden == plain else (Spool(codings.encode((hidden,), coding)), True)

    def _cut_off_secret(self, tail: bytes) -> Edit | None:
        for secret, placeholder in list(self.secrets.known.literals.replacements.items()):
            at = tail.rfind(secret[:8], -len(secret))
            if at >= 0 and secret.startswith(tail[at:]):
                return at, len(tail), placeholder
        return None


def _without_blobs(words: bytes) -> bytes:
    """Less the middle of each long run of plain base64, such as an image. No key format can lie there."""
    return b" ".join(
        word if len(word) <= _BLOB or any(sign in word for sign in _ENDS_A_KEY) else word[:256] + b" " + word[-256:]
        for word in words.split(b" ")
    )


def resorted(edited: bytes) -> bytes:
    """Edited JSON in its canonical spelling: a replaced key may sort elsewhere."""
    try:
        return encode_sorted(msgspec.json.decode(edited))
    except ValueError:  # a replacement cut through JSON's own punctuation
        return encode_sorted({"text": edited.decode(errors="replace")})


def _authorises(value: str) -> bool:
    """Unlike the `authorization` of a payment or a treatment, which is a state or a case number."""
    return (
        bool(re.match(r"(?i)(bearer|basic|token|digest|\w*key) \S", value)) or MARK in value or looks_generated(value)
    )


def _is_data(name: str, value: str, scope: str, request: bytes) -> bool:
    """Whether the answer may depend on this very value, although its field is named as a credential."""
    if MARK in value or name.lower().endswith(("authorization", "cookie")):
        return False
    path = _URL_PATH.search(request, max(len(request) - 2048, 0))
    is_wording = " " in value or is_stand_in(value) or not (is_distinctive(value) or is_password(name))
    return is_wording or is_subject(name, path[1].decode(errors="replace") if path else scope)
