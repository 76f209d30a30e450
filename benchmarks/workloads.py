"""Programs for growth.py, on realistic text. Each function prepares one in the working folder, and returns it."""

import asyncio
import base64
import gzip
import os
import random
import subprocess
import sys
import time
import urllib.request
import uuid
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import aiohttp
import httpx
import httpx2
import mcp
import requests

import softprobe_otel as sp
from benchmarks import mcp_server, texts
from benchmarks.evaluations import POLICY, QUESTIONS, REPLY
from benchmarks.http_calls import HEADERS

Program = Callable[[], object]
KB, MB = 1000, 1000_000


class Work(NamedTuple):
    title: str
    unit: str  # what a cost is given for
    count: int  # of units, at the usual size
    prepare: Callable[[int, str], Program]  # given a count and the server's URL
    has_peers: bool = False  # whether it is also recorded by vcrpy and cassetter


def _client(library, url):
    return library.Client(base_url=url, headers=HEADERS, trust_env=False, verify=False)


def _fetch_with(library):
    def fetch(url, paths):
        with _client(library, url) as client:
            for path in paths:
                sum(map(len, client.get(path).iter_bytes()))

    return fetch


def _fetch_async(url, paths):
    async def fetch():
        async with httpx2.AsyncClient(base_url=url, headers=HEADERS, trust_env=False, verify=False) as client:
            for path in paths:
                await client.get(path)

    asyncio.run(fetch())


def _fetch_requests(url, paths):
    with requests.Session() as session:
        session.trust_env = False
        for path in paths:
            session.get(url + path, headers=HEADERS)


def _fetch_urllib(url, paths):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for path in paths:
        with opener.open(urllib.request.Request(url + path, headers=HEADERS)) as response:
            gzip.decompress(response.read()) if "Content-Encoding" in response.headers else response.read()


def _fetch_aiohttp(url, paths):
    async def fetch():
        async with aiohttp.ClientSession(url, headers=HEADERS) as session:
            for path in paths:
                async with session.get(path) as response:
                    await response.read()

    asyncio.run(fetch())


CLIENTS = {
    "httpx2": _fetch_with(httpx2),
    "httpx2, async": _fetch_async,
    "httpx": _fetch_with(httpx),
    "requests": _fetch_requests,
    "urllib": _fetch_urllib,
    "aiohttp": _fetch_aiohttp,
}


def _fetching(client, paths):
    def prepare(count, url):
        CLIENTS[client](url, paths(count))  # which the server keeps
        return lambda: CLIENTS[client](url, paths(count))

    return prepare


def _posting(request):
    def prepare(count, url):
        bodies, client = list(request(count)), _client(httpx2, url)
        return lambda: [client.post("/v1/chat/completions", **body).json() for body in bodies]

    return prepare


def _pages(count):
    return [f"/gzip/{seed}/{50 * KB}" for seed in range(count)]


def _stream(count):
    return [f"/events/0/{count}"]


def _prompts(count):
    for seed in range(count):
        yield {"json": {"model": "m", "messages": [{"role": "user", "content": texts.text(seed, 50 * KB)}]}}


def _images(count):
    for seed in range(count):
        picture = {"url": "data:image/png;base64," + base64.b64encode(texts.image(seed, 750 * KB)).decode()}
        yield {"json": {"model": "m", "messages": [{"role": "user", "content": [{"image_url": picture}]}]}}


def _upload(count):
    yield {"files": {"file": ("scan.png", texts.image(0, count * MB))}, "data": {"purpose": "vision"}}


def _mcp_calls(count, _):
    echoes = [texts.text(seed, 10 * KB) for seed in range(count)]

    async def agent():
        server = mcp.StdioServerParameters(command=sys.executable, args=[mcp_server.__file__])
        async with mcp.stdio_client(server) as streams, mcp.ClientSession(*streams) as session:
            await session.initialize()
            for echo in echoes:
                await session.call_tool("store", {"echo": echo})

    return lambda: asyncio.run(agent())


def _tool_results(count, _):
    results = [texts.text(seed, 10 * KB).splitlines() for seed in range(count)]
    search = sp.tool("search")(lambda number: [{"line": line} for line in results[number]])
    return lambda: [len(search(number)) for number in range(count)]


