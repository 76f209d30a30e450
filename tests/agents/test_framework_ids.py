"""Ids and timestamps that agent frameworks draw, and that the program then prints or sends."""

import json

import pytest

import softprobe_otel as sp
from support.world import token

LANGGRAPH = """
    import asyncio, operator, os, uuid
    from typing import Annotated
    from langchain_openai import ChatOpenAI
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.types import Command, interrupt

    model = ChatOpenAI(model="m", base_url=os.environ["WORLD"] + "/v1")

    def ask(state):
        return {"messages": [model.invoke(f"{state['messages'][0].id} {uuid.uuid4()}"), ("user", "and then?")]}

    def approve(state):
        return {"messages": [("user", interrupt("go on?"))]}

    builder = StateGraph(MessagesState).add_node(approve)
    for name in "abc":
        builder.add_node(name, ask).add_edge(START, name).add_edge(name, "approve")
    graph = builder.compile(InMemorySaver())
    for invoke in (graph.invoke, lambda *given: asyncio.run(graph.ainvoke(*given))):
        config = {"configurable": {"thread_id": str(uuid.uuid4())}}
        print(invoke({"messages": "hello"}, config)["__interrupt__"])
        print([message.id for message in invoke(Command(resume="yes"), config)["messages"]])
        print([(state.created_at, state.config) for state in graph.get_state_history(config)])
"""

PYDANTIC_AI = """
    import os, random, uuid
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    agent = Agent(OpenAIChatModel("m", provider=OpenAIProvider(base_url=os.environ["WORLD"] + "/v1")))

    @agent.tool_plain
    def ticket(n: int) -> str:
        return f"{n} {uuid.uuid4()} {random.random()}"

    history = agent.run_sync("hello").all_messages_json().decode()
    print(history, agent.run_sync("Sum up " + history).all_messages())
"""

OPENAI_AGENTS = """
    import datetime, os, uuid
    import agents, openai

    agents.set_trace_processors([])
    client = openai.AsyncOpenAI(base_url=os.environ["WORLD"] + "/v1")

    @agents.function_tool
    def ticket(n: int) -> str:
        return f"{n} {uuid.uuid4()} {datetime.datetime.now()}"

    agent = agents.Agent("clerk", model=agents.OpenAIChatCompletionsModel("m", client), tools=[ticket])
    with agents.trace("run", trace_id=agents.gen_trace_id()) as trace:
        print(trace.trace_id, agents.Runner.run_sync(agent, f"hello {trace.trace_id}").to_input_list())
"""


def chat(exchange):
    request, message = exchange.json(), {"role": "assistant", "content": token()}
    if request.get("tools") and request["messages"][-1]["role"] != "tool":
        functions = [{"name": "ticket", "arguments": json.dumps({"n": n})} for n in range(4)]
        message["tool_calls"] = [{"id": token(), "type": "function", "function": function} for function in functions]
    choice = {"index": 0, "message": message, "finish_reason": "stop"}
    exchange.reply({"id": token(), "object": "chat.completion", "created": 1, "model": "m", "choices": [choice]})


@pytest.mark.slow
@pytest.mark.parametrize("source", [LANGGRAPH, PYDANTIC_AI, OPENAI_AGENTS], ids=["langgraph", "pydantic-ai", "agents"])
def test_the_replay_prints_the_same_ids(world, program, source):
    world.routes["/v1/chat/completions"] = chat
    app = program(source)
    assert app.round_trip(world, env={"WORLD": world.url}, keys={"OPENAI_API_KEY": "sk-made-up-0123456789"})
    assert len([entry for entry in sp.load_tape(app.tape).entries if entry.category in ("CLOCK", "RANDOM")]) < 16
