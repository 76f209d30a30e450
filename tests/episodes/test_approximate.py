"""What the program and the user are told under `allow_misses` and `ignore`."""

import pickle
import subprocess
import traceback

import httpx
import pytest

import softprobe_otel as sp
from softprobe_otel.diagnostics import MissDiagnostic


def calls(world):
    return {
        "tool": lambda value: sp.wrap_tool_call(operation="search", args={"query": value}, fn=lambda: "found"),
        "http": lambda value: httpx.post(world.url, json={"query": value}, verify=False).text,
        "command": lambda value: subprocess.run(["echo", value], capture_output=True, check=True).stdout,
    }


@pytest.mark.parametrize("kind", ["tool", "http", "command"])
def test_an_allowed_miss_tells_the_program_nothing_of_the_tape(world, tape, tmp_path, kind):
    call, secret, out = calls(world)[kind], "n" + "987650", tmp_path / "out.tape"
    with sp.episode(tape):
        call(secret)
    with sp.episode(tape, allow_misses=True, out=out), pytest.raises(sp.ReplayMissError) as missed:
        call("n987651")
    error, copy = missed.value, pickle.loads(pickle.dumps(missed.value))
    assert secret not in f"{error!r} {error.args} {copy} {traceback.format_exception(error)}"
    assert secret in str(error.diagnostic)
    assert copy.diagnostic == error.diagnostic
    with sp.episode(out), pytest.raises(sp.ReplayMissError) as again:
        call("n987651")
    assert str(again.value) == str(error)


def test_a_miss_on_an_out_tape_keeps_the_text_that_it_had(world, tape, tmp_path, monkeypatch):
    call, out = calls(world)["tool"], tmp_path / "out.tape"
    with sp.episode(tape):
        call("first")
    with monkeypatch.context() as patch:
        patch.setattr(MissDiagnostic, "neutral_message", MissDiagnostic.__str__)  # as 0.2.0 wrote it
        with sp.episode(tape, allow_misses=True, out=out), pytest.raises(sp.ReplayMissError, match="first") as then:
            call("second")
    for options in ({}, {"allow_misses": True, "fallback": "model"}):
        with sp.episode(out, **options), pytest.raises(sp.ReplayMissError) as now:
            call("second")
        assert str(now.value) == str(then.value)


@pytest.mark.parametrize(("kind", "field"), [("tool", "json:query"), ("http", "json:query"), ("command", r"text:n\d")])
def test_an_answer_for_another_value_is_pointed_out(world, tape, tmp_path, kind, field):
    call, out = calls(world)[kind], tmp_path / "out.tape"
    with sp.episode(tape):
        answer = call("n1")
    with sp.episode(tape, ignore=field) as exact:
        call("n1")
    assert exact.notes == []
    with world.unreached(), sp.episode(tape, ignore=field, out=out) as episode:
        assert call("n2") == answer
    assert [note.startswith("recorded for another value of ") for note in episode.notes] == [True]
    comparison = sp.compare_tapes(tape, out)
    assert [bool(step.other_values) for step in comparison.steps] == [True]
    assert "! its answer was recorded for another value of" in str(comparison)
    assert b'"other_values":["' in comparison.to_json()
    with sp.episode(out) as again:
        call("n2")
    assert again.notes
