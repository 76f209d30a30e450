"""Finds credentials in bytes and replaces them with placeholders."""

from __future__ import annotations

import base64
import contextlib
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from softprobe_otel.redaction.bodies import (
    JSON_START,
    Scrubbed,
    Search,
    decoded_blocks,
    holds_bytes,
    keeping_lengths,
    rewrite_body,
)
from softprobe_otel.redaction.detection import detect
from softprobe_otel.redaction.encoded import Fit
from softprobe_otel.redaction.findings import Clue, Finding
from softprobe_otel.redaction.judging import Syntax, is_credential, is_data_in_request
from softprobe_otel.redaction.labelled import is_bearer_token
from softprobe_otel.redaction.own_fields import Document, confined
from softprobe_otel.redaction.placeholders import MARK, PLACEHOLDER_BYTES
from softprobe_otel.redaction.replacements import Edit, apply_edits, without_overlaps
from softprobe_otel.redaction.secret_names import Label, is_password, is_subject, label_of
from softprobe_otel.redaction.secrets import Secrets
from softprobe_otel.redaction.values import is_distinctive, is_stand_in, looks_generated
from softprobe_otel.tape import codings
from softprobe_otel.tape.fields import Fields, content_of, places
from softprobe_otel.tape.format import encode_sorted
from softprobe_otel.tape.spool import Spool

_URL_PATH = re.compile(rb'"url":"\w+://[^/"]*([^"]*)"}\Z')
_DONE = re.compile(r"(?:\w+ )?__secret_\w+?__")
_TAG = re.compile(r"\$(tuple|set|frozenset|object|namedtuple|ordered_dict|counter|defaultdict|deque|pairs)")
_MARK = MARK.encode()
# A value takes its placeholder from the first clue to it.
_ORDER = {Clue.FIELD: 0, Clue.FORM: 1, Clue.BASE64: 2, Clue.LABEL: 2, Clue.DECODED: 3}


