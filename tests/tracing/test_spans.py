"""What the spans say, in each mode."""

import asyncio
import json
import random
import subprocess
import time
import uuid

import httpx
import pytest
import requests
from opentelemetry.instrumentation.utils import suppress_instrumentation

import softprobe_otel as sp
from support import mcp


@sp.tool("crm.get")
def get_account(name):
    if name == "nobody":
        raise LookupError("private words")
    return {"name": name}


def client():
    return httpx.Client(verify=False)  # loading certificates is most of a client's cost


def in_mode(mode, tape, action):
    """Leaves the episode `e` in the sink, having recorded under another name first if it is a replay."""
    if mode == "replay":
        with sp.episode(tape, mode="record", episode_id="earlier"):
            action()
    with sp.episode(None if mode == "trace" else tape, episode_id="e"):
        action()


def of_episode(sink):
    return [span for span in sink.spans() if span.attributes["softprobe.episode.id"] == "e"]


@pytest.mark.parametrize(("mode", "provider"), [("trace", "live"), ("record", "recorded"), ("replay", "recorded")])
def test_an_episode_is_one_trace(exported, world, tape, mode, provider):
    def action():
        get_account("ann")
        with client() as web:
            web.get(f"{world.url}/items?search=private")

    in_mode(mode, tape, action)
    episode, tool, request = of_episode(exported())
    assert (episode.name, episode.parent, episode.attributes["softprobe.episode.mode"]) == ("episode", "", mode)
    assert {(span.trace, span.parent) for span in (tool, request)} == {(episode.trace, episode.id)}
    assert episode.start <= tool.start <= tool.end <= request.start <= request.end <= episode.end
    assert (tool.name, tool.kind, request.name, request.kind) == ("execute_tool crm.get", "INTERNAL", "GET", "CLIENT")
    assert tool.attributes["gen_ai.tool.name"] == "crm.get"
    digest = request.attributes.pop("softprobe.dependency.digest")
    assert digest == sp.load_tape(tape).entries[1].request.canonical_digest if mode != "trace" else "sha256:" in digest
    assert request.attributes.pop("softprobe.dependency.call_site").startswith("test_spans.py:")
    assert request.attributes == {
        "softprobe.dependency.category": "HTTP_CLIENT",
        "softprobe.dependency.operation": f"GET {world.url}/items",
        "softprobe.dependency.provider": provider,
        "softprobe.episode.id": "e",
        "softprobe.episode.mode": mode,
        "http.request.method": "GET",
        "http.response.status_code": 200,
        "network.protocol.version": "1.1",
        "server.address": "127.0.0.1",
        "server.port": world.server_port,
        "url.full": f"{world.url}/items",
    }
    assert b"private" not in exported().everything()
    assert b'"ann"' not in exported().everything()


@pytest.mark.parametrize("mode", ["trace", "record", "replay"])
def test_failures_have_a_type_and_no_message(exported, world, tape, mode):
    world.route("/busy")(lambda exchange: exchange.reply("private words", 503))
    world.route("/gone")(lambda exchange: setattr(exchange, "close_connection", True))

    def action():
        with pytest.raises(LookupError):
            get_account("nobody")
        requests.get(f"{world.url}/busy")
        with pytest.raises(httpx.RemoteProtocolError), client() as web:
            web.get(f"{world.url}/gone")

    in_mode(mode, tape, action)
    episode, *calls = of_episode(exported())
    assert not episode.failed
    assert [(span.failed, span.attributes["error.type"]) for span in calls] == [
        (True, "LookupError"),
        (True, "503"),
        (True, "RemoteProtocolError"),
    ]
    assert b"private words" not in exported().everything()


def test_a_miss_is_an_error_span(exported, world, tape):
    with sp.episode(tape, episode_id="earlier"):
        pass
    with pytest.raises(sp.ReplayMissError), sp.episode(tape, episode_id="e"), client() as web:
        web.post(f"{world.url}/new", json={"text": "private words"})
    episode, miss = of_episode(exported())
    assert (miss.kind, miss.failed, miss.message) == ("CLIENT", True, "replay miss: never recorded")
    assert miss.attributes["error.type"] == episode.attributes["error.type"] == "ReplayMissError"
    assert episode.attributes["softprobe.episode.misses"] == 1
    assert b"private words" not in exported().everything()


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("mode", ["trace", "record", "replay"])
def test_only_a_real_model_call_spends_tokens(exported, world, tape, mode, stream):
    import openai

    reply = {"id": "c", "model": "gpt-x-2", "choices": []}
    counted = reply | {"usage": {"prompt_tokens": 11, "completion_tokens": 7, "total_tokens": 18}}
    events = [b"data: %b\n\n" % json.dumps(event).encode() for event in (reply, counted)] + [b"data: [DONE]\n\n"]
    world.route("/v1/chat/completions")(lambda exchange: exchange.stream(events) if stream else exchange.reply(counted))

    def action():
        with openai.OpenAI(base_url=f"{world.url}/v1", api_key="planted-key-1234") as model:
            messages = [{"role": "user", "content": "private words"}]
            list(model.chat.completions.create(model="gpt-x", messages=messages, stream=stream, temperature=0.5))

    in_mode(mode, tape, action)
    (span,) = [span for span in of_episode(exported()) if "url.full" in span.attributes]
    asked = {"operation.name": "chat", "provider.name": "openai", "request.model": "gpt-x", "request.temperature": 0.5}
    spent = {"response.model": "gpt-x-2", "usage.input_tokens": 11, "usage.output_tokens": 7}
    about_model = {key[7:]: value for key, value in span.attributes.items() if key.startswith("gen_ai.")}
    assert (span.name, about_model) == ("chat gpt-x", asked if mode == "replay" else asked | spent)
    assert b"private words" not in exported().everything()


