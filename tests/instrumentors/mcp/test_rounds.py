"""Calls that take several requests: rounds with a `requestState`, and tasks. They are sent as plain JSON-RPC."""

import contextlib
import itertools

import anyio
import mcp
import pytest

import softprobe_otel as sp
from softprobe_instrumentors.mcp import sdk
from softprobe_instrumentors.mcp.calls import Message
from support.mcp import Log


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path / "server.log")


@contextlib.asynccontextmanager
async def requests_to(log):
    ids = itertools.count(1)
    async with mcp.stdio_client(log.plain()) as (read, write):

        async def request(method, **params):
            await write.send(sdk.build(Message(next(ids), method, params)))
            return sdk.read(await read.receive()).content

        yield request


def in_rounds(log, *replies):
    """A reply of None leaves the call after its first round."""

    async def run():
        async with requests_to(log) as request:
            answers = []
            for reply in replies:
                state = (await request("tools/call", name="rounds"))["requestState"]
                if reply:
                    answers.append(await request("tools/call", name="rounds", requestState=state, inputResponses=reply))
            return answers

    return anyio.run(run)


def as_task(log, then="tasks/result"):
    async def run():
        async with requests_to(log) as request:
            task = (await request("tools/call", name="echo", task={}))["task"]
            return await request(then, taskId=task["taskId"])

    return anyio.run(run)


def refusal_in(raised):
    error = raised.value
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error.diagnostic


def test_a_round_with_a_taped_state_is_refused_and_the_offered_rule_runs_the_whole_call(tape, log):
    with sp.episode(tape, mode="record"):
        in_rounds(log, "accept")
    failure = pytest.raises((sp.ReplayMissError, ExceptionGroup))
    with log.unreached(), failure as raised, sp.episode(tape, fallback="mcp:rounds"):
        in_rounds(log, "decline")
    assert "requestState came from the tape" in refusal_in(raised).detail
    before = len(log.lines())
    with sp.episode(tape, live=refusal_in(raised).remedies[0].split("'")[1]):
        in_rounds(log, "decline")
    assert log.lines()[before:] == ["start", "tools/call rounds", "tools/call rounds"]


def test_the_next_round_of_a_live_call_is_live_though_the_tape_has_an_equal_one(tape, log):
    with sp.episode(tape, mode="record"):
        recorded = in_rounds(log, "accept")
    with sp.episode(tape, fallback="mcp:rounds"):
        assert in_rounds(log, None, "accept") != recorded
    with log.unreached(), sp.episode(tape, fallback="mcp:rounds"):
        assert in_rounds(log, "accept") == recorded


def test_a_tasks_requests_follow_the_call_that_began_it(tape, log):
    with sp.episode(tape, mode="record"):
        recorded = as_task(log)
    with sp.episode(tape, live="mcp:echo"):
        assert as_task(log) != recorded
    assert log.lines()[-1] == "tasks/result"
    failure = pytest.raises((sp.ReplayMissError, ExceptionGroup))
    with log.unreached(), failure as raised, sp.episode(tape, fallback="mcp:*"):
        as_task(log, "tasks/cancel")
    assert "taskId came from the tape" in refusal_in(raised).detail
