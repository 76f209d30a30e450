"""Cassettes that the real vcrpy makes, replayed to the code that made them."""

import asyncio
import gzip
import io
import os
import sys
import zlib
from unittest import mock

import aiohttp
import brotli
import pytest
import requests
import vcr

import softprobe_otel as sp
from support import clients
from support.programs import CLI, run, tape_bytes

KEY, OTHER_KEY, SESSION = "k3y-0f-alice-1234567890", "k3y-0f-bob-0987654321", "s3ss10n-c00k1e-abcdef"
TEXT = "naïve ☃ text\n" * 20
PACKED = {"gzip": gzip.compress, "deflate": zlib.compress, "br": brotli.compress}


@pytest.fixture
def moved(world, cassette, tape, softprobe_import):
    """Runs `action` under vcrpy, imports the cassette, and runs it, or `again`, on the tape. Returns both results."""

    def both(action, again=None, options=(), **settings):
        with vcr.use_cassette(str(cassette), record_mode="all", **settings):
            recorded = action()
        softprobe_import(cassette, tape, *options)
        with world.unreached(), sp.episode(tape, mode="replay", strict=True):
            return recorded, (again or action)()

    return both


@pytest.mark.parametrize("decoded", [False, True], ids=["plain", "filtered-and-decoded"])
@pytest.mark.parametrize("kind", clients.ALL)
def test_each_client_replays(world, moved, tape, kind, decoded):
    world.routes |= {
        "/binary": lambda e: e.reply(bytes(range(256)), 418, [("X-Tag", "a"), ("X-Tag", "b")]),
        "/events": lambda e: e.stream([b"data: 1\n\n", b"data: 2\n\n"]),
        "/empty": lambda e: e.start(204),
    }
    world.routes["/gzip"] = lambda e: e.reply(gzip.compress(TEXT.encode()), headers=[("Content-Encoding", "gzip")])
    headers = {"Authorization": f"Bearer {KEY}", "X-Team": "red", "Content-Type": "application/json"}

    def action():
        with kind() as client:
            seen = [client.fetch(world.url + path) for path in ("/a?b=c%20d", "/a?b=c%20d", "/binary", "/events")]
            seen += [client.fetch(world.url + "/empty"), client.fetch(world.url + "/head", "HEAD")]
            seen.append(client.fetch(world.url + "/post", "POST", headers=headers, body='{"a":"é"}'.encode()))
            seen.append(client.fetch(world.url + "/post", "PUT", body=b"\xff\x00"))
            packed = client.fetch(world.url + "/gzip").body
        assert (gzip.decompress(packed) if packed[:1] == b"\x1f" else packed) == TEXT.encode()
        return [(one.status, one.body, one.error.partition(":")[0]) for one in seen]

    settings = {"decode_compressed_response": True, "filter_headers": ["authorization", "x-team"]} if decoded else {}
    recorded, replayed = moved(action, **settings)
    assert replayed == recorded
    assert [status for status, *_ in replayed] == [200, 200, 418, 200, 204, 200, 200, 200]
    assert KEY.encode() not in tape_bytes(tape)


@pytest.mark.parametrize("coding", PACKED)
@pytest.mark.parametrize("kind", [clients.Requests, clients.Aiohttp])
def test_compressed_bodies_are_scrubbed_and_read(world, moved, kind, coding):
    body = PACKED[coding](b'{"access_token":"%b"}' % KEY.encode())
    world.routes["/"] = lambda e: e.reply(body, headers=[("Content-Encoding", coding)])

    def action():
        with kind() as client:
            return client.fetch(world.url).body

    assert moved(action)[1] == b'{"access_token":"__secret_issued_access_token_1__"}'


def test_the_json_serializer(world, moved):
    recorded, replayed = moved(lambda: requests.post(world.url, json={"é": 1.5}).json(), serializer="json")
    assert replayed == recorded


def test_uploads_of_every_kind(world, moved):
    def action():
        bodies = [{"data": io.BytesIO(b"file")}, {"data": iter([b"a", b"b"])}, {"data": {"a": "b c"}}]
        bodies.append({"files": {"sheet": ("a.bin", b"\xff\x00")}})
        return [requests.post(world.url, **body).json()["mark"] for body in bodies]

    recorded, replayed = moved(action)
    assert replayed == recorded


def test_aiohttp_arguments_and_redirects(world, moved):
    world.routes["/old"] = lambda e: e.reply("", 307, [("Location", "/new")])

    async def calls():
        async with aiohttp.ClientSession() as session:
            bodies = [{"json": {"a": [1, None, "1e5", 1e20]}}, {"json": [1, "a"]}, {"data": {"a": "b c"}}, {}]
            asked = [("/", body) for body in bodies] + [("/old", {"json": {"moved": True}})]
            return [await (await session.post(world.url + path, **body)).json() for path, body in asked]

    recorded, replayed = moved(lambda: asyncio.run(calls()))
    assert replayed == recorded


