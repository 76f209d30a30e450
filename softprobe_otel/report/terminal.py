"""A comparison as lines for a terminal."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import UNSET

from softprobe_otel._util.text import around_difference, counted, duration, inert
from softprobe_otel.conversation.trajectory import Totals
from softprobe_otel.report.comparison import Comparison
from softprobe_otel.report.excerpts import line_changes
from softprobe_otel.report.labels import label_of
from softprobe_otel.report.steps import FieldDifference, Step

Line = tuple[str, str]  # what it tells of, which decides its colour, and its text

_SIGNS = {"same": "=", "changed": "~", "moved": ">", "added": "+", "missing": "-"}
_MOST_STEPS, _MOST_FIELDS, _MOST_LINES = 40, 6, 12
_WIDTH = 100


def comparison_lines(comparison: Comparison, *, everything: bool = False) -> Iterator[Line]:
    """Yield the lines that `diff` prints, each with its style. `everything` shortens nothing."""
    for style, text in _Printer(comparison, everything).lines():
        yield style, inert(text).replace("\n", "\\n")


class _Printer:
    def __init__(self, comparison: Comparison, everything: bool) -> None:
        self._comparison = comparison
        self._everything = everything
        self._sides = {"A": comparison.a, "B": comparison.b}
        self._digits = max(len(str(len(side.tape.entries))) for side in self._sides.values())
        self._indent = " " * (2 * self._digits + 6)
        self._told: set[int] = set()

    def lines(self) -> Iterator[Line]:
        comparison = self._comparison
        for name, side in self._sides.items():
            yield "title", f"{name}  {side.tape.path or 'a tape in memory'}{'' if side.tape.sealed else ', unfinished'}"
        if self._everything or not comparison.equal or any(step.approximate for step in comparison.steps):
            yield from (("", ""), ("quiet", f"  {'A':>{self._digits}} {'B':>{self._digits}}"), *self._steps())
        if comparison.differences:
            yield from (("", ""), ("changed", "the run as a whole"), *self._differences(comparison.differences))
        yield from self._final_answers()
        yield "", ""
        yield from _totals(comparison.a.totals, comparison.b.totals)
        yield "", ""
        counts = ", ".join(f"{count:,} {kind}" for kind, count in comparison.counts.items() if count) or "no calls"
        yield "title", f"{'equal' if comparison.equal else 'different'}: {counts}"
        if first := comparison.first_divergence:
            places = [f"{name} {entry.sequence}" for name, entry in (("A", first.a), ("B", first.b)) if entry]
            yield "", f"first divergence at {' and '.join(places)}, {first.kind}: {_cut(first.entry.operation)}"

    def _steps(self) -> Iterator[Line]:
        steps, shown, done = self._comparison.steps, 0, 0
        for dull, group in itertools.groupby(steps, lambda step: step.kind == "same" and not step.approximate):
            run = list(group)
            if dull and len(run) > 3 and not self._everything:
                yield "quiet", f"{'':{len(self._indent) - 2}}… {counted(len(run) - 1, 'equal step')}"
                done, run = done + len(run) - 1, run[-1:]
            for step in run:
                if not dull and (shown := shown + 1) > _MOST_STEPS and not self._everything:
                    yield "quiet", f"… {counted(len(steps) - done, 'more step')}; --all shows them"
                    return
                done += 1
                yield from self._step(step)

    def _step(self, step: Step) -> Iterator[Line]:
        numbers = " ".join(f"{entry.sequence if entry else '':>{self._digits}}" for entry in (step.a, step.b))
        kind, what = label_of(self._comparison.b if step.b else self._comparison.a, step.entry)
        remark = "  (moved)" if step.moved else ""
        yield step.kind, f"{_SIGNS[step.kind]} {numbers}  {kind:<7} {_cut(what)}{remark}"
        if step.under_other_writes:
            yield "changed", f"{self._indent}! its answer was recorded under other writes"
        if fields := step.other_values:
            yield "changed", f"{self._indent}! its answer was recorded for another value of {_cut(', '.join(fields))}"
        yield from self._differences(step.differences)

    def _differences(self, differences: list[FieldDifference]) -> Iterator[Line]:
        # A changed setting is in every request, as one object.
        again = [each.field for each in differences if id(each) in self._told]
        fresh = [each for each in differences if id(each) not in self._told]
        if again:
            yield "quiet", f"{self._indent}as above: {_cut(', '.join(again))}"
        for difference in fresh if self._everything else fresh[:_MOST_FIELDS]:
            self._told.add(id(difference))
            yield from ((style, self._indent + text) for style, text in self._difference(difference))
        if len(fresh) > _MOST_FIELDS and not self._everything:
            yield "quiet", f"{self._indent}… {counted(len(fresh) - _MOST_FIELDS, 'more field')}"

    def _difference(self, difference: FieldDifference) -> Iterator[Line]:
        name, a, b = f"{difference.part} {_cut(difference.field)}", difference.a, difference.b
        if isinstance(a, str) and isinstance(b, str) and "\n" in a.strip() + b.strip():
            yield "", name
            lines = list(line_changes(a, b, context=1))
            yield from self._lines(lines[lines[0][0] == "@" : len(lines) - (lines[-1][0] == "@")])
            return
        one, other = around_difference([_formatted(a), _formatted(b)], _WIDTH)
        if len(name + one + other) < _WIDTH:
            yield "", f"{name}: {one} → {other}"
        else:
            yield from (("", name), ("missing", f"  - {one}"), ("added", f"  + {other}"))

    def _lines(self, lines: list[str]) -> Iterator[Line]:
        shown = lines if self._everything else lines[:_MOST_LINES]
        texts = [line[1:] for line in shown]
        for at, line in enumerate(shown[:-1]):
            if line[0] + shown[at + 1][0] == "-+":
                texts[at : at + 2] = around_difference(texts[at : at + 2], _WIDTH)
        for line, text in zip(shown, texts, strict=True):
            style = {"-": "missing", "+": "added"}.get(line[0], "quiet")
            yield style, f"  …{text}" if line[0] == "@" else f"  {line[0]} {_cut(text, _WIDTH + 2)}"
        if len(shown) < len(lines):
            yield "quiet", f"  … {counted(len(lines) - len(shown), 'more line')}"

    def _final_answers(self) -> Iterator[Line]:
        answers = {name: side.final_answer for name, side in self._sides.items()}
        if answers["A"] == answers["B"]:
            answers = {"both": answers["A"]} if answers["A"] else {}
        yield from (("", ""), ("title", "final answer")) if answers else ()
        for name, answer in answers.items():
            lines = [part for line in (answer or "(none)").split("\n") for part in textwrap.wrap(line, _WIDTH) or [""]]
            if len(lines) > _MOST_LINES and not self._everything:
                lines[_MOST_LINES:] = ["…"]
            for at, line in enumerate(lines):
                yield "", f"  {'' if at else name:<{len(name)}}  {line}"


def _formatted(value: Any) -> str:
    return "(absent)" if value is UNSET else msgspec.json.encode(value).decode()


def _cut(text: str, width: int = _WIDTH) -> str:
    return around_difference([text], width)[0]


def _totals(a: Totals, b: Totals) -> Iterator[Line]:
    yield "title", f"{'totals':<16}{'A':>12}{'B':>12}{'change':>12}"
    counts = ("calls", "model_calls", "tool_calls", "input_tokens", "output_tokens")
    rows = [(name.replace("_", " "), name, "{:,}".format) for name in counts]
    for label, name, formatted in (*rows, ("time", "seconds", duration), ("model time", "model_seconds", duration)):
        one, other = getattr(a, name), getattr(b, name)
        if one or other or name == "calls":
            cells = ["unknown" if value is None else formatted(value) for value in (one, other)]
            change = (
                "" if None in (one, other) or cells[0] == cells[1] else "+-"[other < one] + formatted(abs(other - one))
            )
            yield "", f"  {label:<14}{cells[0]:>12}{cells[1]:>12}{change:>12}".rstrip()
