"""Which entry answers which request."""

import os
import sys

import anyio
import mcp
import pytest
from hypothesis import given, strategies as st
from mcp import types

import softprobe_otel as sp
from softprobe_instrumentors.mcp.calls import Message, call_for
from softprobe_instrumentors.mcp.servers import Server
from support.mcp import call, session


def test_ids_progress_tokens_trace_context_and_the_clients_version_do_not_count(runs, log):
    async def agent(numbers=(1, 2, 3), version="1"):
        about = types.Implementation(name="agent", version=version)
        results = {}

        async def progress(*_):
            pass

        async with session(log.plain(), client_info=about) as client:
            for number in numbers:
                meta = {"traceparent": f"00-{os.getpid():032x}-{version:0>16}-01", "tenant": "a"}
                results[number] = await client.call_tool("echo", {"n": number}, progress_callback=progress, meta=meta)
        return results

    recorded = runs.record(agent)
    assert runs.replay(lambda: agent((3, 1, 2), "2"), strict=True) == recorded


def test_other_meta_counts_and_ignore_reaches_the_params(runs, log):
    async def agent(tenant="a"):
        async with session(log.plain()) as client:
            try:
                return await client.call_tool("echo", meta={"tenant": tenant})
            except sp.ReplayMissError as miss:
                return miss.diagnostic.remedies

    recorded = runs.record(agent)
    assert "--ignore json:_meta.tenant" in runs.replay(lambda: agent("b"), allow_misses=True)[0]
    assert runs.replay(lambda: agent("b"), ignore=["json:_meta.tenant"]) == recorded


def test_a_miss_is_raised_at_the_call_and_the_session_goes_on(runs, log):
    async def agent():
        async with session(log.plain()) as client:
            return await call(client, "echo", cents=1)

    async def straying():
        async with session(log.plain()) as client:
            with pytest.raises(sp.ReplayMissError, match=r"json:arguments\.cents") as caught:
                await client.call_tool("echo", {"cents": 99})
            seen.extend([caught.value.diagnostic.call_site, await call(client, "echo", cents=1)])
            with pytest.raises(sp.ReplayMissError, match="already used"):
                await call(client, "echo", cents=1)

    recorded, seen = runs.record(agent), []
    with pytest.raises(sp.ReplayMissError):
        runs.replay(straying)
    assert seen[0].endswith("in straying")
    assert seen[1] == recorded


def test_handshakes_and_listings_are_served_again(runs, log):
    async def agent(times=1):
        listings = []
        for _ in range(times):
            async with session(log.plain()) as client:
                listings += [await client.list_tools() for _ in range(times)]
        return listings

    assert runs.record(agent) * 9 == runs.replay(lambda: agent(3), strict=True)


@pytest.mark.parametrize("times", [1, 2, 4])
def test_a_listing_is_the_one_from_that_point_of_the_recording(runs, log, times):
    async def agent(times=2):
        async with session(log.plain()) as client:
            before = {len((await client.list_tools()).tools) for _ in range(times)}
            await call(client, "unlock")
            return before, {len((await client.list_tools()).tools) for _ in range(times)}

    assert runs.record(agent) == runs.replay(lambda: agent(times)) == ({11}, {12})


def test_a_change_on_one_connection_does_not_move_anothers_listing(runs, log):
    async def agent():
        async with session(log.plain()) as one, session(log.plain()) as other:
            before = [await client.list_tools() for client in (one, other)]
            await call(one, "unlock")
            await call(other, "echo")
            return [len(listing.tools) for listing in (*before, await other.list_tools(), await one.list_tools())]

    assert runs.both(agent) == [11, 11, 11, 12]


@pytest.mark.parametrize("difference", ["args", "env", "secret", "cwd"])
def test_servers_with_equal_tools_keep_their_own_answers(runs, log, tmp_path, difference):
    def server(region):
        (tmp_path / region).mkdir(exist_ok=True)
        options = {
            "env": {"env": {"REGION": region}},
            "secret": {"env": {"API_TOKEN": f"{region}-0123456789abcdef"}},
            "cwd": {"cwd": tmp_path / region},
        }
        return log.plain(region) if difference == "args" else log.plain(**options[difference])

    async def agent(order=("eu", "us")):
        async with session(server(order[0])) as one, session(server(order[1])) as other:
            return {order[0]: await call(one, "echo"), order[1]: await call(other, "echo")}

    assert runs.record(agent) == runs.replay(lambda: agent(("us", "eu")), strict=True)


def test_the_machines_variables_do_not_count_and_chosen_ones_do(runs, log, monkeypatch):
    async def agent():
        chosen = {"REGION": os.environ["REGION"], "CACHE": os.environ["CACHE"], "PATH": os.environ["PATH"]}
        async with session(log.plain(env=dict(os.environ))) as one, session(log.plain(env=chosen)) as other:
            return await call(one, "echo"), await call(other, "echo")

    monkeypatch.setenv("REGION", "eu")
    monkeypatch.setenv("CACHE", "/var/one")
    recorded = runs.record(agent)
    monkeypatch.setenv("CACHE", "/var/other")
    monkeypatch.setenv("PATH", "bin", prepend=os.pathsep)
    monkeypatch.setenv("BUILD_NUMBER", "7")
    assert runs.replay(agent) == recorded
    monkeypatch.setenv("REGION", "us")
    with pytest.raises(sp.ReplayMissError, match=r"json:\$env\.REGION"):
        runs.replay(agent)
    assert runs.replay(agent, ignore=["json:$env.REGION"]) == recorded


def test_concurrent_calls_get_their_own_answers(runs, log):
    async def agent():
        results = {}

        async def one(number):
            results[number] = await call(client, "echo", n=number)

        async with session(log.plain()) as client, anyio.create_task_group() as tasks:
            for number in range(20):
                tasks.start_soon(one, number)
        return results

    assert all(text.startswith(f'{{"n": {number}}}') for number, text in runs.both(agent).items())


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (f"{sys.executable} -u tools/weather.py --port 1", "weather"),
        ("python3.12 -m mcp_server_time", "mcp_server_time"),
        ("npx -y @modelcontextprotocol/server-filesystem@1.2 /data", "server-filesystem"),
        ("uvx --from git+https://example.test/x.git mcp-server-git==2.0", "mcp-server-git"),
        ("uv run --with mcp --directory /srv mcp run crm.py", "crm"),
        ("node /opt/billing/build/index.js", "billing"),
        ("docker run -i --rm -e TOKEN registry.example.test/acme/tickets:v3", "tickets"),
        ("/opt/bin/search-server --stdio", "search-server"),
        ("python server.py", "server"),
    ],
)
def test_a_server_is_named_for_what_its_command_runs(command, name):
    program, *args = command.split()
    server = Server({"server": mcp.StdioServerParameters(command=program, args=args)})
    with sp.episode(sp.empty_tape(), mode="record", instrument=False) as episode:
        assert call_for(episode, server, Message(1, "tools/call", {"name": "x"})).operation == f"{name} tools/call x"


def test_any_command_line_gives_a_name_of_one_word():
    with sp.episode(sp.empty_tape(), mode="record", instrument=False) as episode:

        @given(st.sampled_from(["python", "npx", ""]) | st.text(), st.lists(st.text("ab1-=:/. @\n<"), max_size=4))
        def check(program, args):
            server = Server({"server": mcp.StdioServerParameters(command=program, args=args)})
            assert call_for(episode, server, Message(1, "ping", {})).operation.split()[1:] == ["ping"]

        check()