def test_a_login_leaves_no_credential(world, moved, tape):
    world.routes["/login"] = lambda e: e.reply({"access_token": KEY}, headers=[("Set-Cookie", f"sid={SESSION}")])

    def action():
        with requests.Session() as session:
            token = session.post(world.url + "/login", data={"password": "hunter2-hunter2"}).json()["access_token"]
            url = f"{world.url}/me?api_key={OTHER_KEY}&ticket=t1ck3t-98765"
            return session.get(url, headers={"Authorization": f"Bearer {token}"}).json()["mark"]

    recorded, replayed = moved(action, options=["--redact", "query:ticket"])
    assert replayed == recorded
    for secret in (KEY, OTHER_KEY, SESSION, "hunter2", "t1ck3t"):
        assert secret.encode() not in tape_bytes(tape)
    assert run(CLI, "verify", tape, cwd=tape.parent).returncode == 0


@pytest.mark.parametrize("replacement", [None, "DUMMY"])
def test_filtered_fields_do_not_count(world, moved, replacement):
    def action():
        headers = {"Authorization": f"Bearer {KEY}", "OpenAI-Organization": "org-1"}
        form = {"client_secret": KEY, "password": OTHER_KEY, "a": "b"}
        return requests.post(f"{world.url}/?api_key={KEY}&q=1", data=form, headers=headers).json()["mark"]

    recorded, replayed = moved(
        action,
        filter_headers=[("authorization", replacement), ("openai-organization", replacement)],
        filter_query_parameters=[("api_key", replacement)],
        filter_post_data_parameters=[("client_secret", replacement), ("password", replacement)],
    )
    assert replayed == recorded


def test_two_callers_get_their_own_answers(world, moved):
    def ask(*keys):
        return {key: requests.get(world.url, headers={"X-Api-Key": key}).json() for key in keys}

    recorded, replayed = moved(lambda: ask(KEY, OTHER_KEY), lambda: ask(OTHER_KEY, KEY))
    assert replayed == recorded


@pytest.mark.parametrize(
    "change",
    [
        {"json": {"n": 2}},
        {"params": {"page": 2}},
        {"headers": {"X-Team": "b"}},
        {"headers": {}},
        {"headers": {"X-Team": "a", "Range": "bytes=0-1"}},
    ],
)
def test_what_the_cassette_shows_still_counts(world, moved, change):
    asked = {"json": {"n": 1}, "headers": {"X-Team": "a"}}
    with pytest.raises(sp.ReplayMissError, match="differs"):
        moved(lambda: requests.post(world.url, **asked), lambda: requests.post(world.url, **asked | change))


@pytest.mark.slow
@pytest.mark.parametrize("filtered", [[], ["authorization", "x-api-key"]])
def test_sdks_start_with_no_key(world, moved, tape, monkeypatch, filtered):
    import anthropic
    import openai

    for path in ("/v1/chat/completions", "/v1/messages"):
        world.routes[path] = lambda e: e.reply({"id": os.urandom(4).hex()})
    keys = {"OPENAI_API_KEY": KEY, "ANTHROPIC_API_KEY": OTHER_KEY}
    for name in keys:
        monkeypatch.delenv(name, raising=False)

    def action():
        asked = {"model": "a", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 9}
        with openai.OpenAI(base_url=world.url + "/v1") as first, anthropic.Anthropic(base_url=world.url) as second:
            return first.chat.completions.create(**asked).id, second.messages.create(**asked).id

    recorded, replayed = moved(mock.patch.dict(os.environ, keys)(action), action, filter_headers=filtered)
    assert replayed == recorded
    assert [entry.model_call for entry in sp.load_tape(tape).entries] == [True, True]
    assert not any(key.encode() in tape_bytes(tape) for key in keys.values())


AGENT = """
import datetime, os, pathlib, sys, urllib.request, uuid

asked = urllib.request.Request(sys.argv[1], pathlib.Path("prompt.txt").read_bytes(), {"X-Token": os.environ["SHOP"]})
print(urllib.request.urlopen(asked).read())
pathlib.Path("report.txt").write_text(f"{datetime.datetime.now()} {uuid.uuid4()}")
"""


@pytest.mark.slow
def test_a_launched_program_reads_its_files_and_writes_none(world, tmp_path, tape, cassette, softprobe_import):
    (tmp_path / "agent.py").write_text(AGENT)
    (tmp_path / "prompt.txt").write_text("Hello")
    under_vcr = f"import runpy, vcr\nwith vcr.use_cassette({str(cassette)!r}): runpy.run_path('agent.py')"
    recorded = run(sys.executable, "-c", under_vcr, world.url, cwd=tmp_path, env={"SHOP": SESSION})
    assert recorded.returncode == 0, recorded.stderr
    (tmp_path / "report.txt").unlink()
    softprobe_import(cassette, tape, "--redact", "env:SHOP")
    agent = ["--", sys.executable, "agent.py", world.url]
    with world.unreached():
        replayed = run(CLI, "replay", tape, "--strict", "--out", "out.tape", *agent, cwd=tmp_path)
        again = run(CLI, "replay", "out.tape", *agent, cwd=tmp_path)
    assert (again.returncode, again.stdout) == (0, recorded.stdout), again.stderr
    assert (replayed.returncode, replayed.stdout) == (0, recorded.stdout), replayed.stderr
    assert SESSION.encode() not in tape_bytes(tape)
    assert not (tmp_path / "report.txt").exists()
