"""Turns a request into the bytes that a tape stores and the digest that it is matched by."""

from __future__ import annotations

import hashlib
from collections.abc import Container
from typing import Any

import msgspec

from softprobe_otel.canonical.edits import LONGEST_MATCH, apply_edits, without_overlaps
from softprobe_otel.canonical.fields import Fields, content_of
from softprobe_otel.canonical.folders import Folders
from softprobe_otel.canonical.resent import Conversation
from softprobe_otel.canonical.scrubber import Scrubber, resorted
from softprobe_otel.tape.delta import common_prefix
from softprobe_otel.tape.format import digest_of, encode_sorted

_LARGE = LONGEST_MATCH
_LONGEST_LABEL = 256


class Keys:
    def __init__(self, scrubber: Scrubber, folders: Folders, ignore: Fields) -> None:
        self._scrubber = scrubber
        self._folders = folders
        self.ignore = ignore
        self.recorded: Container[str] = ()  # digests of whole requests that a replay has on its tape
        self._last_digest = (b"", "")
        self._last_large = (0, b"")  # how many secrets were known, and a request that holds none of them
        self._hashed = (b"", 0, hashlib.sha256())  # a request, a length, and the hash of that much of it

    def add_folder(self, stand_in: str, path: str) -> None:
        """One more path that differs between runs."""
        self._folders.add(stand_in, path)

    def canonical(self, request: dict[str, Any], scope: str, folders: Folders | None = None) -> bytes:
        """The request as JSON with sorted keys, no credentials and none of this checkout's paths."""
        scrubber = self._scrubber
        if type(content := request.get("json")) is Conversation:
            request = request | {"json": content | content.spelled}
        data = encode_sorted(request)
        if self.recorded and self.digest(data) in self.recorded:
            return data  # the tape holds these very bytes, so they are clean
        if scrubber.secrets.redact.paths and scrubber.hide_paths(content_of(copy := msgspec.json.decode(data)), scope):
            data = encode_sorted(copy)
        if len(data) <= _LARGE:
            return self._clean(data, 0, scope, folders or self._folders)
        # A conversation resends its history, which was searched last turn.
        known = len(scrubber.secrets.literals.replacements)
        shared = common_prefix(self._last_large[1], data) if self._last_large[0] == known else 0
        start = max(shared - LONGEST_MATCH, 0)
        if not scrubber.secrets.redact.patterns:  # any other secret lies in one string, shortly after its label
            field = data.rfind(b'":"', start, max(shared - _LONGEST_LABEL, 0))
            start = max(start, data.rfind(b'"', start, max(field, 0)))
        cleaned = self._clean(data, start, scope, folders or self._folders)
        if start and len(scrubber.secrets.literals.replacements) != known:
            cleaned = self._clean(data, 0, scope, folders or self._folders)
        if folders is None:
            self._last_large = (known, cleaned)
        return cleaned

    def _clean(self, data: bytes, start: int, scope: str, folders: Folders) -> bytes:
        rest = data[start:]
        edits = self._scrubber.find(rest, scope) + folders.find(rest)
        return resorted(data[:start] + apply_edits(rest, without_overlaps(edits))) if edits else data

    def matched_part(self, canonical: bytes) -> bytes:
        """The canonical request less what `ignore` leaves out."""
        if not self.ignore:
            return canonical
        return encode_sorted(self.ignore.remove_from(msgspec.json.decode(canonical)))

    def digest(self, canonical: bytes) -> str:
        last, digest = self._last_digest
        if canonical is not last or not digest:
            matched = self.matched_part(canonical) if self.ignore.spelled else canonical
            digest = digest_of(matched) if len(matched) <= _LARGE else self._digest_of_large(matched)
            self._last_digest = (canonical, digest)
        return digest

    def _digest_of_large(self, matched: bytes) -> str:
        # Hashing goes on from where the last two large requests parted, if this one agrees that far.
        last, hashed, state = self._hashed
        shared = common_prefix(last, matched)
        hashed, state = (hashed, state.copy()) if hashed <= shared else (0, hashlib.sha256())
        state.update(memoryview(matched)[hashed:shared])
        if shared < len(matched):
            self._hashed = (matched, shared, state.copy())
        state.update(memoryview(matched)[shared:])
        return "sha256:" + state.hexdigest()

    def matched_name(self, operation: str) -> str:
        """A URL's path is part of its operation, so text:REGEX must reach that too."""
        for pattern in self.ignore.patterns:
            operation = pattern.sub("", operation)
        return operation

    def hide_fields(self, request: dict[str, Any], scope: str) -> dict[str, Any]:
        """Apply the user's header:NAME and query:NAME secrets. Changes `request`."""
        secrets = self._scrubber.secrets
        for part, listed in (("headers", secrets.redact.has_header), ("query", secrets.redact.has_query)):
            for name in filter(listed, request.get(part, ())):
                request[part][name] = secrets.sent(scope, name, str(request[part][name]))
        return request

    def scrubbed_value(self, value: Any) -> Any:
        """A JSON value with placeholders for its credentials."""
        scrubber = self._scrubber
        return msgspec.json.decode(scrubber.scrub_json(scrubber.scrub_json_paths(encode_sorted(value))))

    def name(self, text: str) -> str:
        """An operation or a call site, cleaned as a request is."""
        data = text.encode(errors="backslashreplace")
        edits = self._scrubber.find(data, is_json=False) + self._folders.find(data)
        return apply_edits(data, without_overlaps(edits)).decode(errors="replace")
