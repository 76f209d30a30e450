"""Conversations, responses and files that the provider keeps, under a live model."""

import asyncio
import gzip
import importlib
import json
import os
import threading
import urllib.request

import httpx
import pytest
import requests
from hypothesis import given, settings, strategies as st

import softprobe_otel as sp
from softprobe_otel.matching.state_ids import ids_in_request
from support.world import token

USES = {
    "conversation": lambda id: {"conversation": id},
    "conversation object": lambda id: {"conversation": {"id": id}},
    "previous_response_id": lambda id: {"previous_response_id": id},
    "previous_interaction_id": lambda id: {"previous_interaction_id": id},
    "thread_id": lambda id: {"thread_id": id},
    "sessionId": lambda id: {"sessionId": id},
    "container": lambda id: {"container": id},
    "container of a tool": lambda id: {"tools": [{"type": "code_interpreter", "container": id}]},
    "cachedContent": lambda id: {"cachedContent": id},
    "vector_store_ids": lambda id: {"tools": [{"type": "file_search", "vector_store_ids": [id]}]},
    "file_id": lambda id: {"input": [{"role": "user", "content": [{"type": "input_file", "file_id": id}]}]},
    "fileUri": lambda id: {"input": [{"parts": [{"fileData": {"fileUri": id}}]}]},
    "item_reference": lambda id: {"input": [{"type": "item_reference", "id": id}]},
}


@pytest.fixture
def api(world):
    world.routes["/v1/conversations"] = lambda exchange: exchange.reply({"id": f"conv_{token()}"})
    world.routes["/v1/responses"] = lambda exchange: exchange.reply({"id": f"resp_{token()}", **exchange.json()})
    with httpx.Client(base_url=f"{world.url}/v1", verify=False) as client:
        yield client


def respond(api, **fields):
    return api.post("/responses", json={"model": "m", "input": "Hello", **fields}).json()


@pytest.mark.parametrize("use", USES)
def test_an_id_from_the_tape_is_refused_and_the_offered_rule_makes_a_new_one(tape, world, api, use):
    def agent():
        respond(api, **USES[use](made := api.post("/conversations").json()["id"]))
        return made

    with sp.episode(tape, mode="record"):
        recorded = agent()
    refusal = pytest.raises(sp.ReplayMissError, match=f"{use.split()[0]} {recorded} came from entry")
    with world.unreached(), refusal as refused, sp.episode(tape, live="model", allow_misses=True):
        agent()
    with sp.episode(tape, live=["model", refused.value.diagnostic.remedies[0].partition("--live ")[2]]):
        assert agent() != recorded


def test_the_recorded_conversation_is_refused_wherever_the_program_has_it_from(tape, world, api):
    with sp.episode(tape, mode="record"):
        respond(api, conversation="conv_customer")
    with world.unreached(), pytest.raises(sp.ReplayMissError) as refused, sp.episode(tape, live="model"):
        respond(api, conversation="conv_customer")
    with sp.episode(tape, live="model"):
        assert respond(api, conversation="conv_scratch")["conversation"] == "conv_scratch"
    with sp.episode(tape, live=["model", refused.value.diagnostic.remedies[1].split()[-1]]):
        assert respond(api, conversation="conv_customer")["conversation"] == "conv_customer"


@pytest.mark.parametrize("source", ["input", "tool", "compressed"])
def test_a_file_id_from_the_input_or_any_served_answer_is_refused(tape, world, api, source):
    packed = gzip.compress(b'{"id": "file-77"}')
    world.routes["/v1/files"] = lambda exchange: exchange.reply(packed, headers=[("Content-Encoding", "gzip")])
    find = {
        "input": lambda: sp.get_episode_context().input["file"],
        "tool": lambda: sp.wrap_tool_call(operation="find", fn=lambda: "file-77"),
        "compressed": lambda: api.post("/files").json()["id"],
    }[source]
    with sp.episode(tape, mode="record", input={"file": "file-77"} if source == "input" else None):
        respond(api, **USES["file_id"](find()))
    with world.unreached(), pytest.raises(sp.ReplayMissError, match="file-77"), sp.episode(tape, live="model"):
        respond(api, **USES["file_id"](find()))


def test_a_store_that_the_program_names_itself_stays_usable_though_served_answers_repeat_it(tape, api):
    store = USES["vector_store_ids"]("vs_handbook")
    with sp.episode(tape, mode="record"):
        first = respond(api, **store)
    with sp.episode(tape, fallback="model"):
        assert respond(api, **store) == first
        assert respond(api, input="More", **store)["input"] == "More"


def test_a_chain_of_responses_is_live_from_its_start_or_refused(tape, world, api):
    def agent(second="Hello"):
        return respond(api, input=second, previous_response_id=respond(api)["id"])["previous_response_id"]

    with sp.episode(tape, mode="record"):
        recorded = agent()
    with sp.episode(tape, live="model"):
        assert agent() != recorded
    with world.unreached(), pytest.raises(sp.ReplayMissError, match=recorded), sp.episode(tape, fallback="model"):
        agent("Something else")


