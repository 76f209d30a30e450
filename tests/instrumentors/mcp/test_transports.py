"""The SDK's own server, over stdio, streamable HTTP and SSE."""

import importlib
import socket

import anyio
import fastmcp
import mcp
import pytest
import requests
from fastmcp.client.transports import StdioTransport
from mcp import types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

import softprobe_otel as sp
from support.mcp import IS_FIRST, ProtocolError, call, needs_second, outline, session

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")


def callbacks(world, heard):
    async def roots(_):
        return types.ListRootsResult(roots=[types.Root(uri="file:///cases")])

    async def sample(_, params):
        opinion = await anyio.to_thread.run_sync(lambda: requests.get(f"{world.url}/model").json()["mark"])
        return types.CreateMessageResult(role="assistant", content={"type": "text", "text": opinion}, model="m")

    async def elicit(_, params):
        heard.append(params.message)
        return types.ElicitResult(action="accept", content={"cents": 1200})

    async def logged(params):
        heard.append(params.data)

    return {
        "list_roots_callback": roots,
        "sampling_callback": sample,
        "elicitation_callback": elicit,
        "logging_callback": logged,
    }


def test_all_that_a_session_can_do_replays(runs, desk, world):
    async def agent():
        heard = []

        async def progress(*report):
            heard.append(report)

        async with session(desk, **callbacks(world, heard)) as client:
            results = [
                await client.list_tools(),
                await client.call_tool("search", {"query": "Zoë"}),
                await client.call_tool("refund", {"cents": -1}),
                await client.call_tool("export", progress_callback=progress),
                await client.call_tool("review"),
                await client.list_resources(),
                await client.list_resource_templates(),
                await client.read_resource("policy://tone"),
                await client.read_resource("logo://5000"),
                await client.list_prompts(),
                await client.get_prompt("apology", {"name": "Ada"}),
            ]
        return results, heard

    results, heard = runs.record(agent)
    with world.unreached():
        assert runs.replay(agent, strict=True) == (results, heard)

    assert heard == [(1, 2, "step 1"), "exported part 1", (2, 2, "step 2"), "exported part 2", "How much?"]
    assert results[4].content[0].text.startswith("file:///cases")
    name = desk.split("/")[2] if isinstance(desk, str) else "desk"
    assert [(entry.operation.removeprefix(f"{name} "), entry.read_only) for entry in runs.entries()] == [
        ("initialize", True),
        ("tools/list", True),
        ("tools/call search", True),
        ("tools/call refund", False),
        ("tools/call export", False),
        ("tools/call review", False),
        ("roots/list review", True),
        (f"GET {world.url}/model", True),  # the callback's own call is the program's, and not the transport's
        ("sampling/createMessage review", True),
        ("elicitation/create review", True),
        ("resources/list", True),
        ("resources/templates/list", True),
        ("resources/read policy://tone", True),
        ("resources/read logo://5000", True),
        ("prompts/list", True),
        ("prompts/get apology", True),
    ]


def test_the_transport_is_in_no_report_and_starts_for_the_first_live_call(runs, desk, log):
    async def agent():
        async with session(desk) as client:
            return await call(client, "search", query="fees"), await call(client, "refund", cents=5)

    def dependencies(episode):
        found = sp.build_closure_report(episode).dependencies
        return {(one.category, one.provider) for one in found if one.category not in ("CLOCK", "RANDOM")}

    with sp.episode(runs.tape, mode="record") as episode:
        searched, refunded = anyio.run(agent)
    assert dependencies(episode) == {("MCP_CALL", "recorded")}
    assert runs.replay(agent, live=["mcp:never_called"]) == (searched, refunded)

    before = len(log.lines())
    with sp.episode(runs.tape, mode="replay", live=["mcp:refund"], strict=True) as episode:
        searched_again, refunded_again = anyio.run(agent)
    assert (searched_again, refunded_again[:10]) == (searched, "refunded 5")
    assert [line for line in log.lines()[before:] if line in ("search", "refund")] == ["refund"]
    assert dependencies(episode) == {("MCP_CALL", "recorded"), ("MCP_CALL", "live")}


@needs_second
def test_the_client_replays_with_a_subscription(runs, desk):
    async def agent():
        async with mcp.Client(sse_client(desk) if str(desk).endswith("/sse") else desk) as client:
            before = await client.read_resource("policy://tone")
            async with client.listen(resource_subscriptions=["policy://tone"]) as news:
                await client.call_tool("rewrite")
                event = await anext(news)
            return client.protocol_version, before, event, await client.read_resource("policy://tone")

    version, before, event, after = runs.both(agent)
    assert version >= "2026"
    assert (event.uri, before != after) == ("policy://tone", True)


