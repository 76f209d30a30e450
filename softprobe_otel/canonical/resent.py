"""Parses JSON bodies. The messages that a conversation resends are parsed and spelled only once."""

from __future__ import annotations

import bisect
import os
import re
from operator import itemgetter
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from softprobe_otel.tape.delta import common_prefix
from softprobe_otel.tape.format import encode_sorted

_WORTHWHILE = 16 << 10
_REMEMBERED = 4  # an agent and its helpers take turns
_MESSAGES = re.compile(rb'"(messages|input|contents)"\s*:\s*(\[)\s*\{')
_KEPT = b'"%b"' % os.urandom(16).hex().encode()  # holds the place of the resent messages, and is in no real body

_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_items = msgspec.json.Decoder(list[Raw]).decode


def _exact_float(spelling: str) -> Any:
    number = float(spelling)
    if number - number == 0 and (len(spelling) < 16 or repr(number) == spelling):
        return number
    return {"$decimal": spelling}  # more digits than a float holds: two such numbers must not match


parse_json = msgspec.json.Decoder(float_hook=_exact_float).decode


class Conversation(dict[str, Any]):
    """A parsed body that also knows the canonical spelling of each of its messages, which must not be changed."""

    spelled: dict[str, list[Raw]]


class _Turn(NamedTuple):
    body: bytes
    field: str
    bracket: int  # where the list of messages opens
    ends: list[int]  # where each message ends
    messages: list[Any]
    spelled: list[Raw]

    def resent_in(self, body: bytes) -> int:
        """How many of the messages that body begins with. The byte after the last must end it too, as in 1 and 12."""
        shared = common_prefix(self.body, body)
        return bisect.bisect_left(self.ends, shared + body.startswith((b",", b"]"), shared))


class Conversations:
    def __init__(self) -> None:
        self._recent: list[_Turn] = []  # replaced and never changed, so threads need no lock

    def parse(self, body: bytes) -> Any:
        """The same value as `parse_json` gives, and the same errors."""
        if len(body) < _WORTHWHILE or not body.startswith(b"{"):
            return parse_json(body)
        kept, last = max(((turn.resent_in(body), turn) for turn in self._recent), key=itemgetter(0), default=(0, None))
        if last and kept:
            rest = b"".join((body[: last.bracket + 1], _KEPT, body[last.ends[kept - 1] :]))
            fields = _fields(rest)
            if bytes(listed := fields[last.field]).startswith(b"[" + _KEPT):  # unless the field is given twice
                return self._continued(last, kept, body, fields, _items(listed)[1:])
        elif found := _MESSAGES.search(body):
            first = _Turn(body, found[1].decode(), found.start(2), [], [], [])
            fields = _fields(body)
            listed = fields.get(first.field, Raw())
            # A value of over half the body cannot stand in it twice, so this is the one that was found.
            if 2 * len(listed) > len(body) and body.startswith(listed, first.bracket):
                return self._continued(first, 0, body, fields, _items(listed))
        return parse_json(body)

    def _continued(self, last: _Turn, kept: int, body: bytes, fields: dict[str, Raw], new: list[Raw]) -> Conversation:
        turn = _Turn(body, last.field, last.bracket, last.ends[:kept], last.messages[:kept], last.spelled[:kept])
        for message in new:
            after = turn.ends[-1] if turn.ends else turn.bracket + 1
            turn.ends.append(body.index(memoryview(message)[:1], after) + len(message))
            turn.messages.append(parse_json(message))
            turn.spelled.append(Raw(encode_sorted(turn.messages[-1])))
        parsed = Conversation(
            (name, turn.messages if name == turn.field else parse_json(value)) for name, value in fields.items()
        )
        parsed.spelled = {turn.field: turn.spelled}
        others = [other for other in self._recent if other is not last or 2 * kept < len(last.ends)]
        self._recent = [*others, turn][-_REMEMBERED:]
        return parsed
