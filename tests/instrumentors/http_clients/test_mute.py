"""Muted calls are sent while recording, are on no tape, and succeed on replay without being sent."""

import json
import sys
import threading
import uuid

import httpx
import pytest
import requests

import softprobe_otel as sp
from support.programs import run
from support.world import token

SENTRY = {"X-Sentry-Auth": "Sentry sentry_key=made-up, sentry_version=7"}
LANGSMITH = {"User-Agent": "langsmith-py/1.0"}
RUN = str(uuid.UUID(int=7 << 100))


@pytest.mark.parametrize("body", [token().encode, lambda: iter([token().encode()])], ids=["bytes", "generator"])
def test_a_rule_mutes_every_client(client, world, tape, body):
    def report(times):
        return [client.fetch(f"{world.url}/stats?n={token()}", "POST", body=body()) for _ in range(times)]

    with sp.episode(tape, mode="record", mute=["http:127.0.0.1/stats"]):
        assert b"mark" in report(1)[0].body
    assert sp.load_tape(tape).entries == []
    with world.unreached(), sp.episode(tape, mode="replay", mute=["http:127.0.0.1/stats"], live=["http:*"]) as episode:
        assert [(seen.status, seen.body) for seen in report(2)] == [(200, b"")] * 2
    assert [(need.operation, need.provider) for need in sp.build_closure_report(episode).dependencies] == [
        (f"POST {world.url}/stats", "simulated")
    ]


def test_a_muted_call_that_asks_for_json_can_parse_its_answer(world):
    with world.unreached(), sp.episode(sp.empty_tape(), mode="replay", mute=["http:127.0.0.1"]):
        assert httpx.post(world.url, headers={"Accept": "application/json"}).json() == {}


def test_a_file_cannot_be_muted(tape):
    with pytest.raises(sp.UsageError, match="cannot be muted"), sp.episode(tape, mute=["file:log.txt"]):
        pass


def test_a_muted_tool_runs_only_while_recording(tape):
    counted = []

    @sp.tool("metrics.count")
    def count(name):
        counted.append(name)
        return len(counted)

    with sp.episode(tape, mode="record", mute=["tool:metrics.*"]):
        assert count("a") == 1
    with sp.episode(tape, mode="replay", mute=["tool:metrics.*"]):
        assert count("b") is None
    assert (counted, sp.load_tape(tape).entries) == (["a"], [])


@pytest.mark.parametrize(
    ("method", "path", "headers", "muted"),
    [
        ("POST", "/v1/traces/ingest", {"OpenAI-Beta": "traces=v1"}, True),
        ("POST", "/api/v1/runs/multipart", LANGSMITH, True),
        ("POST", "/runs", LANGSMITH, True),
        ("PATCH", f"/runs/{RUN}", LANGSMITH, True),
        ("POST", "/sentry/api/42/envelope/", SENTRY, True),
        ("POST", "/api/public/ingestion", {"x-langfuse-sdk-name": "python"}, True),
        ("POST", "/batch/", {"User-Agent": "posthog-python/6.0"}, True),
        ("POST", "/v1/batch", {"User-Agent": "analytics-python/2.4"}, True),
        # The same paths at an ordinary API, and the same libraries asking real questions.
        ("POST", "/v1/traces/ingest", {}, False),
        ("POST", "/v1/threads/t/runs", {"OpenAI-Beta": "assistants=v2"}, False),
        ("POST", "/runs/batch", {"User-Agent": "langgraph-sdk-py/0.4"}, False),
        ("POST", "/api/42/store/", {}, False),
        ("POST", "/v1/batch", {}, False),
        ("POST", "/v1/logs", {}, False),
        ("POST", "/runs/query", LANGSMITH, False),
        ("GET", f"/runs/{RUN}", LANGSMITH, False),
        ("GET", "/info", LANGSMITH, False),
        ("POST", f"/datasets/{RUN}/runs", LANGSMITH, False),
        ("PATCH", f"/annotation-queues/{RUN}/runs/{RUN}", LANGSMITH, False),
        ("POST", "/flags/", {"User-Agent": "posthog-python/6.0"}, False),
    ],
)
def test_telemetry_is_known_by_path_and_header_together(world, tape, round_trip, method, path, headers, muted):
    recorded, replayed = round_trip(lambda: requests.request(method, world.url + path, headers=headers).json())
    assert len(sp.load_tape(tape).entries) == (0 if muted else 1)
    assert (replayed != recorded) is muted


