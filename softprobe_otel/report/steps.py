"""One row of a comparison, and how two calls differ field by field."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, Literal

from msgspec import UNSET, Struct

from softprobe_otel.conversation.history import Prompt, RequestSettings
from softprobe_otel.conversation.messages import without_ids
from softprobe_otel.matching.difference import differences
from softprobe_otel.report.comparable import ComparedTape
from softprobe_otel.report.subsequences import common_subsequence
from softprobe_otel.tape.format import MISSED, Entry, encode_sorted

StepKind = Literal["same", "changed", "moved", "added", "missing"]
Part = Literal["request", "response", "run"]

MOST_DIFFERENCES = 50  # in each part of one step


class FieldDifference(Struct):
    """One field that differs between two calls. A value is `msgspec.UNSET` on the side that lacks it."""

    part: Part
    field: str  # as `ignore` writes it, where it can
    a: Any = UNSET
    b: Any = UNSET


class Step:
    """A call of tape A, its counterpart on tape B, or both."""

    def __init__(self, kind: StepKind, a: Entry | None, b: Entry | None) -> None:
        self.kind, self.a, self.b = kind, a, b
        self.moved = False  # a changed step may have moved too
        self.explain: Callable[[], list[FieldDifference]] = list

    @functools.cached_property
    def differences(self) -> list[FieldDifference]:
        """The fields in which the two calls differ."""
        return self.explain()

    @property
    def entry(self) -> Entry:
        """The step's entry on tape B, or else on tape A."""
        return next(filter(None, (self.b, self.a)))

    @property
    def under_other_writes(self) -> bool:
        """Whether an answer was served although it was recorded under other writes."""
        return any(entry.under_other_writes for entry in (self.a, self.b) if entry)

    @property
    def other_values(self) -> list[str]:
        """The ignored fields for which an answer was served although it was recorded for another value."""
        return list(dict.fromkeys(field for entry in (self.a, self.b) if entry for field in entry.other_values or ()))

    @property
    def approximate(self) -> bool:
        """Whether an answer was served although it was recorded under other writes, or for other values."""
        return self.under_other_writes or bool(self.other_values)

    def __repr__(self) -> str:
        return f"<Step {self.kind}: {self.entry.operation}>"


def field_differences(part: Part, a: Any, b: Any, path: tuple[str | int, ...] = ()) -> list[FieldDifference]:
    """Return the fields in which two JSON values differ, named from `path` on."""
    if a == b and encode_sorted(a) == encode_sorted(b):  # in Python, True equals 1
        return []
    try:
        found = list(itertools.islice(differences(a, b, path), MOST_DIFFERENCES))
    except RecursionError:
        return [FieldDifference(part, "(too deeply nested)", *(encode_sorted(value).decode() for value in (a, b)))]
    return [FieldDifference(part, each.field, each.recorded, each.actual) for each in found]