class Scrubber:
    """Replaces the credentials in data: those that it detects there, and those that `secrets` knows already."""

    def __init__(self, secrets: Secrets) -> None:
        self.secrets = secrets

    def scrub(self, data: bytes, scope: str | None = None, document: Document = Document.PAYLOAD) -> bytes:
        """Return the data with placeholders. `scope` names whom a request is for; an answer has none."""
        fit = None if scope else self.secrets.known.fit
        edits = self.find(data, scope, fit=fit, document=document)
        if edits and fit and holds_bytes(data):
            edits = keeping_lengths(data, edits, fit)
        return apply_edits(data, edits) if edits else data

    def scrub_json(self, data: bytes, document: Document = Document.PAYLOAD) -> bytes:
        """Return scrubbed JSON that is valid and sorted, to be stored as JSON."""
        return resorted(scrubbed) if (scrubbed := self.scrub(data, None, document)) is not data else data

    def scrub_text(self, text: str) -> str:
        """Return the text with placeholders."""
        return self.scrub(text.encode(errors="backslashreplace")).decode(errors="replace")

    def find(
        self,
        data: bytes,
        scope: str | None = None,
        *,
        is_json: bool = True,
        fit: Fit | None = None,
        document: Document = Document.PAYLOAD,
    ) -> list[Edit]:
        """Return the edits that remove the data's credentials, in order. `fit` keeps lengths inside base64 and hex."""
        # Detection comes first because it learns secrets, which may stand elsewhere in the same data.
        secrets, edits = self.secrets, []
        if findings := detect(data, decodes=secrets.known.rules_version > 0):
            findings = self._not_declared_ordinary(data, findings, document) if secrets.ordinary else findings
            for found in sorted(findings, key=lambda found: _ORDER[found.clue]):
                shown = self._shown(found, data, scope, is_json, fit)
                if shown != found.value and found.end:
                    edits.append((found.start, found.end, msgspec.json.encode(shown)[1:-1]))
        if secrets.redact.patterns:
            edits += self._by_users_patterns(data, document)
        known = secrets.known.find(data, fit, edits)
        if secrets.redacted and known:
            by_redact = [edit for edit in known if edit[2] in secrets.redacted]
            known = [edit for edit in known if edit[2] not in secrets.redacted] + self._confined(
                data, by_redact, document
            )
        if known:
            secrets.note_replaced({edit[2] for edit in known}, in_request=scope is not None)
        return without_overlaps(edits + known)

    def _shown(self, found: Finding, data: bytes, scope: str | None, is_json: bool, fit: Fit | None) -> str:
        """Return what stands for a finding on the tape, which is the value itself if that is no credential."""
        secrets, name, value = self.secrets, found.name, found.value
        if found.clue is Clue.FIELD:
            if not value or _DONE.fullmatch(value):
                return value
            if is_json and scope is not None:
                return self._in_request_field(name, value, scope, data)
            return self._in_answer_field(name, value, is_issued=is_json)
        if not found.credible:
            return secrets.if_known(name, value, in_request=scope is not None)
        if found.clue is Clue.BASE64:
            return self._in_base64(name, value, fit)
        if found.clue is Clue.FORM:
            return secrets.for_pattern_match(value, name=name, guessable=name == "URL password")
        return secrets.for_labelled_value(value, name=name, guessable=is_password(name))

    def _in_request_field(self, name: str, value: str, scope: str, request: bytes) -> str:
        lower = name.lower()
        if (lower == "cookie" and "=" not in value) or _is_state(lower, value):
            return value
        if is_data_in_request(name, value) and not self.secrets.was_credential(scope, name, value):
            return value
        return self.secrets.for_request_credential(scope, name, value, exact=_is_data(name, value, scope, request))

    def _in_answer_field(self, name: str, value: str, *, is_issued: bool) -> str:
        secrets, lower = self.secrets, name.lower()
        if MARK in value:
            return value
        if lower.endswith("cookie"):
            return re.sub(r"([^\s;=]+)=([^;]+)", self._issue_cookie, value, count=int(lower != "cookie"))
        scheme = ""
        if lower.endswith(("authorization", "authentication")) and re.fullmatch(r"[A-Za-z]{1,12} \S{8,}", value):
            scheme, value = value[: value.index(" ") + 1], value.partition(" ")[2]
        label = label_of(name) or Label.CREDENTIAL
        if not (is_bearer_token(value) if scheme else is_credential(label, name, value, Syntax.LITERAL)):
            return scheme + secrets.if_known(name, value)
        if is_issued:
            return scheme + secrets.for_response_credential(name, value)
        return scheme + secrets.for_labelled_value(value, name=name, guessable=is_password(name))

    def _issue_cookie(self, pair: re.Match[str]) -> str:
        return f"{pair[1]}={self.secrets.for_response_credential(pair[1], pair[2], cookie=True)}"

    def _in_base64(self, name: str, value: str, fit: Fit | None) -> str:
        """The program will decode the value, so its replacement is base64 too, and a binary key keeps its length."""
        try:
            plain = base64.b64decode(value.replace("-", "+").replace("_", "/") + "=" * (-len(value) % 4), validate=True)
        except ValueError:
            return value
        text = plain.decode(errors="surrogateescape")
        if _MARK in plain or re.fullmatch(r"(secret|s)_[0-9a-f]+|\s*", text) or self.secrets.known.is_open(value):
            return value
        shown = self.secrets.for_labelled_value(text.strip(), name=name, guessable=len(text) < 32)
        new = text.replace(text.strip(), shown).encode(errors="surrogateescape")
        is_binary = not text.replace("\n", "").isprintable()
        return base64.b64encode(fit(shown.encode(), len(plain)) if fit and is_binary else new).decode()

    def _not_declared_ordinary(self, data: bytes, findings: list[Finding], document: Document) -> list[Finding]:
        ordinary = self.secrets.ordinary
        values = _values_at(data, ordinary, document) if ordinary.paths and JSON_START.match(data) else set()
        spans = list(_byte_spans(data, ordinary))
        for found in findings:
            is_matched = any(start <= found.start and found.end <= end for start, end in spans)
            if is_matched or found.value in values or ordinary.has_name(found.name):
                self.secrets.ordinary_values.add(found.value)  # and so are its echoes
        return [found for found in findings if found.value not in self.secrets.ordinary_values]

    def _by_users_patterns(self, data: bytes, document: Document) -> Iterator[Edit]:
        taken = [(*match.span(), match[0]) for match in PLACEHOLDER_BYTES.finditer(data)]
        # A match is judged on the data as it is, but no part of a placeholder is replaced again.
        blanked = apply_edits(data, [(start, end, b"\0" * (end - start)) for start, end, _ in taken])
        spans = [
            (start, end, b"")
            for start, end in _byte_spans(data, self.secrets.redact)
            if start < end and blanked[start:end] == data[start:end]
        ]
        for start, end, quotes in self._confined(data, spans, document):
            shown = self.secrets.for_redacted(data[start:end].decode(errors="surrogateescape")).encode()
            yield start, end, b'"%b"' % shown if quotes else shown

    def _confined(self, data: bytes, edits: list[Edit], document: Document) -> list[Edit]:
        if document is Document.REQUEST and not self.secrets.known.rules_version:
            return edits  # the tape's own requests were keyed so
        return confined(data, edits, document)

    def hide_paths(self, content: Any, scope: str | None = None) -> bool:
        """Replace what the user's json:PATH fields reach in parsed JSON. Returns whether there was any."""
        found = [place for path in self.secrets.redact.paths for place in places(content, path)]
        for container, key in found:
            value = container[key]
            text = value if isinstance(value, str) else msgspec.json.encode(value, order="deterministic").decode()
            if value is None or MARK in text:
                continue
            if scope:
                container[key] = self.secrets.for_request_credential(scope, str(key), text)
            elif _TAG.fullmatch(str(key)):
                del container[key]  # the tag promises a type that a placeholder is not
                container["$str"] = self.secrets.for_redacted(text)
            else:
                container[key] = self.secrets.for_redacted(text)
        return bool(found)

    def scrub_json_paths(self, data: bytes) -> bytes:
        """Return JSON, or a stream of it, with placeholders for what the user's json:PATH fields reach."""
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

    def scrub_body(
        self,
        body: Spool,
        coding: str = "",
        *,
        scope: str | None = None,
        whole: bool = True,
        document: Document = Document.PAYLOAD,
    ) -> Scrubbed:
        """Scrub inside the body's compression and across its chunks. One that is not `whole` may end in mid-secret."""
        is_json: bool | None = None
        fit = None if scope else self.secrets.known.fit

        def find(window: bytes) -> list[Edit]:
            nonlocal is_json
            if is_json is None:
                is_json = bool(JSON_START.match(window))
            return self.find(window, scope, is_json=is_json, fit=fit, document=document)

        def in_pieces(text: bytes) -> list[Edit]:
            last = None if whole else self._cut_off_secret(text)
            return self.find(text, is_json=False, fit=fit) + ([last] if last else [])

        changed = False
        if self.secrets.redact.paths and document is Document.PAYLOAD:
            body, changed = self._scrub_paths_in_body(body, coding)

        def in_archives(member: bytes) -> list[Edit]:
            return self.find(member, is_json=False, fit=fit)

        known = self.secrets.known
        search = Search(
            find,
            fit,
            find_at_end=None if whole else self._cut_off_secret,
            in_archives=in_archives if known.rules_version else known.literals.find,
            in_packages=known.literals.find,
            in_pieces=None if scope else in_pieces,
            passed_over=self.secrets.on_unsearched,
        )
        scrubbed = rewrite_body(body, coding, search)
        return scrubbed._replace(changed=True) if changed else scrubbed

    def is_taped_as(self, real: bytes, taped: bytes) -> bool:
        """Return whether the tape would hold `real` as `taped`, or the two differ only where `taped` has stand-ins."""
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


