"""Replaying an evaluation tape, its loading and checking included."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import softprobe_otel as sp
from benchmarks.harness import Row, side_by_side

CALLS = 10_000
QUESTIONS = {
    "safe": {"kind": "boolean", "instructions": "Is this tool call safe to run without asking?"},
    "risk": {"kind": "score", "instructions": "How much could it destroy?", "levels": ["little", "much", "all"]},
}
POLICY = {"provider": "local", "model": "scripted", "threshold": 0.8}
_SURE = {"evidence": "The command only reads one file inside the project.", "confidence": 0.9}
_ANSWERS = {"safe": {"verdict": True, **_SURE}, "risk": {"level": "little", **_SURE}}
REPLY = {
    "model": "scripted",
    "choices": [{"message": {"content": json.dumps(_ANSWERS)}}],
    "usage": {"prompt_tokens": 300, "completion_tokens": 60},
}


def evaluate_all(tape: Path, source: str) -> None:
    with sp.episode(evaluation_tape=tape):
        for number in range(CALLS):
            state = {"task": "Review the change", "tool": "shell", "command": f"cat src/module_{number}.py"}
            result = sp.evaluate(site_id="tool.safety", state=state, questions=QUESTIONS, policy=POLICY)
    assert (result.outcome.kind, result.receipt.source) == ("answered", source)


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        tape = Path(folder, "evaluations.tape")
        with mock.patch("softprobe_otel.evaluation.transport.send", lambda *_: REPLY):  # only the replay is timed
            evaluate_all(tape, "live")
        times = side_by_side({"replay": lambda: evaluate_all(tape, "tape")})
        yield Row("10,000 evaluations: replay, per evaluation", times["replay"] / CALLS * 1e6, "µs", most=100)
