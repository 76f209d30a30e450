import asyncio
import contextlib
import gzip
import json
import random
import subprocess
import sys
import time
import uuid
from pathlib import Path

import httpx
import pytest
from hypothesis import given, settings, strategies as st
from msgspec import UNSET

import softprobe_otel as sp
from support.conversations import ask, record_agent, record_calls, serve_script
from support.evaluations import Model, request
from support.world import token

ACCOUNT, INVOICES = ("get_account", {"id": "A-42"}), ("list_invoices", {"id": "A-42"})
SCRIPT = [[ACCOUNT, INVOICES], [("refund", {"cents": 1200})], "Refunded."]


def kinds(comparison):
    return [(step.kind, step.entry.operation) for step in comparison.steps]


def fields(comparison):
    return [(d.part, d.field, d.a, d.b) for step in comparison.steps for d in step.differences]


def recorded_twice(a, b, action, **options):
    for number, tape in enumerate((a, b)):
        with sp.episode(tape):
            action(number)
    return sp.compare_tapes(a, b, **options)


def test_ids_times_and_chunks_of_a_model_are_no_difference(world, a, b):
    comparison = sp.compare_tapes(record_agent(a, world, SCRIPT), record_agent(b, world, SCRIPT))
    assert comparison.equal
    assert comparison.counts == {"same": 6, "changed": 0, "moved": 0, "added": 0, "missing": 0}
    digests = [[entry.request.canonical_digest for entry in sp.load_tape(tape).entries] for tape in (a, b)]
    assert digests[0] != digests[1]


def test_dates_request_ids_compression_and_readings_are_no_difference(world, a, b):
    def answer(exchange):
        body = json.dumps({"owner": "Zoë", "meta": {"request_id": token()}}).encode()
        zipped = len(world.requests) == 2
        headers = [("X-Amzn-RequestId", token()), *[("Content-Encoding", "gzip")] * zipped]
        exchange.reply(gzip.compress(body) if zipped else body, headers=headers)

    def act(number):
        [(time.time(), random.random(), uuid.uuid4()) for _ in range(number * 3)]
        httpx.get(f"{world.url}/account", verify=False)

    world.routes["/account"] = answer
    assert recorded_twice(a, b, act).equal
    assert len(sp.load_tape(b).entries) > len(sp.load_tape(a).entries)


def test_the_folder_of_a_recording_is_no_difference(tmp_path, a, b):
    for tape in (a, b):
        (folder := tmp_path / tape.stem).mkdir()
        with contextlib.chdir(folder), sp.episode(tape):
            subprocess.run(
                [sys.executable, "-S", "-c", "import os; print(os.getcwd())"], capture_output=True, check=True
            )
    assert sp.compare_tapes(a, b).equal


def test_every_kind_of_step(a, b):
    record_calls(a, ["early", "one", ("two", {"id": 1}, "x"), "three", "gone", "four"])
    record_calls(b, ["one", ("two", {"id": 2}, "y"), "three", "new", "four", "early"])
    comparison = sp.compare_tapes(a, b)
    assert kinds(comparison) == [
        ("same", "one"),
        ("changed", "two"),
        ("same", "three"),
        ("missing", "gone"),
        ("added", "new"),
        ("same", "four"),
        ("moved", "early"),
    ]
    assert fields(comparison) == [("request", "json:[0].id", 1, 2), ("response", "json", "x", "y")]
    first = comparison.first_divergence
    assert (comparison.equal, first.a.sequence, first.b.sequence) == (False, 3, 2)


def test_a_repeated_read_is_paired_with_the_one_that_gave_the_same(a, b):
    before, after = ("balance", None, 100), ("balance", None, 88)
    comparison = sp.compare_tapes(record_calls(a, [before, "refund", after]), record_calls(b, ["refund", after]))
    assert kinds(comparison) == [("missing", "balance"), ("same", "refund"), ("same", "balance")]


CALLS = st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 1), st.sampled_from([0, 1, True])), max_size=7)


@settings(max_examples=40)
@given(CALLS, CALLS)
def test_each_entry_is_in_one_step_and_only_equal_runs_are_equal(left, right):
    comparison = sp.compare_tapes(record_calls(sp.empty_tape(), left), record_calls(sp.empty_tape(), right))
    assert sorted(step.a.sequence for step in comparison.steps if step.a) == [*range(1, len(left) + 1)]
    assert [step.b.sequence for step in comparison.steps if step.b] == [*range(1, len(right) + 1)]
    assert comparison.equal == (repr(left) == repr(right))
    assert all(bool(step.differences) == (step.kind == "changed") for step in comparison.steps)


