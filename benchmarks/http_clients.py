"""The same small POSTs through requests and aiohttp, beside the peers and beside our own cost with httpx2."""

import asyncio
import contextlib
import contextvars
import functools
import io
import tempfile
from collections.abc import Iterator
from pathlib import Path

import aiohttp
import httpx2
import requests
import urllib3
from aiohttp.client_proto import ResponseHandler

from benchmarks.harness import Row, loopback_server
from benchmarks.http_calls import HEADERS, POSTS, SMALL, NullTransport, small_posts
from benchmarks.recorders import MODES, Work, beside_peers, compare, per_call

BODY = NullTransport.body
REPLY_HEADERS = dict(NullTransport.headers) | {"Content-Length": str(len(BODY))}


class NullAdapter(requests.adapters.HTTPAdapter):
    def send(self, request: requests.PreparedRequest, *_: object, **__: object) -> requests.Response:
        raw = urllib3.HTTPResponse(io.BytesIO(BODY), REPLY_HEADERS, 200, preload_content=False)
        return self.build_response(request, raw)


class NullConnector(aiohttp.BaseConnector):
    async def _create_connection(self, *_: object) -> ResponseHandler:
        protocol = ResponseHandler(self._loop)
        protocol.transport = NullWire(protocol)
        return protocol


class NullWire(asyncio.Transport):
    """Answers each write, which is a whole request, at once."""

    head = "".join(f"{name}: {value}\r\n" for name, value in REPLY_HEADERS.items())
    response = f"HTTP/1.1 200 OK\r\n{head}\r\n".encode() + BODY

    def __init__(self, protocol: ResponseHandler) -> None:
        super().__init__()
        self.protocol = protocol

    def write(self, _: bytes) -> None:
        self.protocol.data_received(self.response)

    def is_closing(self) -> bool:
        return False

    def close(self) -> None:
        self.protocol.connection_lost(None)


def with_httpx2(url: str, stack: contextlib.ExitStack, *, null: bool) -> Work:
    client = httpx2.Client(base_url=url, headers=HEADERS, trust_env=False, transport=NullTransport() if null else None)
    return functools.partial(small_posts, stack.enter_context(client))


def with_requests(url: str, stack: contextlib.ExitStack, *, null: bool) -> Work:
    session = stack.enter_context(requests.Session())
    session.trust_env = False
    session.headers.update(HEADERS)
    if null:
        session.mount("http://", NullAdapter())
    return lambda: [session.post(url + "/items", json=body).json() for body in SMALL]


def with_aiohttp(url: str, stack: contextlib.ExitStack, *, null: bool) -> Work:
    async def start() -> aiohttp.ClientSession:
        return aiohttp.ClientSession(url, headers=HEADERS, connector=NullConnector() if null else None)

    async def posts() -> None:
        for body in SMALL:
            async with session.post("/items", json=body) as reply:
                await reply.json()

    runner = stack.enter_context(asyncio.Runner())
    session = runner.run(start())
    stack.callback(lambda: runner.run(session.close()))
    return lambda: runner.run(posts(), context=contextvars.copy_context())


def rows() -> Iterator[Row]:
    makers = {"httpx2": with_httpx2, "requests": with_requests, "aiohttp": with_aiohttp}
    with loopback_server() as url, tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        clients = {name: (make(url, stack, null=False), make(url, stack, null=True)) for name, make in makers.items()}
        times = compare(clients, Path(folder))
    for name in ("requests", "aiohttp"):
        yield from beside_peers(f"1,000 POSTs, {name}", times, name, POSTS, None)
        for mode in MODES:
            ours, on_httpx2 = (per_call(times, POSTS, client, mode, "ours") for client in (name, "httpx2"))
            yield Row(f"1,000 POSTs, {name}: {mode}, per call", ours, "µs", "ours with httpx2", on_httpx2, 2)
