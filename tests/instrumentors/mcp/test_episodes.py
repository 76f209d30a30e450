"""Sessions among tools, rules, episodes and launchers."""

import anyio
import mcp
import pytest
import requests

import softprobe_otel as sp
from support.mcp import HERE, call, needs_second, session

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")


def test_a_wrapped_tool_owns_the_calls_beneath_it(runs, log):
    async def agent():
        async with session(log.plain()) as client:
            await client.list_tools()
            found = await sp.wrap_tool_call(operation="lookup", args=[], fn=lambda: call(client, "echo", by="tool"))
            return found, await call(client, "echo")

    found, direct = runs.both(agent)
    assert runs.operations() == ["plain initialize", "plain tools/list", "lookup", "plain tools/call echo"]
    with sp.episode(runs.tape, mode="replay", live=["tool:lookup"]):
        found_again, direct_again = anyio.run(agent)
    assert (found_again != found, direct_again) == (True, direct)


def test_a_server_that_starts_late_first_hears_what_set_the_session_up(runs, log):
    async def agent():
        async with session(log.plain()) as client:
            await client.set_logging_level("debug")
            await call(client, "unlock")
            return await call(client, "echo")

    runs.record(agent)
    before = len(log.lines())
    with sp.episode(runs.tape, mode="replay", live=["mcp:plain tools/call echo"]):
        anyio.run(agent)
    heard = ["start", "initialize", "notifications/initialized", "logging/setLevel", "tools/call echo"]
    assert log.lines()[before:] == heard


def test_a_live_server_needs_no_entry_and_may_ask_its_own_questions(runs, log):
    async def agent():
        async def elicit(*_):
            return mcp.types.ElicitResult(action="decline")

        async with session(log.plain(), elicitation_callback=elicit) as client:
            return await call(client, "confirm")

    with sp.episode(sp.empty_tape(), mode="replay", live=["mcp:plain"]):
        assert anyio.run(agent).startswith("decline")


def test_a_live_server_that_cannot_start_fails_the_call_at_once():
    async def agent():
        async with session(mcp.StdioServerParameters(command="/no/such/server")):
            pass

    with sp.episode(sp.empty_tape(), mode="replay", live=["mcp:*"]), pytest.RaisesGroup(FileNotFoundError):
        anyio.run(agent)


def test_a_call_that_is_pending_when_the_episode_ends_is_taped(log, tape):
    async def agent():
        started = anyio.Event()

        async def progress(*_):
            started.set()

        async with session(log.plain()) as client, anyio.create_task_group() as tasks:
            async with sp.episode(tape, mode="record"):
                tasks.start_soon(call, client, "hang", progress)
                await started.wait()
            tasks.cancel_scope.cancel()

    anyio.run(agent)
    [entry] = sp.load_tape(tape).entries
    assert (entry.response.end, list(entry.response.attachments)) == ("cancelled", ["events"])


def test_a_muted_tool_is_not_taped_and_succeeds_on_replay(runs, log):
    async def agent():
        async with session(log.plain()) as client:
            return len((await client.call_tool("echo")).content)

    assert runs.record(agent, mute=["mcp:plain"]) == 1
    assert runs.operations() == ["plain initialize", "plain tools/list"]
    assert runs.replay(agent, mute=["mcp:plain"]) == 0


def test_a_session_that_outlives_its_episode_belongs_to_the_next(log, tape):
    async def agent():
        async with sp.episode(sp.empty_tape(), mode="record"), session(log.plain()) as client:
            async with sp.episode(tape, mode="record"):
                recorded = await call(client, "echo")
            with log.unreached():
                async with sp.episode(tape, mode="replay"):
                    assert await call(client, "echo") == recorded

    anyio.run(agent)


@pytest.mark.slow
def test_a_session_from_before_the_episode_is_taken_over(log, tape, desk):
    async def export(client):
        steps = []

        async def progress(done, *_):
            steps.append(done)

        return await call(client, "export", progress), steps

    async def agent():
        async with session(desk) as client:
            await client.send_ping()
            async with sp.episode(tape, mode="record"):
                recorded = await export(client)
            assert recorded[1] == [1, 2]
            assert await export(client) != recorded
        async with session(desk) as client:
            await client.send_ping()
            before = len(log.lines())
            async with sp.episode(tape, mode="replay", allow_misses=True):
                assert await export(client) == recorded
                with pytest.raises(sp.ReplayMissError):
                    await call(client, "refund", cents=1)
            assert not {"export", "refund"} & set(log.lines()[before:])

    anyio.run(agent)
    assert {entry.category for entry in sp.load_tape(tape).entries} == {"MCP_CALL"}


@needs_second
def test_a_server_in_this_process_is_part_of_the_program(runs, world):
    server = mcp.server.MCPServer("inside", log_level="CRITICAL")

    @server.tool()
    def fetch() -> str:
        return requests.get(world.url).text

    async def agent():
        async with mcp.Client(server) as client:
            return await call(client, "fetch")

    runs.both(agent)
    assert [entry.category for entry in runs.entries()] == ["HTTP_CLIENT"]


@pytest.mark.slow
def test_a_python_server_stays_out_of_the_run_under_a_launcher(program, world, log):
    app = program(f"""
        import asyncio, os, sys
        from mcp import ClientSession, StdioServerParameters, stdio_client

        async def main():
            args = [{str(HERE / "plain.py")!r}, {str(log.path)!r}]
            server = StdioServerParameters(command=sys.executable, args=args, env=dict(os.environ))
            async with stdio_client(server) as streams, ClientSession(*streams) as client:
                await client.initialize()
                names = ["OTEL_PYTHON_SOFTPROBE_RUN", "PYTHONPATH"]
                print((await client.call_tool(os.environ.get("TOOL", "whoami"), dict(names=names))).content[0].text)

        asyncio.run(main())
    """)
    recorded = app.record()
    assert '"OTEL_PYTHON_SOFTPROBE_RUN": null, "PYTHONPATH": null' in recorded.stdout, recorded.stderr
    assert {entry.category for entry in sp.load_tape(app.tape).entries} == {"MCP_CALL"}
    with log.unreached():
        replayed, strayed = app.replay("--strict"), app.replay(env={"TOOL": "unlock"})
    assert (replayed.returncode, replayed.stdout) == (0, recorded.stdout)
    assert strayed.returncode == 3
    assert "--live 'mcp:plain tools/call unlock'" in strayed.stderr