class StepDiffer:
    """Compares paired calls. Give them in order: a conversation's difference is reported once, where it enters."""

    def __init__(self, a: ComparedTape, b: ComparedTape) -> None:
        self._a, self._b = a, b
        self._settings: dict[tuple[RequestSettings, RequestSettings], list[FieldDifference]] = {}
        self._histories: set[tuple[int | None, int | None]] = set()  # pairs that have been compared
        self.diverged = False

    def step(self, left: int, right: int) -> Step:
        """Compare the calls at these positions of A and B."""
        a, b = self._a.calls[left], self._b.calls[right]
        step = Step("same", a, b)
        one, other = self._a.exchanges.get(a.sequence), self._b.exchanges.get(b.sequence)
        if one and other:
            found = [*self._responses(a, b), *self._prompts(a, b, one.prompt, other.prompt)]  # what it did comes first
        elif self._a.request_key(left) == self._b.request_key(right):
            found = self._responses(a, b)
        else:  # known to differ, and the requests may be long
            step.kind, step.explain = "changed", lambda: [*self._requests(a, b), *self._responses(a, b)]
            return step
        if found:
            step.kind, step.explain = "changed", found.copy
        return step

    def _requests(self, a: Entry, b: Entry) -> list[FieldDifference]:
        found = field_differences("request", self._a.request(a), self._b.request(b))
        return found or field_differences("request", self._a.operation(a), self._b.operation(b), ("operation",))

    def _responses(self, a: Entry, b: Entry) -> list[FieldDifference]:
        if a.response == b.response or self._a.plainly_alike(a, self._b, b):
            return []
        if MISSED in (kinds := (a.response.runtime_type, b.response.runtime_type)):
            left, right = ("a replay miss" if kind == MISSED else "answered" for kind in kinds)
            return field_differences("response", left, right, ("outcome",))
        one, other = self._a.response(a), self._b.response(b)
        is_turn = self._a.is_turn(a) and self._b.is_turn(b)
        answers = (one["json"].get("answer", {}), other["json"].get("answer", {})) if is_turn else ({}, {})
        if a.response.end == b.response.end == "closed":
            _equate_partial_reads(*(answers if is_turn else (one, other)))
        other_tools = _take_other_tools(*answers)
        return [*other_tools, *field_differences("response", one, other)]

    def _prompts(self, a: Entry, b: Entry, one: Prompt, other: Prompt) -> list[FieldDifference]:
        self._histories.add((one.history, other.history))
        if a.request.canonical_digest == b.request.canonical_digest:
            return []
        if (settings := (one.settings, other.settings)) not in self._settings:
            self._settings[settings] = field_differences(
                "request", *(self._a.kept({**each.request}) for each in settings)
            )
        if one.history == other.history:
            return self._settings[settings]
        if self.diverged:
            messages = one.new, other.new
        elif one.earlier and (one.earlier == other.earlier or (one.earlier, other.earlier) in self._histories):
            messages = one.later, other.later
        else:
            messages = _all_messages(self._a, a, one), _all_messages(self._b, b, other)
        found = itertools.islice(self._messages(other.field or one.field, *messages), MOST_DIFFERENCES)
        return [*self._settings[settings], *found]

    def _messages(self, field: str, one: dict[int, Any], other: dict[int, Any]) -> Iterator[FieldDifference]:
        def kept(messages: dict[int, Any]) -> list[tuple[str, Any]]:
            placed = {str(position): without_ids(message) for position, message in messages.items()}
            return list(self._a.kept({"json": {field: placed}}).get("json", {}).get(field, {}).items())

        a, b = kept(one), kept(other)
        equals = common_subsequence(*([encode_sorted(message) for _, message in side] for side in (a, b)))
        for (row, column), (next_row, next_column) in itertools.pairwise([(-1, -1), *equals, (len(a), len(b))]):
            between = itertools.zip_longest(a[row + 1 : next_row], b[column + 1 : next_column], fillvalue=("", UNSET))
            for (at, left), (to, right) in between:
                yield from field_differences("request", left, right, ("json", field, int(to or at)))


def _all_messages(side: ComparedTape, entry: Entry, prompt: Prompt) -> dict[int, Any]:
    return dict(enumerate(side.whole_request(entry)["json"][prompt.field])) if prompt.field else {}


def _equate_partial_reads(one: dict[str, Any], other: dict[str, Any]) -> None:
    """Make two abandoned streams equal if one starts the other: how much had come depends on the chunking."""
    shorter, longer = sorted((str(one.get("text", "")), str(other.get("text", ""))), key=len)
    if longer.startswith(shorter) and not (one.get("stop_reason") or other.get("stop_reason")):
        one["text"] = other["text"] = longer


def _take_other_tools(one: dict[str, Any], other: dict[str, Any]) -> list[FieldDifference]:
    """Remove and return the calls of different tools, which differ as wholes and not argument by argument."""
    found = []
    lefts, rights = one.get("tool_calls") or [], other.get("tool_calls") or []
    for at, (left, right) in enumerate(zip(lefts, rights, strict=False)):
        if left and right and left.get("name") != right.get("name"):
            found.append(FieldDifference("response", f"json:answer.tool_calls[{at}]", left, right))
            lefts[at] = rights[at] = None
    return found
