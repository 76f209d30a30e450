"""Compares two tapes step by step."""

from __future__ import annotations

import contextlib
import gc
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, get_args

import msgspec
from msgspec import UNSET

from softprobe_otel._util.text import around_difference
from softprobe_otel.conversation.trajectory import TapeSource, Trajectory, read_trajectory
from softprobe_otel.filesystem.edited_since import CHANGED
from softprobe_otel.report.alignment import Alignment, raced
from softprobe_otel.report.comparable import ComparedTape, spares_answer
from softprobe_otel.report.file_changes import shown_path
from softprobe_otel.report.steps import FieldDifference, Step, StepDiffer, StepKind, field_differences
from softprobe_otel.tape.fields import IGNORE_KINDS, Fields
from softprobe_otel.tape.format import Entry

SCHEMA = "softprobe.tape-diff/v1"
_LONGEST_VALUE = 2000


class Comparison:
    """How tape B differs from tape A. `str()` gives what `softprobe-otel diff` prints."""

    def __init__(self, a: Trajectory, b: Trajectory, ignore: Iterable[str] = ()) -> None:
        self.a, self.b = a, b
        asked = list(ignore)
        fields = Fields([*a.tape.setup.ignore, *b.tape.setup.ignore, *asked], IGNORE_KINDS)
        in_model_answers = Fields(filter(spares_answer, asked), IGNORE_KINDS)
        sides = ComparedTape(a, fields, in_model_answers), ComparedTape(b, fields, in_model_answers)
        self.steps = _steps(*sides)
        # Of the runs as wholes: their input, their success, and the files that they left.
        one, other = (_about_run(side) | files for side, files in zip(sides, _own_files(*sides), strict=True))
        self.differences = field_differences("run", one, other)

    @property
    def equal(self) -> bool:
        """Whether every step is the same, and the runs as wholes are too."""
        return self.first_divergence is None and not self.differences

    @property
    def first_divergence(self) -> Step | None:
        """The first step that is not the same on both tapes, or None."""
        return next((step for step in self.steps if step.kind != "same"), None)

    @property
    def counts(self) -> dict[StepKind, int]:
        """The number of steps of each kind."""
        return dict.fromkeys(get_args(StepKind), 0) | Counter(step.kind for step in self.steps)

    def to_json(self) -> bytes:
        """Return the document that `softprobe-otel diff --json` prints."""
        first = self.first_divergence
        document = {
            "schema": SCHEMA,
            "equal": self.equal,
            "counts": self.counts,
            "first_divergence": first and self.steps.index(first),
            "a": _about(self.a),
            "b": _about(self.b),
            "differences": [*map(encode_difference, self.differences)],
            "steps": [*map(_encode_step, self.steps)],
        }
        return msgspec.json.encode(document)

    def __str__(self) -> str:
        from softprobe_otel.report.terminal import comparison_lines

        return "\n".join(text for _, text in comparison_lines(self))

    def __repr__(self) -> str:
        counts = ", ".join(f"{count:,} {kind}" for kind, count in self.counts.items() if count)
        return f"<Comparison: {'equal' if self.equal else 'not equal'}, {counts or 'no calls'}>"