def test_calls_that_run_at_once_may_start_in_any_order(a, b):
    async def together(names):
        everyone = asyncio.Barrier(len(names))

        async def meet():
            await everyone.wait()
            await asyncio.sleep(0.001)

        await asyncio.gather(*(sp.wrap_tool_call(operation=name, args=[], fn=meet) for name in names))

    comparison = recorded_twice(a, b, lambda number: asyncio.run(together(("abc", "cab")[number])))
    assert kinds(comparison) == [("same", "c"), ("same", "a"), ("same", "b")]


def test_another_model_on_another_route(world, a, b):
    record_agent(a, world, SCRIPT)
    record_agent(b, world, [[ACCOUNT], [("refund", {"cents": 9900})], "Refunded more."], model="large")
    comparison = sp.compare_tapes(a, b, ignore=["json:model"])
    assert [step.kind for step in comparison.steps] == ["changed", "same", "missing", "changed", "changed", "changed"]
    assert ("response", "json:answer.tool_calls[0].arguments.cents", 1200, 9900) in fields(comparison)
    assert ("response", "json:answer.text", "Refunded.", "Refunded more.") in fields(comparison)
    assert (comparison.a.final_answer, comparison.b.final_answer) == ("Refunded.", "Refunded more.")
    assert (comparison.a.totals.tool_calls, comparison.b.totals.output_tokens) == (3, 15)


def test_a_changed_prompt_is_told_once(world, a, b):
    comparison = sp.compare_tapes(record_agent(a, world, SCRIPT, "At 9."), record_agent(b, world, SCRIPT, "At 10."))
    assert fields(comparison) == [("request", "json:messages[1].content", "At 9.", "At 10.")]
    assert sp.compare_tapes(a, b, ignore=[r"text:\d+\."]).equal
    assert sp.compare_tapes(a, b, ignore="json:messages[1].content").equal


def test_what_one_tape_was_recorded_to_ignore_is_ignored(a, b):
    record_calls(a, [("call", {"at": 1}, {"at": 1})], ignore=["json:..at"])
    assert sp.compare_tapes(a, record_calls(b, [("call", {"at": 2}, {"at": 2})])).equal


@pytest.mark.parametrize("position", [0, 1, 2])
def test_a_difference_anywhere_in_the_history_is_found(world, a, b, position):
    def act(number):
        serve_script(world, ["ok", "ok"])
        messages = [{"role": role, "content": "x"} for role in ("user", "assistant", "user")]
        with httpx.Client(verify=False) as client:
            ask(client, world, messages[:1])
            messages[position]["content"] = f"x{number}"
            ask(client, world, messages)

    assert fields(recorded_twice(a, b, act)) == [("request", f"json:messages[{position}].content", "x0", "x1")]


@pytest.mark.parametrize(("texts", "equal"), [(["ab", "abcd"], True), (["ab", "xb"], False)])
def test_a_stream_that_is_left_early_counts_as_far_as_both_read(world, a, b, texts, equal):
    def act(number):
        world.routes["/feed"] = lambda exchange: exchange.stream([texts[number].encode(), b"unread"])
        with httpx.stream("GET", f"{world.url}/feed", verify=False) as answer:
            next(answer.iter_raw())

    assert recorded_twice(a, b, act).equal is equal


def test_streams_that_the_sdk_closes_at_their_end_still_differ(world, a, b):
    import openai

    def act(number):
        serve_script(world, [("Yes", "Yes, but no")[number]])
        with openai.OpenAI(base_url=f"{world.url}/v1", api_key="made-up") as client:
            list(client.chat.completions.create(model="m", messages=[], stream=True))

    assert fields(recorded_twice(a, b, act)) == [("response", "json:answer.text", "Yes", "Yes, but no")]


def test_statuses_exceptions_and_commands(world, a, b):
    def fail(number):
        raise KeyError(number)

    def act(number):
        world.routes["/"] = lambda exchange: exchange.reply(b"\xff%d" % number, (200, 404)[number])
        httpx.get(world.url, verify=False)
        with contextlib.suppress(KeyError):
            sp.wrap_tool_call(operation="fail", args=[], fn=lambda: fail(number))
        subprocess.run(f"echo {number}; echo {number} >&2; exit {number}", shell=True, capture_output=True, check=False)

    found = {field: values for part, field, *values in fields(recorded_twice(a, b, act)) if part == "response"}
    assert found.pop("bytes")[0].startswith("2 bytes, sha256:")
    assert found == {
        "status": [200, 404],
        "error": ["KeyError: 0", "KeyError: 1"],
        "returncode": [0, 1],
        "stdout": ["0\n", "1\n"],
        "stderr": ["0\n", "1\n"],
    }


