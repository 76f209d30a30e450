"""A conversation resends its history. What was worked out about it last turn is not worked out again."""

from __future__ import annotations

import bisect
import os
import re
from operator import itemgetter
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec
from msgspec import Raw

from softprobe_otel.tape.delta import common_prefix
from softprobe_otel.tape.format import encode_sorted

T = TypeVar("T")

LARGE = 16 << 10  # less is worked out afresh
_REMEMBERED = 4  # several agents may take turns
_MESSAGES = re.compile(rb'"(messages|input|contents)"\s*:\s*(\[)\s*\{')
_KEPT = b'"%b"' % os.urandom(16).hex().encode()  # holds the place of the resent messages, and is in no real body

_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_items = msgspec.json.Decoder(list[Raw]).decode


def _exact_float(raw: str) -> Any:
    number = float(raw)
    if number - number == 0 and (len(raw) < 16 or repr(number) == raw):
        return number
    return {"$decimal": raw}  # more digits than a float holds: two such numbers must not match


parse_json = msgspec.json.Decoder(float_hook=_exact_float).decode


class Conversation(dict[str, Any]):
    """A parsed body that also knows the canonical encoding of each of its messages, which must not be changed."""

    encoded: dict[str, list[Raw]]


class Recent(Generic[T]):
    """A cache of results for the latest turn of each of a few conversations."""

    def __init__(self) -> None:
        self._turns: list[tuple[bytes, T]] = []  # replaced and never changed, so threads need no lock

    def closest(self, data: bytes) -> tuple[int, T | None]:
        """Return the longest prefix that the data shares with a cached turn, as a length, and that turn's result."""
        shares = ((common_prefix(earlier, data), about) for earlier, about in reversed(self._turns))
        return max(shares, key=itemgetter(0), default=(0, None))

    def add(self, data: bytes, about: T, closest: T | None, shared: int) -> None:
        """Cache a turn's result, in place of `closest` if the turn continues that one."""
        others = [turn for turn in self._turns if turn[1] is not closest or 2 * shared < len(turn[0])]
        self._turns = [*others, (data, about)][-_REMEMBERED:]


class _Turn(NamedTuple):
    field: str
    bracket: int  # where the list of messages opens
    ends: list[int]  # where each message ends
    messages: list[Any]
    encoded: list[Raw]


class Conversations:
    """Parses JSON bodies, reusing the messages that an earlier body began with."""

    def __init__(self) -> None:
        self._recent: Recent[_Turn] = Recent()

    def parse(self, body: bytes) -> Any:
        """Return what `parse_json` returns, or raise what it raises."""
        if len(body) <= LARGE or not body.startswith(b"{"):
            return parse_json(body)
        shared, last = self._recent.closest(body)
        # The byte after a message must end it here too, as it does not in 1 and 12.
        kept = bisect.bisect_left(last.ends, shared + body.startswith((b",", b"]"), shared)) if last else 0
        if last and kept:
            turn = _Turn(last.field, last.bracket, last.ends[:kept], last.messages[:kept], last.encoded[:kept])
            fields = _fields(b"".join((body[: turn.bracket + 1], _KEPT, body[turn.ends[-1] :])))
            listed = bytes(fields[turn.field])
            if not listed.startswith(b"[" + _KEPT):  # the field is given twice
                return parse_json(body)
            new = _items(listed)[1:]
        elif found := _MESSAGES.search(body):
            turn, fields = _Turn(found[1].decode(), found.start(2), [], [], []), _fields(body)
            listed = bytes(fields.get(turn.field, b""))
            # A value of over half the body cannot stand in it twice, so this is the one that was found.
            if 2 * len(listed) <= len(body) or not body.startswith(listed, turn.bracket):
                return parse_json(body)
            new = _items(listed)
        else:
            return parse_json(body)
        parsed = _continued(turn, body, fields, new)
        self._recent.add(body, turn, last, shared)
        return parsed


def _continued(turn: _Turn, body: bytes, fields: dict[str, Raw], new: list[Raw]) -> Conversation:
    for message in new:
        after = turn.ends[-1] if turn.ends else turn.bracket + 1
        turn.ends.append(body.index(memoryview(message)[:1], after) + len(message))
        turn.messages.append(parse_json(message))
        turn.encoded.append(Raw(encode_sorted(turn.messages[-1])))
    parsed = Conversation(
        (name, turn.messages if name == turn.field else parse_json(value)) for name, value in fields.items()
    )
    parsed.encoded = {turn.field: turn.encoded}
    return parsed