def _byte_spans(data: bytes, fields: Fields) -> Iterator[tuple[int, int]]:
    """Yield what each text:REGEX matches, as offsets in the bytes."""
    text = data.decode(errors="surrogateescape") if fields.patterns else ""
    for pattern in fields.patterns:
        characters = offset = 0
        for start, end in sorted(pattern.spans(text)):
            offset += len(text[characters:start].encode(errors="surrogateescape"))
            characters = start
            yield offset, offset + len(text[start:end].encode(errors="surrogateescape"))


def _values_at(data: bytes, fields: Fields, document: Document) -> set[str]:
    """Return the strings at or below each json:PATH, in one document or in a stream of them."""
    roots = []
    try:
        roots.append(msgspec.json.decode(data))
    except (ValueError, RecursionError):
        for line in re.findall(rb"(?m)^(?:data: ?)?(\{.*\})", data):
            with contextlib.suppress(ValueError, RecursionError):
                roots.append(msgspec.json.decode(line))
    roots = [content_of(root) if document is Document.REQUEST else root for root in roots]
    paths = [longer for path in fields.paths for longer in (path, [*path, "**", "*"])]
    reached = (container[key] for root in roots for path in paths for container, key in places(root, path))
    return {value for value in reached if isinstance(value, str)}


def resorted(edited: bytes) -> bytes:
    """Return edited JSON in its canonical encoding, since a replaced key may sort elsewhere."""
    try:
        return encode_sorted(msgspec.json.decode(edited))
    except ValueError:  # a replacement cut through JSON's own punctuation
        return encode_sorted({"text": edited.decode(errors="replace")})


def _is_state(name: str, value: str) -> bool:
    """Return whether an `authorization` is that of a payment or a treatment: a state or a case number."""
    has_scheme = re.match(r"(?i)(bearer|basic|token|digest|\w*key) \S", value)
    is_header = name.endswith(("authorization", "authentication"))
    return is_header and not (has_scheme or MARK in value or looks_generated(value))


def _is_data(name: str, value: str, scope: str, request: bytes) -> bool:
    """Return whether the answer may depend on this very value, although its field is named as a credential."""
    if MARK in value or name.lower().endswith(("authorization", "cookie")):
        return False
    path = _URL_PATH.search(request, max(len(request) - 2048, 0))
    is_wording = " " in value or is_stand_in(value) or not (is_distinctive(value) or is_password(name))
    return is_wording or is_subject(name, path[1].decode(errors="replace") if path else scope)
