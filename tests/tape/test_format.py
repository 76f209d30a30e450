import json
import os
import random
import re
import stat
from pathlib import Path

import httpx
import pytest
from opentelemetry.sdk.trace.export import SpanExporter

import softprobe_otel as sp
from softprobe_otel.tape.exporter import TapeExporter
from softprobe_otel.tape.files import store_path


@sp.tool
def echo(value):
    return value


def prose(seed, size=2000):
    return random.Random(seed).randbytes(size // 2).hex()


def stored_files(tape):
    return sorted(path for path in tape.with_name(tape.name + ".cas").glob("*") if not path.name.startswith("."))


def test_a_sealed_tape_is_one_json_document_with_one_entry_a_line(tape):
    with sp.episode(tape, episode_id="demo"):
        sp.wrap_tool_call(operation="crm.search", args=["Zoë"], fn=lambda: "found", call_site="a#b", causal_parent="t1")
        echo(2)
    document = json.loads(tape.read_text())
    assert document["schema"] == "softprobe.dependency-tape/v1"
    assert [json.loads(line.rstrip(",")) for line in tape.read_text().splitlines()[1:-1]] == document["entries"]
    first, second = document["entries"]
    assert (first["sequence"], first["category"], first["operation"]) == (1, "TOOL_CALL", "crm.search")
    assert (first["call_site"], first["causal_parent"], second["causal_parent"]) == ("a#b", "t1", None)
    assert re.fullmatch("sha256:[0-9a-f]{64}", first["request"]["canonical_digest"])
    assert first["request"]["canonical"] == {"args": ["Zoë"]}
    assert first["response"] == {"runtime_type": "str", "body": {"text": '"found"'}}
    assert os.listdir(tape.parent) == ["run.tape"]


def test_large_payloads_are_stored_once_by_content_and_privately(tape):
    with sp.episode(tape):
        for number in range(3):
            sp.wrap_tool_call(operation="read", args=[number], fn=lambda: prose(1, 9000))
    (file,) = stored_files(tape)
    assert tape.read_text().count(f'"payload_ref":"artifact:sha256:{file.name}"') == 3
    assert [stat.S_IMODE(path.stat().st_mode) for path in (tape, file)] == [0o600, 0o600]


def whole_history(turn, history):
    return {"model": "m", "messages": history}


def changing_system_prompt(turn, history):
    return {"model": "m", "messages": [{"role": "system", "content": f"It is {turn} o'clock"}, *history], "n": turn}


def moving_cache_mark(turn, history):
    return {"messages": [*history[:-1], history[-1] | {"cache_control": {}}], "tools": prose("tools", 6000)}


def sliding_window(turn, history):
    return {"messages": history[-12:]}


@pytest.mark.parametrize("shape", [whole_history, changing_system_prompt, moving_cache_mark, sliding_window])
def test_interleaved_conversations_grow_linearly(shape, world, tape):
    world.route("/chat")(lambda exchange: exchange.reply("ok"))

    def converse():
        histories = {name: [] for name in "abc"}
        for turn in range(40):
            for name, history in histories.items():
                history.append({"role": "user", "content": prose(f"{name}{turn}")})
                client.post("/chat", json=shape(turn, history))

    with httpx.Client(base_url=world.url) as client:
        with sp.episode(tape):
            converse()
        with world.unreached(), sp.episode(tape, strict=True):
            converse()
    assert sum(file.stat().st_size for file in stored_files(tape)) < 1.4 * 3 * 40 * 2000
    loaded = sp.load_tape(tape)
    assert json.loads(loaded.canonical_request(loaded.entries[-1]))["json"]["messages"][-1]["content"] == prose("c39")


def test_each_call_is_in_the_journal_before_the_program_sees_its_result(tape):
    partial = tape.with_name("run.tape.partial")
    with sp.episode(tape):
        for count in (1, 2):
            echo(prose(count, 9000))
            assert len(sp.load_tape(partial).entries) == count
            assert not tape.exists()
    assert not partial.exists()


def test_spans_are_the_recording_path_whatever_the_sdk_settings(tape, monkeypatch):
    for name, value in {"SDK_DISABLED": "true", "TRACES_SAMPLER": "always_off", "ATTRIBUTE_COUNT_LIMIT": "1"}.items():
        monkeypatch.setenv(f"OTEL_{name}", value)
    spans, export = [], TapeExporter.export
    monkeypatch.setattr(TapeExporter, "export", lambda self, batch: spans.extend(batch) or export(self, batch))
    with sp.episode(tape, episode_id="e1"):
        sp.wrap_tool_call(operation="ping", fn=lambda: 1, call_site="here")
    (entry,) = sp.load_tape(tape).entries
    assert issubclass(TapeExporter, SpanExporter)
    assert {name: value for name, value in spans[0].attributes.items() if name.startswith("softprobe.")} == {
        "softprobe.dependency.category": "TOOL_CALL",
        "softprobe.dependency.operation": "ping",
        "softprobe.dependency.call_site": "here",
        "softprobe.dependency.digest": entry.request.canonical_digest,
        "softprobe.dependency.provider": "recorded",
        "softprobe.episode.id": "e1",
        "softprobe.episode.mode": "record",
    }


def test_recording_again_removes_only_the_payloads_that_no_tape_needs(tape):
    def record(seed, fail=False):
        with sp.episode(tape, mode="record"):
            sp.wrap_tool_call(operation="read", fn=lambda: prose(seed, 9000))
            assert not fail

    record(1)
    record(2)
    assert len(stored_files(tape)) == 1
    with pytest.raises(AssertionError):
        record(3, fail=True)
    assert len(stored_files(tape)) == 2
    for path, seed in ((tape, 2), (tape.with_name("run.tape.partial"), 3)):
        with sp.episode(path, mode="replay"):
            assert sp.wrap_tool_call(operation="read", fn=pytest.fail) == prose(seed, 9000)
    with sp.episode(tape, mode="record"):
        pass
    assert os.listdir(tape.parent) == ["run.tape"]


def test_a_second_recorder_is_refused_and_harms_nothing(tape):
    with sp.episode(tape):
        echo(1)
        with pytest.raises(sp.RecordingError, match="being recorded by another run"), sp.episode(tape):
            pass
        echo(2)
    assert len(sp.load_tape(tape).entries) == 2


def test_a_file_that_is_no_tape_is_never_recorded_over(tmp_path):
    script = tmp_path / "agent.py"
    script.write_text("print('precious')")
    with pytest.raises(sp.TapeError, match="not a softprobe-otel tape"), sp.episode(script, mode="record"):
        pass
    assert script.read_text() == "print('precious')"


def test_a_failed_write_leaves_the_program_alone_and_fails_the_recording(tape):
    with pytest.raises(sp.RecordingError, match="echo could not be written"), sp.episode(tape) as running:
        store_path(Path(running.plan.journal)).write_text("a file where the store should be")
        seen = echo(prose(1, 9000))
    assert seen == prose(1, 9000)
    assert not tape.exists()


def test_a_tape_in_memory_records_saves_loads_and_replays(tape):
    memory = sp.empty_tape()
    with sp.episode(memory) as running:
        echo(prose(1, 9000))
        assert (running.mode, len(running.tape.entries)) == ("record", 1)
    assert not os.listdir(tape.parent)
    sp.save_tape(tape, memory)
    for source in (memory, sp.load_tape(tape), tape):
        with sp.episode(source, strict=True) as running:
            assert running.mode == "replay"
            assert echo(prose(1, 9000)) == prose(1, 9000)
