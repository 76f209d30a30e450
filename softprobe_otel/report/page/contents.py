"""All that a page shows, as plain data."""

from __future__ import annotations

import itertools
from collections import Counter
from typing import Any

import msgspec
from msgspec import UNSET

from softprobe_otel._util.text import around_difference
from softprobe_otel.conversation.messages import Message, ToolCall
from softprobe_otel.conversation.trajectory import ModelTurn, Trajectory
from softprobe_otel.report.comparison import Comparison
from softprobe_otel.report.entries import has_failed, outcome_of, response_size
from softprobe_otel.report.excerpts import line_changes
from softprobe_otel.report.file_changes import FileChange, file_changes, own_writes, shown_path
from softprobe_otel.report.labels import label_of
from softprobe_otel.report.page.blobs import Blobs
from softprobe_otel.report.steps import FieldDifference, Step
from softprobe_otel.shared_state.closure import closure_of
from softprobe_otel.tape.format import Entry, Payload
from softprobe_otel.tape.inspection import is_background, plain_bytes
from softprobe_otel.tape.tape import Tape

_LONGEST_VALUE, _MOST_LINES, _LARGEST_PATCHED = 1500, 400, 1 << 20


def contents_of(shown: Trajectory | Comparison) -> dict[str, Any]:
    """Return all that the page of a tape or a comparison shows, as plain data."""
    page = _Page()
    contents: dict[str, Any] = {"blobs": page.blobs.table, "shared": page.shared}
    if isinstance(shown, Trajectory):
        return contents | {"tapes": [page.tape(shown)]}
    comparison = {
        "equal": shown.equal,
        "counts": shown.counts,
        "steps": [*map(page.step, shown.steps)],
        "differences": [*map(page.difference, shown.differences)],
    }
    return contents | {"tapes": [page.tape(shown.a), page.tape(shown.b)], "comparison": comparison}


