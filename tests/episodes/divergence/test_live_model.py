import os
import subprocess

import pytest

import softprobe_otel as sp
from support.programs import tape_bytes

CHAT = [{"role": "user", "content": "hello"}]
KEY, OTHER_KEY = "sk-made-up-0123456789", "sk-made-up-9876543210"
MODEL_CALLS = {
    "/v1/chat/completions": {"model": "m", "messages": CHAT},
    "/api/v1/chat/completions": {"messages": CHAT},
    "/v1/responses": {"model": "m", "input": "hello"},
    "/openai/v1/responses": {"prompt": {"id": "pmpt_1"}},
    "/v1/embeddings": {"model": "m", "input": "hello"},
    "/openai/deployments/d/chat/completions?api-version=1": {"messages": CHAT},
    "/v1/messages?beta=true": {"model": "m", "messages": CHAT},
    "/v1/publishers/anthropic/models/m:streamRawPredict": {"anthropic_version": "v", "messages": CHAT},
    "/v1beta/models/m:streamGenerateContent?alt=sse": {"contents": []},
    "/v1beta/models/m%3AgenerateContent": {"contents": []},
    "/v1beta/models/m:batchEmbedContents": {"requests": []},
    "/v1beta/interactions": {"model": "m", "input": "hello"},
    "/model/vendor.m-v1%3A0/converse-stream": {"messages": CHAT},
    "/model/m/invoke": {"inputText": "hello"},
    "/api/chat": {"model": "m", "messages": CHAT},
    "/api/generate": {"model": "m", "prompt": "hello"},
}
OTHER_CALLS = [
    ("/v1/messages", {"to": "+15550100", "body": "hello"}),
    ("/v1/messages", {"model": "promo", "messages": [{"to": "+15550100", "text": "hello"}]}),
    ("/v1/messages/batches", {"requests": [{"params": {"model": "m", "messages": CHAT}}]}),
    ("/surveys/1/responses", {"input": "five stars"}),
    ("/api/chat", {"channel": "general", "messages": ["hello"]}),
    ("/archive", {"model": "m", "messages": CHAT}),
    ("/api/pull", {"model": "m"}),
]


@pytest.fixture
def blank(tape):
    with sp.episode(tape, mode="record"):
        pass
    return tape


def test_each_vendors_calls_go_live(blank, client, world):
    with sp.episode(blank, live="model"):
        for path, body in MODEL_CALLS.items():
            client.post(path, json=body)
    assert world.requests == [f"POST {path}" for path in MODEL_CALLS]


def test_nothing_else_does(blank, client, world):
    with world.unreached(), sp.episode(blank, live="model", allow_misses=True):
        for path, body in OTHER_CALLS:
            with pytest.raises(sp.ReplayMissError):
                client.post(path, json=body)


def bearer(name="DESK_API_KEY"):
    return {"Authorization": f"Bearer {os.environ[name]}"}


@pytest.fixture
def keyless(tape, ask, monkeypatch):
    monkeypatch.setenv("DESK_API_KEY", KEY)
    with sp.episode(tape, mode="record"):
        ask("hello", headers=bearer())
    monkeypatch.delenv("DESK_API_KEY")
    return tape


@pytest.mark.parametrize("name", ["DESK_API_KEY", "SECOND_API_KEY"])
def test_the_real_key_is_sent_and_stays_off_the_new_tape(name, keyless, ask, desk, out, monkeypatch):
    monkeypatch.setenv(name, OTHER_KEY)
    with sp.episode(keyless, live="model", out=out):
        ask(f"my key is {OTHER_KEY}", "model-b", headers=bearer(name))
    assert desk.asked[-1][1]["Authorization"] == f"Bearer {OTHER_KEY}"
    assert OTHER_KEY.encode() not in tape_bytes(out)
    for _ in ("with the key", "without"):
        with desk.world.unreached(), sp.episode(out, strict=True):
            assert ask(f"my key is {os.environ[name]}", "model-b", headers=bearer(name)) == "model-b is done"
        monkeypatch.delenv(name, raising=False)