@pytest.mark.parametrize("new_id", [token, lambda: "same"])
def test_polls_follow_the_call_that_began_the_response(tape, out, world, api, new_id):
    world.routes["/v1/responses"] = lambda exchange: exchange.reply({"id": f"resp_{new_id()}"})

    def agent():
        path = f"/responses/{respond(api, background=True)['id']}"
        return [api.get(path).text, api.get(f"{path}/input_items").text, api.post(f"{path}/cancel").text]

    with sp.episode(tape, mode="record"):
        recorded = agent()
    with sp.episode(tape, live="model", out=out):
        live = agent()
    assert not set(live) & set(recorded)
    with world.unreached(), sp.episode(tape, fallback="model"):
        assert agent() == recorded
    with world.unreached(), sp.episode(out, strict=True):
        assert agent() == live


def test_a_response_can_be_cancelled_while_it_streams(tape, world, api):
    cancelled = threading.Event()

    def events():
        yield b'data: {"type": "response.created", "response": {"id": "resp_new"}}\n\n'
        cancelled.wait(5)

    world.routes["/v1/responses"] = lambda exchange: exchange.stream(events())
    with sp.episode(tape, mode="record"):
        pass
    with sp.episode(tape, live="model"), api.stream("POST", "/responses", json={"model": "m", "input": ""}) as stream:
        created = json.loads(next(lines := stream.iter_lines())[5:])
        api.post(f"/responses/{created['response']['id']}/cancel")
        cancelled.set()
        list(lines)
    assert world.requests[-1] == "POST /v1/responses/resp_new/cancel"


def test_another_process_of_the_run_may_poll(tape, world, api):
    with sp.episode(tape, mode="record"):
        pass
    with sp.episode(tape, live="model"):
        world.routes["/v1/responses"] = lambda exchange: exchange.reply({"id": "resp_new"})
        if not (child := os.fork()):
            try:
                respond(httpx.Client(base_url=api.base_url, verify=False))
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        assert api.get("/responses/resp_new").json()["path"] == "/v1/responses/resp_new"


@pytest.mark.parametrize("path", ["/responses/resp_other", "/files/file-9", "/files/vs_handbook", "/orders/resp_new"])
def test_no_other_request_follows_a_live_call(tape, world, api, path):
    asks = {"type": "tool_use", "input": {"file_id": "file-9"}}
    world.routes["/v1/responses"] = lambda exchange: exchange.reply(
        {"id": "resp_new", "content": [asks], **exchange.json()}
    )
    with sp.episode(tape, mode="record"):
        pass
    with pytest.raises(sp.ReplayMissError), sp.episode(tape, live="model"):
        api.delete(respond(api, **USES["vector_store_ids"]("vs_handbook")) and path)
    assert world.requests == ["POST /v1/responses"]


NAMES = st.sampled_from(["thread_id", "file_id", "conversation", "container", "previous_response_id", "id", "x"])


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.recursive(st.text(max_size=4), lambda inner: st.dictionaries(NAMES, inner) | st.lists(inner), max_leaves=8))
def test_a_tools_arguments_results_and_schema_name_no_state(data):
    blocks = [
        {"type": "tool_use", "input": data},
        {"functionCall": {"args": data}},
        {"functionResponse": {"response": data}},
        {"toolResult": {"content": [{"json": data}]}},
    ]
    body = {"messages": [{"role": "user", "content": blocks}], "tools": [{"input_schema": data}], "metadata": data}
    assert list(ids_in_request({"url": "https://models.example/v1/messages", "json": body})) == []


@pytest.mark.parametrize("client", ["requests", "urllib", "aiohttp", "openai"])
def test_polls_follow_through_every_client(tape, world, api, client):
    url, body = f"{world.url}/v1/responses", {"model": "m", "input": "Hello", "background": True}

    def by_urllib():
        with urllib.request.urlopen(url, json.dumps(body).encode()) as queued:
            urllib.request.urlopen(f"{url}/{json.load(queued)['id']}").close()

    async def by_aiohttp():
        async with importlib.import_module("aiohttp").ClientSession() as session:
            queued = await (await session.post(url, json=body)).json()
            await (await session.get(f"{url}/{queued['id']}")).read()

    def by_openai():
        with importlib.import_module("openai").OpenAI(base_url=f"{world.url}/v1", api_key="none") as sdk:
            sdk.responses.retrieve(sdk.responses.create(**body).id)

    agents = {
        "requests": lambda: requests.get(f"{url}/{requests.post(url, json=body).json()['id']}"),
        "urllib": by_urllib,
        "aiohttp": lambda: asyncio.run(by_aiohttp()),
        "openai": by_openai,
    }
    with sp.episode(tape, mode="record"):
        agents[client]()
    with sp.episode(tape, live="model"):
        agents[client]()
    assert [request.split()[0] for request in world.requests] == ["POST", "GET"] * 2
