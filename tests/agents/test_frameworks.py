"""Unmodified agents on pydantic-ai, LangGraph and openai-agents, each with an MCP server and a tool that uses HTTP."""

import json

import pytest

import softprobe_otel as sp
from support.mcp import HERE, Log
from support.world import token

KEYS = {"OPENAI_API_KEY": "sk-made-up-0123456789", "DESK_TOKEN": "desk-made-up-9876543210"}
STEPS = [("search", {"query": "fees"}), ("balance", {"account": "A-42"}), ("refund", {"cents": 1200})]

SHARED = f"""
    import asyncio, os, sys, urllib.request

    WORLD = os.environ["WORLD"]
    DESK = dict(
        command=sys.executable,
        args=[{str(HERE / "desk.py")!r}, os.environ["LOG"]],
        env=dict(DESK_TOKEN=os.environ["DESK_TOKEN"]),
    )

    def balance(account: str) -> str:
        "Look up an account's balance."
        with urllib.request.urlopen(f"{{WORLD}}/accounts/{{account}}") as reply:
            return reply.read().decode()
"""

PYDANTIC_AI = """
    from fastmcp.client.transports import StdioTransport
    from pydantic_ai import Agent
    from pydantic_ai.mcp import MCPToolset
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIChatModel("m", provider=OpenAIProvider(base_url=WORLD + "/v1"))
    agent = Agent(model, tools=[balance], toolsets=[MCPToolset(StdioTransport(**DESK), init_timeout=90)])
    for message in agent.run_sync("Charged twice.").all_messages():
        print([getattr(part, "content", None) for part in message.parts])
"""

LANGGRAPH = """
    import mcp
    from langchain_core.tools import StructuredTool
    from langchain_openai import ChatOpenAI
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    def adapted(client, tool):
        async def run(**arguments):
            return (await client.call_tool(tool.name, arguments)).content[0].text

        return StructuredTool(name=tool.name, description=tool.name, args_schema=tool.input_schema, coroutine=run)

    async def main():
        async with mcp.Client(mcp.StdioServerParameters(**DESK)) as client:
            tools = [balance, *(adapted(client, tool) for tool in (await client.list_tools()).tools)]
            model = ChatOpenAI(model="m", base_url=WORLD + "/v1").bind_tools(tools)

            async def think(state):
                return {"messages": await model.ainvoke(state["messages"])}

            builder = StateGraph(MessagesState).add_node(think).add_node(ToolNode(tools))
            builder.add_edge(START, "think").add_conditional_edges("think", tools_condition).add_edge("tools", "think")
            for message in (await builder.compile().ainvoke({"messages": "Charged twice."}))["messages"]:
                print(message.content)

    asyncio.run(main())
"""

OPENAI_AGENTS = """
    import agents, openai
    from agents.mcp import MCPServerStdio
    from agents.tracing.processors import default_exporter

    default_exporter().endpoint = WORLD + "/v1/traces/ingest"

    class AsAtOpenAI(agents.OpenAIResponsesModel):
        def _supports_default_prompt_cache_key(self):  # the SDK sends its random key to no other host
            return True

    async def main():
        async with MCPServerStdio(DESK, client_session_timeout_seconds=90) as desk:
            model = AsAtOpenAI("m", openai.AsyncOpenAI(base_url=WORLD + "/v1"))
            agent = agents.Agent("clerk", model=model, tools=[agents.function_tool(balance)], mcp_servers=[desk])
            for item in (await agents.Runner.run(agent, "Charged twice.")).to_input_list():
                print(item.get("output") or item.get("content"))

    asyncio.run(main())
"""


def chat(exchange):
    done = sum(message["role"] == "tool" for message in exchange.json()["messages"])
    message = {"role": "assistant", "content": token()}
    for name, arguments in STEPS[done : done + 1]:
        function = {"name": name, "arguments": json.dumps(arguments)}
        message["tool_calls"] = [{"id": token(), "type": "function", "function": function}]
    choice = {"index": 0, "message": message, "finish_reason": "stop"}
    exchange.reply({"id": token(), "object": "chat.completion", "created": 1, "model": "m", "choices": [choice]})


def responses(exchange):
    done = sum(item.get("type") == "function_call_output" for item in exchange.json()["input"])
    content = [{"type": "output_text", "text": token(), "annotations": []}]
    item = {"type": "message", "role": "assistant", "status": "completed", "content": content}
    for name, arguments in STEPS[done : done + 1]:
        item = {"type": "function_call", "call_id": token(), "name": name, "arguments": json.dumps(arguments)}
    exchange.reply({"id": token(), "object": "response", "model": "m", "output": [{"id": token(), **item}]})


def check_round_trip(app, world, log):
    env = {"WORLD": world.url, "LOG": log.path}
    printed = app.round_trip(world, env=env, keys=KEYS)
    assert all(text in printed for text in ("refunded in full", "/accounts/A-42", "refunded 1200"))
    assert log.lines() == ["start", "search", "refund"]  # once each, so not in the replay
    entries = sp.load_tape(app.tape).entries
    calls = [entry.operation for entry in entries if "tools/call" in entry.operation]
    assert calls == ["desk tools/call search", "desk tools/call refund"]
    assert sum(entry.model_call for entry in entries) == 4
    assert "CHILD_PROCESS" not in {entry.category for entry in entries}
    return entries


@pytest.mark.slow
@pytest.mark.parametrize("source", [PYDANTIC_AI, LANGGRAPH], ids=["pydantic-ai", "langgraph"])
def test_an_agent_with_an_mcp_server_replays(world, program, tmp_path, source):
    world.routes["/v1/chat/completions"] = chat
    check_round_trip(program(SHARED + source), world, Log(tmp_path / "desk.log"))


@pytest.mark.slow
def test_openai_agents_replays_with_its_tracing_and_its_cache_key(world, program, tmp_path):
    cache_keys = set()

    @world.route("/v1/responses")
    def noting_the_key(exchange):
        cache_keys.add(exchange.json()["prompt_cache_key"])
        responses(exchange)

    entries = check_round_trip(program(SHARED + OPENAI_AGENTS), world, Log(tmp_path / "desk.log"))
    assert "POST /v1/traces/ingest" in world.requests
    assert not [entry for entry in entries if "traces" in entry.operation]
    [cache_key] = cache_keys
    tape = sp.load_tape(tmp_path / "run.tape")
    assert not [entry for entry in entries if cache_key.encode() in tape.canonical_request(entry)]