def test_anthropic_usage_is_gathered_across_events_and_includes_the_cache(exported, world):
    start = {
        "message": {"model": "c-1", "usage": {"input_tokens": 5, "cache_read_input_tokens": 90, "output_tokens": 1}}
    }
    events = [b"event: e\ndata: %b\n\n" % json.dumps(e).encode() for e in (start, {"usage": {"output_tokens": 40}})]
    world.route("/v1/messages")(lambda exchange: exchange.stream(events))
    with sp.episode():
        requests.post(f"{world.url}/v1/messages", json={"model": "c", "messages": []})
    (span,) = exported().clients()
    usage = [span.attributes[f"gen_ai.usage.{name}_tokens"] for name in ("input", "cache_read.input", "output")]
    assert (span.attributes["gen_ai.provider.name"], usage) == ("anthropic", [95, 90, 40])


@pytest.mark.parametrize("mode", ["trace", "record", "replay"])
def test_a_command_shows_its_program_and_exit_code_but_no_arguments(exported, tape, mode):
    line = "NOTE='private words' /bin/echo private words; exit 3"
    in_mode(mode, tape, lambda: subprocess.run(line, shell=True, capture_output=True, check=False))
    (span,) = [span for span in of_episode(exported()) if span.name == "echo"]
    about = span.attributes
    assert (about["process.executable.name"], about["process.exit.code"], about["error.type"]) == ("echo", 3, "3")
    assert b"private" not in exported().everything()


@pytest.mark.parametrize("mode", ["trace", "record", "replay"])
def test_mcp_calls(exported, tape, tmp_path, mode):
    server = mcp.Log(tmp_path / "log").plain()

    async def agent():
        async with mcp.session(server) as session:
            await mcp.call(session, "echo", text="private words")
            with pytest.raises(mcp.ProtocolError):
                await mcp.call(session, "refuse")

    in_mode(mode, tape, lambda: asyncio.run(agent()))
    spans = {span.name: span for span in of_episode(exported())}
    echo, refusal = spans["tools/call echo"], spans["tools/call refuse"]
    assert (echo.kind, echo.failed, echo.attributes["gen_ai.operation.name"]) == ("CLIENT", False, "execute_tool")
    assert (refusal.failed, refusal.attributes["rpc.response.status_code"]) == (True, "-32042")
    assert spans["initialize"].attributes["mcp.method.name"] == "initialize"
    assert b"private" not in exported().everything()


def test_readings_and_many_files_do_not_flood_a_trace(exported, tape):
    with sp.episode(tape):
        for number in range(300):
            time.time(), random.random(), uuid.uuid4()
            sp.wrap_fs(operation="read", path=f"f{number}", args=[], fn=lambda: "text")
    episode, *calls = exported().spans()
    assert [span.attributes["softprobe.dependency.category"] for span in calls] == ["FILESYSTEM"] * 200
    assert episode.attributes["softprobe.episode.calls.filesystem"] == 300


def test_concurrent_episodes_keep_their_spans_apart(exported):
    @sp.tool
    async def wait(name):
        await asyncio.sleep(0)

    async def serve(name):
        async with sp.episode(episode_id=name, instrument=False):
            await asyncio.gather(wait(name), wait(name))

    async def main():
        await asyncio.gather(serve("a"), serve("b"))

    asyncio.run(main())
    episodes = {span.attributes["softprobe.episode.id"]: span for span in exported().named("episode")}
    calls = exported().spans(category="TOOL_CALL")
    assert episodes["a"].trace != episodes["b"].trace
    assert sorted((span.attributes["softprobe.episode.id"], span.parent) for span in calls) == [
        (name, episodes[name].id) for name in "aabb"
    ]


def test_a_stream_left_open_is_ended_with_its_episode(exported, tape):
    @sp.tool
    def count():
        yield from range(9)

    with sp.episode(tape):
        numbers = count()
        next(numbers)
    (span,) = exported().spans(category="TOOL_CALL")
    assert span.attributes["softprobe.dependency.end"] == "closed"


def test_export_leaves_a_seeded_sequence_alone(exported):
    random.seed(7)
    with sp.episode():
        get_account("ann")
    assert exported().spans()
    assert random.random() == random.Random(7).random()


def test_a_suppression_key_hides_the_span_but_lets_nothing_go_live(exported, world, round_trip):
    def action():
        with suppress_instrumentation(), client() as web:
            return web.get(world.url).json(), requests.get(world.url).json()

    recorded, replayed = round_trip(action)
    assert recorded == replayed
    assert [span.name for span in exported().spans()] == ["episode", "episode"]