def test_the_input_of_the_run_counts(a, b):
    comparison = sp.compare_tapes(record_calls(a, [], input={"id": 1}), record_calls(b, [], input={}))
    assert (comparison.equal, comparison.differences) == (False, [sp.FieldDifference("run", "input.id", 1, UNSET)])


@pytest.mark.parametrize("differing", [None, "read", "tool", "own"])
def test_files_count_by_content_and_not_by_times_or_folder(tmp_path, a, b, differing):
    for tape in (a, b):
        texts = {name: tape.stem if name == differing else "same" for name in ("read", "tool", "own")}
        (folder := tmp_path / tape.stem).mkdir()
        for name in ("prompt.txt", "code.py")[:: 1 if tape == a else -1]:
            (folder / name).write_text(texts["read"] if name == "prompt.txt" else "old")
        with contextlib.chdir(folder), sp.episode(tape):
            [path.read_text() for path in sorted(Path().iterdir())]
            sp.wrap_tool_call(operation="save", args=[], fn=lambda t=texts: Path("out").write_text(t["tool"]) and None)
            Path("code.py").write_text(texts["own"])
    comparison = sp.compare_tapes(a, b)
    found = [field for _, field, *_ in fields(comparison)] + [each.field for each in comparison.differences]
    expected = {"read": ["content"], "tool": ["files.out"], "own": ['files["code.py"]'], None: []}
    assert (found, comparison.equal) == (expected[differing], differing is None)


def test_mcp_sessions_compare_by_what_was_said(tmp_path, a, b):
    import anyio

    from support.mcp import Log, session

    async def list_tools():
        async with session(Log(tmp_path / "servers.log").plain()) as client:
            await client.list_tools()

    comparison = recorded_twice(a, b, lambda _: anyio.run(list_tools))
    assert comparison.equal
    assert [step.entry.operation.split()[-1] for step in comparison.steps][-1] == "tools/list"


def test_evaluations_compare_by_outcome_and_not_by_receipt(world, a, b, monkeypatch):
    model = Model(world)
    for name, value in (model.addresses | model.keys).items():
        monkeypatch.setenv(name, value)

    def act(number):
        model.confidence = (0.9, 0.95)[number]
        sp.evaluate(**request())

    comparison = recorded_twice(a, b, act, ignore=["json:..evidence"])
    assert {(field.rpartition(".")[2], *values) for _, field, *values in fields(comparison)} == {
        ("confidence", 0.9, 0.95)
    }
    assert (comparison.a.totals.input_tokens, comparison.a.turns) == (1000, [])


def test_reading_the_turns_of_one_side_first_changes_nothing(world, a, b):
    one, other = (sp.read_trajectory(record_agent(tape, world, SCRIPT)) for tape in (a, b))
    assert one.tool_calls[0].result == "get_account gave {'id': 'A-42'}"
    assert sp.Comparison(one, other).equal


def test_a_replays_own_tape_is_equal_until_it_takes_another_route(a, b):
    def balance():
        return sp.wrap_tool_call(operation="balance", args=[], fn=token, read_only=True)

    def refund(cents):
        return sp.wrap_tool_call(operation="refund", args=[cents], fn=token)

    with sp.episode(a):
        balance(), refund(12)
    with sp.episode(a, out=b):
        balance(), refund(12)
    assert sp.compare_tapes(a, b).equal
    with sp.episode(a, out=b, live=["model"]):
        refund(12), balance()
    assert [step.entry.operation for step in sp.compare_tapes(a, b).steps if step.under_other_writes] == ["balance"]
    with sp.episode(a, out=b, allow_misses=True), pytest.raises(sp.ReplayMissError):
        balance(), refund(99)
    expected = [("request", "json:[0]", 12, 99), ("response", "outcome", "answered", "a replay miss")]
    assert fields(sp.compare_tapes(a, b)) == expected


@pytest.mark.parametrize("field", ["json:answer", "json:..text", "json:*", r"text:\d+"])
def test_what_a_tape_ignores_hides_no_models_answer(world, a, b, field):
    for tape, said in ((a, "Refunded 12."), (b, "Refunded 99.")):
        serve_script(world, [said])
        with sp.episode(tape, ignore=field), httpx.Client(verify=False) as client:
            ask(client, world, [{"role": "user", "content": "Refund me."}])
    for asked in ([], ["json:answer"], ["json:*"]):
        comparison = sp.compare_tapes(a, b, ignore=asked)
        assert fields(comparison) == [("response", "json:answer.text", "Refunded 12.", "Refunded 99.")]
    assert sp.compare_tapes(a, b, ignore="json:answer.text").equal