@needs_second
def test_a_client_that_was_made_before_the_episode_is_in_it(runs, log):
    for run in (runs.record, runs.replay):
        client = mcp.Client(log.plain())

        async def agent(client=client):
            async with client:
                return await call(client, "echo")

        run(agent)
    assert "plain tools/call echo" in runs.operations()


def test_fastmcp_replays(runs, desk):
    async def agent():
        steps = []

        async def progress(done, *_):
            steps.append(done)

        client = fastmcp.Client(desk if isinstance(desk, str) else StdioTransport(desk.command, desk.args))
        async with client:
            names = [tool.name for tool in await client.list_tools()]
            exported = await client.call_tool("export", progress_handler=progress)
        async with client:  # over stdio it has kept the session
            tone = await client.read_resource("policy://tone")
        await client.close()
        return names, exported.data, steps, tone

    assert runs.both(agent)[2] == [1, 2]
    # fastmcp 3 first looks whether the URL is a file's name.
    assert {entry.category for entry in runs.entries() if entry.operation != "http:"} == {"MCP_CALL"}


def test_fastmcp_still_restarts_a_server_that_died(runs, log):
    async def agent():
        server = log.plain()
        client = fastmcp.Client(StdioTransport(server.command, server.args))
        async with client:
            with pytest.raises(ProtocolError):
                await client.call_tool("die")
        await anyio.wait_all_tasks_blocked()
        async with client:
            echoed = await client.call_tool("echo")
        await client.close()
        return echoed.content

    runs.both(agent)
    assert runs.operations().count("plain initialize") == 2


@pytest.mark.parametrize("path", ["mcp", "sse"])
def test_a_server_that_is_down_fails_as_it_does_without_us(runs, path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))

        async def agent():
            try:
                async with session(f"http://127.0.0.1:{deaf.getsockname()[1]}/{path}"):
                    return "connected"
            except Exception as error:
                return outline(error)

        failure = runs.both(agent)
        assert failure == anyio.run(agent)
    assert "ConnectError" in str(failure)


def test_the_programs_own_exception_leaves_as_it_does_without_us(runs, url, log):
    async def agent():
        outlines = []
        for server in (log.plain(), f"{url}/mcp", f"{url}/sse"):
            try:
                async with session(server):
                    raise KeyError("mine")
            except Exception as error:
                outlines.append(outline(error))
        return outlines

    assert runs.both(agent) == anyio.run(agent)
    assert len(runs.entries()) == 3


@needs_second
def test_a_transports_error_keeps_its_class_and_cause(runs, world):
    world.routes["/mcp"] = lambda exchange: setattr(exchange, "close_connection", True)

    async def agent():
        opening = streamable_http_client(f"{world.url}/mcp", keep_open_on_network_error=True)
        async with opening as streams, mcp.ClientSession(*streams) as client:
            with pytest.raises(mcp.MCPError) as caught:
                await client.initialize()
        return outline(caught.value), outline(caught.value.__cause__)

    error, cause = runs.both(agent)
    assert (error[0].__name__, cause[0].__name__) == ("ConnectionClosedError", "RemoteProtocolError")
    assert len(world.requests) == 1


def test_a_response_hook_is_shown_the_session_id(runs, url):
    async def agent():
        ids = set()

        async def capture(response):
            ids.add(response.headers.get("mcp-session-id"))

        httpx = importlib.import_module("httpx" if IS_FIRST else "httpx2")
        async with httpx.AsyncClient(event_hooks={"response": [capture]}) as client:
            async with session(streamable_http_client(f"{url}/mcp", http_client=client)):
                pass
            assert client.event_hooks["response"] == [capture]
        return ids - {None}

    (recorded,) = runs.record(agent)
    assert recorded not in runs.tape.read_text()
    assert runs.replay(agent) == {"__secret_issued_session_1__"}


def test_session_ids_are_given_back(runs, url):
    async def agent():
        ids = []
        async with session(sse_client(f"{url}/sse", on_session_created=ids.append)):
            pass
        async with streamable_http_client(f"{url}/mcp") as ends, mcp.ClientSession(*ends[:2]) as client:
            await client.initialize()
            return ids + [get() for get in ends[2:]]

    ids = runs.record(agent)
    assert [len(one) for one in ids] == [32] * (2 if IS_FIRST else 1)
    assert not any(one in runs.tape.read_text() for one in ids)
    assert runs.replay(agent) == [f"__secret_issued_session_{number + 1}__" for number in range(len(ids))]
