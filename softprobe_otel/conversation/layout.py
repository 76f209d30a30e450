"""Finds the messages in each request of a tape, at a cost that follows what is new in it and not its length."""

from __future__ import annotations

import bisect
from typing import Any

import msgspec
from msgspec import Raw, Struct

from softprobe_otel.conversation.messages import without_ids
from softprobe_otel.tape.delta import apply_delta
from softprobe_otel.tape.format import Entry, Payload
from softprobe_otel.tape.tape import Tape

_LISTS = ("messages", "contents", "input")
_KEPT = 48  # more than the store compares a new payload with

_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_items = msgspec.json.Decoder(list[Raw]).decode
_decode = msgspec.json.Decoder().decode
_encode = msgspec.json.Encoder().encode


class _Rest(Struct):
    """What follows a message in a request, made into a document by `_REST`."""

    class Body(Struct):
        rest: list[Raw] = msgspec.field(name="<the rest>")

    json: Body


_REST = b'{"json":{"<the rest>":['
_rest = msgspec.json.Decoder(_Rest).decode


class RequestLayout(Struct):
    """Where the messages are in a canonical request. It is valid until the next one is asked for."""

    data: bytearray
    field: str = ""  # the body's list of messages, if it has one
    start: int = 0  # of the first message
    ends: list[int] = []
    messages: list[Any] = []
    marks: list[int] = []  # equal for messages that differ only in ids
    histories: list[int] = []  # the same for all the messages up to each

    @property
    def settings(self) -> bytes:
        """The request with its list of messages emptied."""
        return bytes(self.data[: self.start] + self.data[self.ends[-1] :] if self.ends else self.data)


class RequestLayouts:
    """Parses a tape's requests, and reuses the parse of the request that a delta builds on."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._recent: dict[str | None, RequestLayout] = {}
        self._known: dict[bytes, tuple[Any, int]] = {}

    def of(self, entry: Entry) -> RequestLayout:
        """Return the layout of the entry's request."""
        stored = entry.request.stored
        layout = stored and (self._recent.pop(stored.payload_ref, None) or self._continued(stored))
        layout = layout or self._whole(self._tape.canonical_request(entry))
        if stored and stored.payload_ref:
            self._recent[stored.payload_ref] = layout
            if len(self._recent) > _KEPT:
                del self._recent[next(iter(self._recent))]
        return layout

    def _whole(self, data: bytes) -> RequestLayout:
        layout = RequestLayout(bytearray(data))
        try:
            request = _fields(data)
            body = _fields(request["json"])
            field = next(filter(body.__contains__, _LISTS), "")
            messages = _items(body[field])
        except (KeyError, ValueError):
            return layout
        start = _offset(request, "json") + _offset(body, field) + 1
        if messages and data[start - 1 : start + 1] == b"[{":
            layout.field, layout.start = field, start
            self._extend(layout, messages)
        return layout

    def _continued(self, stored: Payload) -> RequestLayout | None:
        """Parse only the new messages of a delta that begins with those of its base. None if it cannot."""
        if not stored.delta:
            return None
        header, fresh = self._tape.store.delta(stored)
        if (base := self._recent.get(header.base.payload_ref)) is None:
            return None
        first = header.steps[0] if header.steps else 0
        shared = first[1] if isinstance(first, list) and first[0] == 0 else 0
        if not (kept := bisect.bisect_left(base.ends, shared)):
            return self._whole(apply_delta(bytes(base.data), header.steps, fresh))
        tail = apply_delta(base.data, header.steps[1:], fresh)
        if shared > len(base.data) * 0.9:  # the store then never builds on the base again, so it can be overwritten
            layout = self._recent.pop(header.base.payload_ref)
        else:
            lists = (base.ends[:], base.messages[:], base.marks[:], base.histories[:])
            layout = RequestLayout(base.data[:shared], base.field, base.start, *lists)
        del layout.ends[kept:], layout.messages[kept:], layout.marks[kept:], layout.histories[kept:]
        layout.data[shared:] = tail
        try:
            self._extend(layout, _rest(_REST + layout.data[layout.ends[-1] :].removeprefix(b",")).json.rest)
        except ValueError:
            return None
        return layout

    def _extend(self, layout: RequestLayout, messages: list[Raw]) -> None:
        end, history = (layout.ends[-1], layout.histories[-1]) if layout.ends else (layout.start - 1, 0)
        for raw in map(bytes, messages):
            if (known := self._known.get(raw)) is None:
                message = _decode(raw)
                known = self._known[raw] = message, hash(_encode(without_ids(message)))
            end, history = end + 1 + len(raw), hash((history, known[1]))
            layout.ends.append(end)
            layout.messages.append(known[0])
            layout.marks.append(known[1])
            layout.histories.append(history)


def _offset(fields: dict[str, Raw], name: str) -> int:
    """Return where a field's value starts in its object. Canonical JSON has no spaces."""
    offset = 0
    for key, value in fields.items():
        offset += len(_encode(key)) + 2
        if key == name:
            break
        offset += len(value)
    return offset
