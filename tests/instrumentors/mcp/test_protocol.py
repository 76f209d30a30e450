"""Errors, cancellation, death, and all that a server does unasked."""

import anyio
import mcp
import pytest
from mcp import types

import softprobe_otel as sp
from support.mcp import ProtocolError, call, outline, session, unwrapped

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")


async def failure(awaitable):
    with pytest.raises(Exception) as caught:
        await awaitable
    return outline(caught.value)


def test_a_protocol_error_keeps_its_code_and_data(runs, log):
    async def agent():
        async with session(log.plain()) as client:
            with pytest.raises(ProtocolError) as caught:
                await call(client, "refuse")
            return caught.value.error, await call(client, "echo")

    error, _ = runs.both(agent)
    assert (error.code, error.message, error.data) == (-32042, "not today", {"retry": [1, None]})


def test_pages_follow_their_cursors(runs, log):
    async def agent():
        async with session(log.plain("--paged")) as client:
            first = await client.list_tools()
            cursor = first.model_dump(by_alias=True)["nextCursor"]
            second = await client.list_tools(params=types.PaginatedRequestParams(cursor=cursor))
            return len(first.tools), len(second.tools)

    assert runs.both(agent) == (6, 5)


def test_a_call_that_timed_out_times_out_again_though_its_answer_came_later(runs, log):
    async def agent():
        async with session(log.plain()) as client:
            return await failure(call(client, "late", timeout=0.05)), await call(client, "echo")

    assert "imed out" in runs.both(agent)[0][1]
    assert runs.entries()[1].response.end == "cancelled"


def test_a_call_that_was_cancelled_on_its_progress_is_cancelled_again(runs, log):
    async def agent():
        async with session(log.plain()) as client:
            with anyio.CancelScope() as scope:

                async def progress(*_):
                    scope.cancel()

                await call(client, "hang", progress)
            return scope.cancelled_caught, await call(client, "echo")

    assert runs.both(agent)[0]


def test_waiting_for_a_call_that_the_recording_cancelled_is_a_miss(runs, log, monkeypatch):
    async def agent(timeout=None):
        async with session(log.plain()) as client:
            try:
                return await call(client, "hang", timeout=timeout)
            except Exception as error:
                return type(error), str(getattr(error, "diagnostic", ""))

    runs.record(lambda: agent(0.05))
    monkeypatch.setattr("softprobe_otel.episodes.turns._CANCELLATION_GRACE_S", 0)
    kind, message = runs.replay(agent, allow_misses=True)
    assert kind is sp.ReplayMissError
    assert "the recording cancelled the call" in message


def test_a_server_that_dies_in_a_call_dies_again(runs, log):
    async def agent():
        async with session(log.plain()) as client:
            return await failure(call(client, "die")), await failure(call(client, "echo"))

    assert runs.both(agent)[0][1] == "Connection closed"


def test_a_server_that_dies_between_calls_is_dead_for_the_next_however_soon(runs, log):
    async def agent(pause=0):
        async with session(log.plain()) as client:
            await client.list_tools()
            last = await call(client, "answer_and_die")
            await anyio.sleep(pause)
            return last, await failure(call(client, "echo"))

    assert runs.record(lambda: agent(0.1)) == runs.replay(agent, strict=True)


def test_a_death_cuts_off_only_the_calls_that_it_cut_off(runs, log):
    async def agent():
        outcomes = []
        async with session(log.plain()) as client, anyio.create_task_group() as tasks:
            started = anyio.Event()

            async def progress(*_):
                started.set()

            async def hang():
                outcomes.append(await failure(call(client, "hang", progress)))

            tasks.start_soon(hang)
            await started.wait()
            outcomes.append(await call(client, "echo"))
            outcomes.append(await failure(call(client, "die")))
        return outcomes

    assert [outcome[1] for outcome in runs.both(agent)[1:]] == ["Connection closed"] * 2


def test_a_server_that_could_not_start_fails_on_the_same_attempt(runs, tmp_path, log):
    script = tmp_path / "flaky"
    plain = log.plain()
    server = mcp.StdioServerParameters(command=str(script), args=plain.args)

    async def once():
        async with session(server) as client:
            return await call(client, "echo")

    @sp.tool
    def install():
        script.symlink_to(plain.command)

    async def agent():
        failed = await failure(once())
        install()
        return failed, await once()

    assert runs.both(agent, instrument=["mcp"])[0][0] is FileNotFoundError


def test_a_line_that_is_no_message_reaches_the_handler(runs, log):
    async def agent():
        seen = []

        async def handler(message):
            seen.append(outline(message))

        async with session(log.plain(), message_handler=handler) as client:
            return await call(client, "garble"), seen

    assert runs.both(agent)[1][0][0].__name__ == "ValidationError"


def test_news_between_calls_comes_after_the_call_that_it_followed(runs, log):
    async def agent():
        order, arrived = [], anyio.Event()

        async def handler(message):
            order.append(str(unwrapped(message).params.uri))
            arrived.set()

        async with session(log.plain(), message_handler=handler) as client:
            await client.list_tools()
            order.append(await call(client, "echo"))
            await call(client, "announce")
            await arrived.wait()
        return order

    assert runs.both(agent)[1] == "news://today"
    assert runs.operations()[-2:] == [
        "plain tools/call announce",
        "plain push notifications/resources/updated announce",
    ]


def test_news_that_came_before_a_call_comes_before_it_in_a_faster_run(runs, log):
    async def agent(patient):
        order, arrived = [], anyio.Event()

        async def handler(_):
            order.append("news")
            arrived.set()

        async with session(log.plain(), message_handler=handler) as client:
            await client.list_tools()
            await call(client, "announce")
            if patient:
                await arrived.wait()
            order.append(await call(client, "echo"))
        return order

    assert runs.record(lambda: agent(True)) == runs.replay(lambda: agent(False))


def test_a_question_between_calls_is_asked_again_and_its_reply_must_match(runs, log):
    async def agent(root="file:///a"):
        asked = anyio.Event()

        async def roots(_):
            asked.set()
            return types.ListRootsResult(roots=[types.Root(uri=root)])

        async with session(log.plain(), list_roots_callback=roots) as client:
            await client.send_roots_list_changed()
            await asked.wait()
            await anyio.wait_all_tasks_blocked()
            return await call(client, "echo")

    runs.both(agent)
    with pytest.raises(sp.ReplayMissError, match=r"json:roots\[0\].uri"):
        runs.replay(lambda: agent("file:///b"))


def test_another_reply_to_the_servers_question_does_not_get_the_recorded_result(runs, log):
    async def agent(action="accept"):
        async def elicit(*_):
            return types.ElicitResult(action=action)

        async with session(log.plain(), elicitation_callback=elicit) as client:
            try:
                return await call(client, "confirm")
            except sp.ReplayMissError as miss:
                return miss.diagnostic.operation, miss.diagnostic.reason, await client.list_tools() is not None

    assert runs.both(agent).startswith("accept")
    assert runs.replay(lambda: agent("decline"), allow_misses=True) == (
        "plain elicitation/create confirm",
        "differs",
        True,
    )
