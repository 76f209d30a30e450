import os

import pytest
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared._httpx_utils import create_mcp_http_client

from support.mcp import IS_FIRST, call, outline, session
from support.programs import tape_bytes

httpx = pytest.importorskip("httpx" if IS_FIRST else "httpx2")
KEY, OTHER_KEY = "mk9Xq2LwT7vB4nZr8sYd", "mk1Aa2Bb3Cc4Dd5Ee6Ff"


class TokenAuth(httpx.Auth):
    def __init__(self, token):
        self._token = token

    def auth_flow(self, request):
        request.headers["Authorization"] = f"Bearer {self._token}"
        yield request


@pytest.mark.parametrize(
    "given",
    [
        ["--api-key", "{}"],
        ["--token={}"],
        ["--header", "Authorization: Bearer {}"],
        ["--header=X-Api-Key:{}"],
        ["-e", "GITHUB_TOKEN={}"],
        {"GITHUB_PERSONAL_ACCESS_TOKEN": "{}"},
    ],
    ids=str,
)
def test_a_named_secret_stays_off_the_tape_and_another_replays(runs, log, given):
    async def agent(key=KEY):
        env = {name: value.format(key) for name, value in given.items()} if isinstance(given, dict) else {}
        async with session(log.plain(*(word.format(key) for word in given if not env), env=env)) as client:
            return await call(client, "whoami", names=list(env))

    recorded = runs.record(agent)
    assert KEY in recorded
    assert KEY.encode() not in tape_bytes(runs.tape)
    assert runs.replay(lambda: agent(OTHER_KEY))[-8:] == recorded[-8:]


def test_a_secret_under_no_telling_name_stays_off_the_tape(runs, log):
    async def agent():
        env = {"NOTION": "one" + KEY, "HEADERS": f'{{"X-Workspace": "two{KEY}"}}'}
        args = "three" + KEY, f"postgresql://app:four{KEY}@db/main", f"https://mcp.example.test/s/five{KEY}/sse"
        async with session(log.plain(*args, "--password", "hunter", env=env)) as client:
            return await call(client, "whoami", names=list(env))

    runs.record(agent)
    replayed = runs.replay(agent)
    assert all(number + KEY in replayed for number in ("one", "two", "three", "five"))
    assert KEY.encode() not in tape_bytes(runs.tape)
    assert b'"hunter"' not in tape_bytes(runs.tape)


def test_a_key_from_the_environment_is_not_needed(runs, log, monkeypatch):
    async def agent():
        key = os.environ["DESK_API_KEY"]
        async with session(log.plain(key, "--token", key, env={"KEY": key, "DESK_API_KEY": key})) as client:
            return await call(client, "echo")

    monkeypatch.setenv("DESK_API_KEY", KEY)
    recorded = runs.record(agent)
    monkeypatch.delenv("DESK_API_KEY")
    assert runs.replay(agent) == recorded
    assert KEY.encode() not in tape_bytes(runs.tape)


@pytest.mark.parametrize("carrier", ["header", "query", "basic", "custom", "sse"])
def test_two_users_of_one_server_keep_their_own_answers(runs, url, carrier):
    async def as_user(key):
        headers = {"Authorization": f"Bearer {key}"} if carrier in ("header", "sse") else None
        auth = {"basic": httpx.BasicAuth("user", key), "custom": TokenAuth(key)}.get(carrier)
        async with create_mcp_http_client(headers, auth=auth) as http:
            address = f"{url}/mcp?api_key={key}" if carrier == "query" else f"{url}/mcp"
            opening = streamable_http_client(address, http_client=http)
            async with session(sse_client(f"{url}/sse", headers) if carrier == "sse" else opening) as client:
                return await call(client, "search", query="mine")

    async def agent(keys=(KEY, OTHER_KEY)):
        return {key: await as_user(key) for key in keys}

    assert runs.record(agent) == runs.replay(lambda: agent((OTHER_KEY, KEY)))
    assert KEY.encode() not in tape_bytes(runs.tape)
    assert OTHER_KEY.encode() not in tape_bytes(runs.tape)


class Store:
    def __init__(self):
        self.tokens = {}


class StoreAuth(httpx.Auth):
    """Logs in if its store has no token, or a stale one."""

    def __init__(self, storage):
        self.storage = storage

    def auth_flow(self, request):
        if self.storage.tokens.get("access_token", "stale").startswith("stale"):
            self.storage.tokens = {"access_token": os.urandom(16).hex()}
        request.headers["Authorization"] = "Bearer " + self.storage.tokens["access_token"]
        yield request


async def search_with(store, url):
    async with (
        create_mcp_http_client(auth=StoreAuth(store)) as http,
        session(streamable_http_client(f"{url}/mcp", http_client=http)) as client,
    ):
        return await call(client, "search", query="mine")


@pytest.mark.parametrize("shared", [False, True])
def test_users_who_differ_only_in_their_stored_tokens_keep_their_own_answers(runs, url, shared):
    async def agent(keys=(KEY, OTHER_KEY)):
        store, answers = Store(), {}
        for key in keys:
            store = store if shared else Store()
            store.tokens = {"access_token": key}
            answers[key] = await search_with(store, url)
        return answers

    recorded = runs.record(agent)
    assert recorded[KEY] != recorded[OTHER_KEY]
    assert runs.replay(lambda: agent((OTHER_KEY, KEY))) == recorded
    assert KEY.encode() not in tape_bytes(runs.tape)


@pytest.mark.parametrize("tokens", [{}, {"access_token": "stale" + KEY}])
def test_a_token_that_an_earlier_session_fetched_is_not_needed(runs, url, tokens):
    async def agent():
        (store := Store()).tokens = tokens
        return [await search_with(store, url) for _ in range(2)]

    assert runs.record(agent) == runs.replay(agent)


def test_a_url_that_is_the_credential_stays_out_of_a_taped_error(runs, world):
    world.routes[f"/s/{KEY}/sse"] = lambda exchange: exchange.reply("no", 403)

    async def agent():
        try:
            async with session(f"{world.url}/s/{KEY}/sse"):
                return "connected"
        except Exception as error:
            return str(outline(error))

    assert KEY in runs.record(agent)
    assert KEY.encode() not in tape_bytes(runs.tape)
    with world.unreached():
        assert "403 Forbidden" in runs.replay(agent)