def _evaluations(count, _):
    states = [{"output": texts.text(seed, KB)} for seed in range(count)]

    def program():
        with mock.patch("softprobe_otel.evaluation.transport.send", lambda *_: REPLY):
            return [sp.evaluate(site_id="site", state=state, questions=QUESTIONS, policy=POLICY) for state in states]

    return program


def _plant(count, size=4 * KB, root="project"):
    """A tree with 20 files to a folder."""
    paths = [Path(root, f"package_{seed // 400}", f"part_{seed // 20}", f"file_{seed}.txt") for seed in range(count)]
    for seed, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(texts.text(seed, size), encoding="utf-8")
    return paths


def _commands(count, _):
    paths = _plant(20)
    commands = [["grep", "-Hn", "-m", str(1 + n), "e", paths[n % 20]] for n in range(count)]
    return lambda: [subprocess.run(command, capture_output=True, check=False).returncode for command in commands]


def _much_output(count, _):
    paths = _plant(5, count * MB // 5)
    return lambda: subprocess.run(["cat", *paths], capture_output=True, check=True)


def _command_among(count, _):
    _plant(count, 10)
    return lambda: [subprocess.run(["touch", f"made_{n}"], check=True) for n in range(10)]


def _command_making(count, _):
    _plant(count)
    return lambda: subprocess.run(["cp", "-r", "project", "copy"], check=True)


def _reads(count, _):
    paths = _plant(count)
    return lambda: [len(path.read_bytes()) for path in paths]


def _large_reads(count, _):
    paths = _plant(5, count * MB // 5)
    return lambda: [len(path.read_bytes()) for path in paths]


def _writes(count, _):
    contents = [texts.text(seed, 4 * KB) for seed in range(count)]
    return lambda: [Path(f"note_{n}.txt").write_text(content, encoding="utf-8") for n, content in enumerate(contents)]


def _walk(count, _):
    _plant(count, 10)
    return lambda: [os.path.getsize(f"{folder}/{name}") for folder, _, names in os.walk("project") for name in names]


def _in_workspace(count, _):
    paths = [path.relative_to("project") for path in _plant(count)]

    def program():
        workspace = sp.create_workspace(seed_root="project", episode_root="episodes")
        for path in paths:
            (workspace.root / path).read_bytes()
        for path in paths[:10]:
            (workspace.root / path).write_text("changed")
        sp.reset_environment(workspace)

    return program


def _readings(read):
    def program(count):
        for _ in range(count):
            read()

    return lambda count, _: lambda: program(count)


WORKS = [
    *(Work(f"gzip pages of 50 KB, {name}", "page", 50, _fetching(name, _pages), name == "httpx2") for name in CLIENTS),
    *(
        Work(f"a model's stream, {name}", "event", 10_000, _fetching(name, _stream), name == "httpx2")
        for name in ("httpx2", "requests", "aiohttp")
    ),
    Work("embeddings", "MB", 2, _fetching("httpx2", lambda count: [f"/embeddings/0/{count * MB}"]), has_peers=True),
    Work("prompts of 50 KB", "prompt", 50, _posting(_prompts), has_peers=True),
    Work("images of 1 MB in base64", "image", 3, _posting(_images), has_peers=True),
    Work("an upload", "MB", 2, _posting(_upload), has_peers=True),
    Work("MCP calls of 10 KB each way", "call", 100, _mcp_calls),
    Work("tool results of 10 KB", "call", 200, _tool_results),
    Work("evaluations", "evaluation", 300, _evaluations),
    Work("commands", "command", 30, _commands),
    Work("a command's output", "MB", 2, _much_output),
    Work("ten commands in a large tree", "file", 1000, _command_among),
    Work("a command that makes files", "file", 150, _command_making),
    Work("reading files of 4 KB", "file", 400, _reads),
    Work("reading five large files", "MB", 2, _large_reads),
    Work("writing files of 4 KB", "file", 400, _writes),
    Work("walking a tree, with each file's size", "file", 400, _walk),
    Work("making, reading and resetting a workspace", "file", 400, _in_workspace),
    Work("`time.time()`", "read", 30_000, _readings(time.time)),
    Work("`datetime.now(UTC)`", "read", 10_000, _readings(lambda: datetime.now(UTC))),
    Work("`random.random()`", "draw", 30_000, _readings(random.random)),
    Work("`uuid.uuid4()`", "draw", 10_000, _readings(uuid.uuid4)),
]