WAYS = {
    "header": lambda client, key: client.get("/x", headers={"x-api-key": key}),
    "basic": lambda client, key: client.get("/x", auth=("me", key)),
    "query": lambda client, key: client.get("/x", params={"key": key}),
    "cookie": lambda client, key: client.get("/x", headers={"cookie": f"session={key}"}),
    "json": lambda client, key: client.post("/x", json={"api_key": key}),
    "form": lambda client, key: client.post("/x", data={"client_secret": key}),
    "model": lambda client, key: client.post(
        "/v1/messages", json={"model": "m", "messages": CHAT, "mcp_servers": [{"authorization_token": key}]}
    ),
    "beneath a tool": lambda client, key: sp.wrap_tool_call(
        operation="t", args=[], fn=lambda: client.get("/x", headers={"x-api-key": key})
    ),
    "argument": lambda client, key: sp.wrap_tool_call(operation="t", args=[key], fn=lambda: client.get("/x")),
    "command": lambda _, key: subprocess.run(["true", f"--token={key}"], check=False),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("rule", ["live", "fallback"])
def test_a_placeholder_is_never_sent_and_a_missing_key_is_named(way, rule, keyless, client, world):
    rules = {rule: ["http:127.0.0.1", "tool:t", "process:true"]}
    with (
        world.unreached(),
        pytest.raises(sp.ReplayMissError, match="needs DESK_API_KEY, which is not set"),
        sp.episode(keyless, allow_misses=True, **rules),
    ):
        with pytest.raises(sp.ReplayMissError, match="DESK_API_KEY"):
            WAYS[way](client, os.environ["DESK_API_KEY"])
        with pytest.raises(sp.ReplayMissError, match="__secret_issued_token_1__"):
            WAYS[way](client, "__secret_issued_token_1__")


def test_a_live_command_inherits_no_placeholder(keyless):
    with sp.episode(keyless, fallback="process:env"):
        assert "DESK_API_KEY" in os.environ
        assert b"DESK_API_KEY" not in subprocess.check_output(["env"])


def test_a_model_may_be_told_an_answer_that_holds_a_placeholder(blank, ask):
    with sp.episode(blank, live="model"):
        assert ask('the tool said {"access_token": "__secret_issued_token_1__"}') == "model-a is done"


def test_a_token_that_a_live_call_issues_stays_off_the_new_tape(tape, client, world, out):
    tokens = iter(["tok1-Zq8xT2mW9vLp4Rk7", "tok2-Hn3bY6cJ1sDf5Ga0"])
    world.routes["/login"] = lambda exchange: exchange.reply({"access_token": next(tokens)})
    world.routes["/me"] = lambda exchange: exchange.reply({"name": "Ada"})

    def act():
        token = client.post("/login").json()["access_token"]
        return client.get("/me", headers={"Authorization": f"Bearer {token}"}).json()

    with sp.episode(tape, mode="record"):
        act()
    with sp.episode(tape, live="http:*/login", out=out):
        act()
    assert b"tok2" not in tape_bytes(out)
    with world.unreached(), sp.episode(out, strict=True):
        assert act() == {"name": "Ada"}


def test_a_live_model_call_goes_out_without_a_taped_cookie(tape, ask, desk, client, out):
    desk.headers = [("Set-Cookie", "__cf_bm=Zq8xT2mW9vLp4Rk7Hn3bY6cJ; Path=/")]
    for source, options, turns in ((tape, {}, "1"), (tape, {"fallback": "model", "out": out}, "12"), (out, {}, "12")):
        client.cookies.clear()
        client.cookies.set("theme", "dark")
        with sp.episode(source, **options):
            list(map(ask, turns))
    assert [headers["Cookie"] for _, headers in desk.asked] == ["theme=dark"] * 2