class _Page:
    def __init__(self) -> None:
        self.blobs = Blobs()
        self.shared: list[msgspec.Raw] = []  # messages and differences, each once
        self._numbers: dict[bytes, int] = {}
        self._differences: dict[int, int] = {}

    def _share(self, value: Any) -> int:
        encoded = msgspec.json.encode(value)
        if (number := self._numbers.setdefault(encoded, len(self.shared))) == len(self.shared):
            self.shared.append(msgspec.Raw(encoded))
        return number

    def tape(self, trajectory: Trajectory) -> dict[str, Any]:
        tape, setup = trajectory.tape, trajectory.tape.setup
        turns = {turn.sequence: turn for turn in trajectory.turns}
        closure = closure_of(setup.episode_id, tape.entries)
        needs = Counter((each.category, each.operation, each.provider, each.call_site) for each in closure.dependencies)
        return {
            "name": (tape.path.name if tape.path else "tape").encode(errors="replace").decode(),
            "episode": setup.episode_id,
            "started": setup.started_us // 1000,
            "state": "unfinished" if not tape.sealed else "from a run that failed" if setup.failed else "",
            "input": None if setup.input is None else _text(setup.input),
            "ignore": setup.ignore,
            "secrets": list(setup.environment),
            "totals": trajectory.totals,
            "finalAnswer": trajectory.final_answer,
            "entries": [self._entry(trajectory, entry, turns.get(entry.sequence)) for entry in tape.entries],
            "level": closure.run_level,
            "dependencies": [[*need, count] for need, count in needs.items()],
            "changes": [self._change(tape, change) for change in file_changes(tape)],
            "written": list(own_writes(tape).items()),
        }

    def _entry(self, trajectory: Trajectory, entry: Entry, turn: ModelTurn | None) -> dict[str, Any]:
        tape, blobs, request, response = trajectory.tape, self.blobs, entry.request, entry.response
        kind, label = label_of(trajectory, entry)
        attachments = (response.attachments or {}).items()
        inline = None if request.stored else blobs.of_text(bytes(request.canonical).decode())
        row = {
            "n": entry.sequence,
            "kind": kind,
            "operation": entry.operation,
            "label": label if label != entry.operation else None,
            "site": entry.call_site,
            "parent": entry.causal_parent,
            "start": entry.start_us,
            "took": entry.duration_us,
            # An SDK closes a stream once it has the last event.
            "outcome": outcome_of(entry).removesuffix(" closed" if turn and turn.stop_reason else ""),
            "size": response_size(entry),
            "request": blobs.of_payload(tape, request.stored) if request.stored else inline,
            "upload": blobs.of_payload(tape, request.body),
            "head": blobs.of_text(bytes(response.head).decode()) if response.head else None,
            "body": blobs.of_payload(tape, response.body, response.coding),
            "error": blobs.of_payload(tape, response.error),
            "attachments": {name: blobs.of_payload(tape, payload) for name, payload in attachments} or None,
            "edits": [*map(shown_path, entry.edits)] if entry.edits else None,
            "turn": turn and self._turn(turn),
            "failed": has_failed(entry) or None,
            "background": is_background(entry) or None,
            "readOnly": entry.read_only or None,
            "redacted": response.redacted or None,
            "otherWrites": entry.under_other_writes or None,
            "otherValues": entry.other_values,
        }
        return {name: value for name, value in row.items() if value is not None}

    def _turn(self, turn: ModelTurn) -> dict[str, Any]:
        return {
            "model": turn.model,
            "continues": turn.continues,
            "sent": [*map(self._message, turn.messages)],
            "answers": [*map(self._message, (turn.answer, *turn.alternatives))],
            "stop": turn.stop_reason,
            "error": turn.error,
            "tokens": [turn.input_tokens, turn.output_tokens],
        }

    def _message(self, message: Message) -> int:
        parts = {
            "role": message.role,
            "text": message.text,
            "reasoning": message.reasoning,
            "calls": [*map(self._call, message.tool_calls)],
            "results": [[result.name, self.blobs.of_text(result.text)] for result in message.tool_results],
            "other": [around_difference([_text(part)], 300)[0] for part in message.other],
        }
        return self._share({name: part for name, part in parts.items() if part})

    def _call(self, call: ToolCall) -> dict[str, Any]:
        # Values go as text: a browser would round a large number.
        named = call.arguments if isinstance(call.arguments, dict) else {"": call.arguments}
        result = None if call.result is None else self.blobs.of_text(call.result)
        return {"name": call.name, "arguments": [[key, _text(value)] for key, value in named.items()], "result": result}

    def _change(self, tape: Tape, change: FileChange) -> dict[str, Any]:
        row = {"n": change.sequence, "path": change.path, "action": change.action, "minor": change.is_bookkeeping}
        before, after = (
            None if change.is_bookkeeping else _file_text(tape, p) for p in (change.before, change.content)
        )
        if before is not None and (after is not None or change.action == "removed"):
            return row | {"lines": _patch(before, after or "")}
        return row | {"content": self.blobs.of_payload(tape, change.content)}

    def step(self, step: Step) -> list[Any]:
        a, b = (entry.sequence if entry else 0 for entry in (step.a, step.b))
        return [step.kind, a, b, [*map(self.difference, step.differences)], step.moved]

    def difference(self, difference: FieldDifference) -> int:
        if id(difference) not in self._differences:  # a changed setting is in every request, as one object
            self._differences[id(difference)] = self._share(_difference(difference))
        return self._differences[id(difference)]


def _text(value: Any) -> str:
    return value if type(value) is str else msgspec.json.encode(value).decode()


def _file_text(tape: Tape, payload: Payload | None) -> str | None:
    if payload is None or payload.size > _LARGEST_PATCHED:
        return None
    try:
        return plain_bytes(tape, payload).decode()
    except UnicodeDecodeError:
        return None


def _patch(before: str, after: str) -> list[str]:
    lines = [
        line[:_LONGEST_VALUE] for line in itertools.islice(line_changes(before, after, context=3), _MOST_LINES + 1)
    ]
    return lines if len(lines) <= _MOST_LINES else [*lines[:-1], "@ and more"]


def _difference(difference: FieldDifference) -> dict[str, Any]:
    a, b, named = difference.a, difference.b, {"part": difference.part, "field": difference.field}
    if isinstance(a, str) and isinstance(b, str) and "\n" in a.strip() + b.strip():
        lines = _patch(a, b)
        if all(len(line) < _LONGEST_VALUE for line in lines):
            return named | {"lines": lines}
    present = {side: value for side, value in (("a", a), ("b", b)) if value is not UNSET}
    texts = [msgspec.json.encode(value).decode() for value in present.values()]
    return named | dict(zip(present, around_difference(texts, _LONGEST_VALUE), strict=True))