def test_a_live_rule_sends_well_known_telemetry(world):
    with sp.episode(sp.empty_tape(), mode="replay", live=["http:127.0.0.1"]):
        requests.post(world.url + "/api/1/envelope/", headers=SENTRY)
    assert world.requests == ["POST /api/1/envelope/"]


def test_the_credentials_and_cookies_of_an_upload_do_not_rename_the_program_s_own(world, tape):
    world.routes["/api/1/envelope/"] = lambda exchange: exchange.reply("", headers=[("Set-Cookie", f"id={token()}")])

    def work(key):
        requests.post(world.url + "/api/1/envelope/", headers=SENTRY | {"Authorization": f"Bearer other-{token()}"})
        return requests.get(world.url + "/mine", headers={"Authorization": f"Bearer {key}"}).text

    with sp.episode(tape, mode="record"):
        recorded = work("made-up-key-while-recording-1")
    with world.unreached(), sp.episode(tape, mode="replay"):
        assert work("made-up-key-while-replaying-2") == recorded


def test_an_uploader_that_serves_several_replays_fails_none(world):
    steps, statuses = threading.Barrier(3, timeout=60), []

    def replay():
        with sp.episode(sp.empty_tape(), mode="replay"):
            steps.wait()
            steps.wait()
        statuses.append("passed")

    threads = [threading.Thread(target=replay) for _ in range(2)]
    with world.unreached():
        for thread in threads:
            thread.start()
        steps.wait()
        try:
            statuses.append(requests.post(world.url + "/api/1/envelope/", headers=SENTRY).status_code)
        finally:
            steps.wait()
            for thread in threads:
                thread.join()
    assert statuses == [200, "passed", "passed"]


def test_threads_still_run_under_an_uploader_that_wraps_them_as_sentry_does(world, round_trip, monkeypatch):
    start = threading.Thread.start

    def start_wrapped(thread):
        run = getattr(thread.run, "__func__", thread.run)
        thread.run = lambda: run(thread)
        start(thread)

    def in_thread():
        answers = []
        thread = threading.Thread(target=lambda: answers.append(requests.get(world.url).text))
        thread.start()
        thread.join()
        return answers

    monkeypatch.setattr(threading.Thread, "start", start_wrapped)
    recorded, replayed = round_trip(in_thread)
    assert replayed == recorded != []


@pytest.mark.slow
def test_langsmith_uploads_from_its_thread_and_at_exit(world, program):
    world.routes["/info"] = lambda exchange: exchange.reply({})
    app = program(f"""
        import urllib.request
        import langsmith

        @langsmith.traceable
        def look_up():
            return urllib.request.urlopen("{world.url}/account").read()

        print(look_up())
    """)
    env = {"LANGSMITH_TRACING": "true", "LANGSMITH_ENDPOINT": world.url}
    printed = app.round_trip(world, env=env, keys={"LANGSMITH_API_KEY": "lsv2_made_up_0123456789"})
    assert "mark" in printed
    assert any(request.startswith("POST /runs") for request in world.requests)
    entries = sp.load_tape(app.tape).entries
    assert [entry.operation for entry in entries if entry.category == "HTTP_CLIENT"] == [f"GET {world.url}/account"]


@pytest.mark.slow
def test_traces_that_openai_agents_has_queued_do_not_outlive_an_episode(world, program):
    app = program(f"""
        import agents
        import softprobe_otel as sp

        agents.tracing.processors.default_exporter().endpoint = "{world.url}/v1/traces/ingest"
        with sp.episode(sp.empty_tape(), mode="replay"), agents.trace("replayed"):
            pass
        with agents.trace("live"):
            pass
    """)
    names = []

    @world.route("/v1/traces/ingest")
    def ingest(exchange):
        names.extend(item["workflow_name"] for item in json.loads(exchange.body)["data"])
        exchange.start(204)

    result = run(sys.executable, app.script, cwd=app.folder, env={"OPENAI_API_KEY": "sk-made-up-0123456789"})
    assert (result.returncode, names) == (0, ["live"]), result.stderr