def compare_tapes(a: TapeSource, b: TapeSource, *, ignore: Iterable[str] = ()) -> Comparison:
    """Compare two tapes, or the tapes at two paths. Raises TapeError.

    `ignore` adds to the fields that either tape was recorded with, and reaches answers as well as requests.
    What a tape was recorded with never reaches a model's answer.
    """
    with gc_paused():
        return Comparison(read_trajectory(a), read_trajectory(b), [ignore] if isinstance(ignore, str) else ignore)


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """Pause the garbage collector, which would take a third of the time on a large tape and find nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _aligned(a: ComparedTape, b: ComparedTape) -> Alignment:
    alignment = Alignment(len(a.calls), len(b.calls))

    def pair_equals() -> None:
        for keys in ((a.whole_key, b.whole_key), (a.request_key, b.request_key), (a.reply_key, b.reply_key)):
            alignment.pair_in_order(*keys)
            alignment.pair_anywhere(*keys)

    pair_equals()
    if alignment.release_displaced():  # a call that repeats may now find its equal nearby
        pair_equals()
    alignment.pair_in_order(a.operation_key, b.operation_key)
    alignment.pair_in_order(a.place_key, b.place_key)
    return alignment


def _steps(a: ComparedTape, b: ComparedTape) -> list[Step]:
    rows = list(_aligned(a, b).rows())
    paired = [(left, right, moved) for left, right, moved in rows if left is not None and right is not None]
    displaced = [at for at, (_, _, moved) in enumerate(paired) if moved]
    pairs = [(a.calls[left], b.calls[right]) for left, right, _ in paired] if displaced else []
    by_chance = {paired[at][1] for at in raced(pairs, displaced, (a.calls, b.calls))}
    differ, steps = StepDiffer(a, b), []
    for left, right, moved in rows:
        if left is not None and right is not None:
            step = differ.step(left, right)
            step.moved = moved and right not in by_chance
            step.kind = "moved" if step.moved and step.kind == "same" else step.kind
        elif left is not None:
            step = Step("missing", a.calls[left], None)
        else:
            step = Step("added", None, b.calls[right or 0])
        differ.diverged |= step.kind != "same"
        steps.append(step)
    return steps


def _about_run(side: ComparedTape) -> dict[str, Any]:
    setup = side.tape.setup
    return {"input": side.kept({"json": setup.input}).get("json"), "failed": setup.failed}


def _own_files(a: ComparedTape, b: ComparedTape) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return what each run's program wrote. A file that only one of them changed is, for the other, as it was."""
    (left_a, scratch_a, before_a), (left_b, scratch_b, before_b) = a.own_files(), b.own_files()
    if (a.tape.setup.files_version or left_a) and (b.tape.setup.files_version or left_b):
        return (
            {"files": before_b | left_a, "scratch_files": scratch_a},
            {"files": before_a | left_b, "scratch_files": scratch_b},
        )
    one, other = (
        {shown_path(path): digest for path, digest in side.tape.setup.files_left.items() if digest != CHANGED}
        for side in (a, b)
    )
    both = one.keys() & other.keys()  # older tapes have only digests, and only of files that were read first
    return {"files_left": {path: one[path] for path in both}}, {"files_left": {path: other[path] for path in both}}


def _about(trajectory: Trajectory) -> dict[str, Any]:
    tape = trajectory.tape
    return {
        "path": tape.path and str(tape.path).encode(errors="replace").decode(),
        "episode_id": tape.setup.episode_id,
        "final_answer": trajectory.final_answer,
        "totals": trajectory.totals,
    }


def _encode_entry(entry: Entry | None) -> dict[str, Any] | None:
    if entry is None:
        return None
    return {name: getattr(entry, name) for name in ("sequence", "category", "operation", "call_site", "model_call")}


def _encode_step(step: Step) -> dict[str, Any]:
    encoded: dict[str, Any] = {"kind": step.kind, "a": _encode_entry(step.a), "b": _encode_entry(step.b)}
    if step.kind == "changed":
        encoded["differences"] = [*map(encode_difference, step.differences)]
    if step.moved:
        encoded["moved"] = True
    if step.under_other_writes:
        encoded["under_other_writes"] = True
    if step.other_values:
        encoded["other_values"] = step.other_values
    return encoded


def encode_difference(difference: FieldDifference) -> dict[str, Any]:
    """Return a difference as JSON values, with long ones cut down to where they differ."""
    values = {side: value for side, value in (("a", difference.a), ("b", difference.b)) if value is not UNSET}
    encoded = {"part": difference.part, "field": difference.field}
    texts = [value if type(value) is str else msgspec.json.encode(value).decode() for value in values.values()]
    if max(map(len, texts)) <= _LONGEST_VALUE:
        return encoded | values
    return encoded | dict(zip(values, around_difference(texts, _LONGEST_VALUE), strict=True)) | {"shortened": True}
