"""Turns a request into the bytes that a tape stores and the digest that it is matched by."""

from __future__ import annotations

import hashlib
from collections.abc import Container
from typing import Any, NamedTuple

import msgspec

from softprobe_otel.matching.folders import Folders
from softprobe_otel.matching.prefix_cache import LARGE, Conversation, Conversations, Recent
from softprobe_otel.redaction.own_fields import Document
from softprobe_otel.redaction.replacements import LONGEST_MATCH, Edit, apply_edits, without_overlaps
from softprobe_otel.redaction.scrubber import Scrubber, resorted
from softprobe_otel.tape.fields import Fields, content_of
from softprobe_otel.tape.format import digest_of, encode_sorted

_LONGEST_LABEL = 128


class _Searched(NamedTuple):
    scope: str
    known: int  # how many secrets were known
    edits: list[Edit]


class RequestKeys:
    """Makes canonical requests and their digests."""

    def __init__(self, scrubber: Scrubber, folders: Folders, ignore: Fields) -> None:
        self._scrubber = scrubber
        self._folders = folders
        self.ignore = ignore
        self.conversations = Conversations()
        self.recorded: Container[str] = ()  # digests of whole requests that a replay has on its tape
        self._last_digest = (b"", "")
        self._searched: Recent[_Searched] = Recent()
        self._hashed: Recent[tuple[int, Any]] = Recent()  # a length, and the hash of that much

    def add_folder(self, stand_in: str, path: str) -> None:
        """Replace one more path that differs between runs."""
        self._folders.add(stand_in, path)
        self._searched = Recent()

    def canonical(self, request: dict[str, Any], scope: str, folders: Folders | None = None) -> bytes:
        """Return the request as JSON with sorted keys, no credentials and none of this checkout's paths."""
        scrubber = self._scrubber
        if type(content := request.get("json")) is Conversation:
            request = request | {"json": content | content.encoded}
        data = encode_sorted(request)
        if self.recorded and self.digest(data) in self.recorded:
            return data  # the tape holds these very bytes, so they are clean
        if scrubber.secrets.redact.paths and scrubber.hide_paths(content_of(copy := msgspec.json.decode(data)), scope):
            data = encode_sorted(copy)
        # A user's pattern may match anywhere, and a path or the tape's own fields need the whole document.
        if len(data) > LARGE and folders is None and not (scrubber.secrets.redact or scrubber.secrets.ordinary):
            edits = self._edits_in_large(data, scope)
        else:
            edits = scrubber.find(data, scope, document=Document.REQUEST) + (folders or self._folders).find(data)
        return resorted(apply_edits(data, without_overlaps(edits))) if edits else data

    def _edits_in_large(self, data: bytes, scope: str) -> list[Edit]:
        """Return the edits to a large request, reusing those to the history that it shares with an earlier one."""
        secrets = self._scrubber.secrets
        known = len(secrets.known.literals.replacements)
        shared, earlier = self._searched.closest(data)
        start, edits = 0, []
        if earlier and (earlier.scope, earlier.known) == (scope, known):
            start = max(shared - LONGEST_MATCH, 0)
            field = data.rfind(b'":"', start, max(shared - 2 * _LONGEST_LABEL, 0))  # a secret lies near its label
            start = max(start, data.rfind(b'"', start, max(field, 0)))
            edits = [edit for edit in earlier.edits if edit[0] < start + _LONGEST_LABEL]
            if edits and edits[-1][1] > shared - _LONGEST_LABEL:  # it may end elsewhere now
                start, edits = 0, []
        found = self._scrubber.find(rest := data[start:], scope) + self._folders.find(rest)
        if start and len(secrets.known.literals.replacements) != known:  # the history may hold what was just learnt
            return self._edits_in_large(data, scope)
        edits = without_overlaps(edits + [(start + begin, start + end, new) for begin, end, new in found])
        self._searched.add(data, _Searched(scope, known, edits), earlier, shared)
        return edits

    def matched_part(self, canonical: bytes) -> bytes:
        """Return the canonical request less what `ignore` leaves out."""
        if not self.ignore:
            return canonical
        return encode_sorted(self.ignore.remove_from(msgspec.json.decode(canonical)))

    def digest(self, canonical: bytes) -> str:
        """Return the digest that a canonical request is matched by."""
        last, digest = self._last_digest
        if canonical is not last or not digest:
            matched = self.matched_part(canonical) if self.ignore.raw else canonical
            digest = digest_of(matched) if len(matched) <= LARGE else self._digest_of_large(matched)
            self._last_digest = (canonical, digest)
        return digest

    def _digest_of_large(self, matched: bytes) -> str:
        """Return the digest, resuming the hash of the prefix that a conversation's last two turns shared."""
        shared, earlier = self._hashed.closest(matched)
        length, state = (earlier[0], earlier[1].copy()) if earlier and earlier[0] <= shared else (0, hashlib.sha256())
        state.update(memoryview(matched)[length:shared])
        if shared < len(matched):
            self._hashed.add(matched, (shared, state.copy()), earlier, shared)
        state.update(memoryview(matched)[shared:])
        return "sha256:" + state.hexdigest()

    def matched_name(self, operation: str) -> str:
        """Return an operation less what text:REGEX ignores, since a URL's path is part of it."""
        for pattern in self.ignore.patterns:
            operation = pattern.removed_from(operation)
        return operation

    def hide_fields(self, request: dict[str, Any], scope: str) -> dict[str, Any]:
        """Apply the user's header:NAME and query:NAME secrets. Changes `request`."""
        secrets = self._scrubber.secrets
        for part, listed in (("headers", secrets.redact.has_header), ("query", secrets.redact.has_query)):
            for name in filter(listed, request.get(part, ())):
                request[part][name] = secrets.for_request_credential(scope, name, str(request[part][name]))
        return request

    def scrubbed_value(self, value: Any) -> Any:
        """Return a JSON value with placeholders for its credentials."""
        scrubber = self._scrubber
        return msgspec.json.decode(scrubber.scrub_json(scrubber.scrub_json_paths(encode_sorted(value))))

    def name(self, text: str) -> str:
        """Return an operation or a call site, cleaned as a request is."""
        data = text.encode(errors="backslashreplace")
        edits = self._scrubber.find(data, is_json=False) + self._folders.find(data)
        return apply_edits(data, without_overlaps(edits)).decode(errors="replace")
