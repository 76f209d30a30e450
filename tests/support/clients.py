"""Every HTTP client behind one interface. `fetch` reports all that a program could see of an exchange."""

import asyncio
import contextlib
import contextvars
import functools
import http.client
import io
import itertools
import re
import socket
import ssl
import urllib.error
import urllib.request
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import aiohttp
import httpx
import httpx2
import requests
import trustme
import urllib3

import softprobe_otel as sp


@functools.cache
def authority():
    return trustme.CA()


@functools.cache
def _trusting():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority().configure_trust(context)
    return context


@dataclass
class Seen:
    status: int = 0
    reason: str = ""
    version: str = ""
    url: str = ""
    headers: list = field(default_factory=list)
    chunks: list = field(default_factory=list, compare=False)  # how they fall is up to the network
    body: bytes = b""
    error: str = ""
    error_type: type | None = None

    def begin(self, status, reason, url, headers, version=""):
        self.status, self.reason, self.url, self.version = status, reason, str(url), str(version)
        self.headers = [(name.lower(), value) for name, value in headers if name.lower() != "date"]

    def header(self, wanted):
        return [value for name, value in self.headers if name == wanted]

    @contextlib.contextmanager
    def watching(self):
        try:
            yield self
        except sp.SoftprobeError:
            raise
        except Exception as error:
            self.error, self.error_type = re.sub(r" at 0x\w+", "", str(error)), type(error)
        self.body = b"".join(self.chunks)


@dataclass
class Ask:
    method: str
    url: str
    headers: dict
    body: object  # bytes, a file or a generator
    form: tuple | None  # a field's value and a file's content
    timeout: float


class Client:
    """`take` stops after that many chunks. `each` is given every chunk, which is then not kept."""

    def __init__(self, *, proxy=None, unix=None, trusting=True, http2=False):
        self.proxy, self.unix, self.http2 = proxy, unix, http2
        self.tls = _trusting() if trusting and not http2 else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if http2:  # the protocols on offer are a setting of the context
            authority().configure_trust(self.tls)
        self.start()

    def fetch(self, url, method="GET", *, headers=(), body=None, form=None, timeout=30, take=None, each=None):
        with Seen().watching() as seen:
            self.exchange(Ask(method, url, dict(headers), body, form, timeout), seen, take, each or seen.chunks.append)
        return seen

    def exchange(self, ask, seen, take, each):
        with self.open(ask, seen) as chunks:
            for chunk in itertools.islice(chunks, take):
                each(chunk)

    def forget_cookies(self):
        pass

    def close(self):
        self.client.close()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()


class AsyncClient(Client):
    def __init__(self, **options):
        self.runner = asyncio.Runner()
        super().__init__(**options)

    def run(self, coroutine):
        return self.runner.run(coroutine, context=contextvars.copy_context())

    def exchange(self, ask, seen, take, each):
        self.run(self.exchange_async(ask, seen, take, each))

    async def fetch_async(self, url, each):
        await self.exchange_async(Ask("GET", url, {}, None, None, 30), Seen(), None, each)

    async def exchange_async(self, ask, seen, take, each):
        async with self.open(ask, seen) as chunks:
            taken = 0
            while taken != take and (chunk := await anext(chunks, None)) is not None:
                each(chunk)
                taken += 1

    def close(self):
        self.run(self.aclose())
        self.runner.close()


async def _asynchronously(pieces):
    for piece in pieces:
        yield piece


class _HttpxFamily:
    def make(self, client, transport):
        transport = transport(verify=self.tls, proxy=self.proxy, uds=self.unix, http2=self.http2)
        self.client = client(transport=transport, follow_redirects=True, trust_env=False)

    def stream(self, ask, body):
        form = {"data": {"purpose": ask.form[0]}, "files": {"sheet": ("a.bin", ask.form[1])}} if ask.form else {}
        return self.client.stream(ask.method, ask.url, headers=ask.headers, content=body, timeout=ask.timeout, **form)

    def describe(self, reply, seen):
        seen.begin(reply.status_code, reply.reason_phrase, reply.url, reply.headers.multi_items(), reply.http_version)

    def forget_cookies(self):
        self.client.cookies.clear()


class Httpx(_HttpxFamily, Client):
    library = httpx

    def start(self):
        self.make(self.library.Client, self.library.HTTPTransport)

    @contextlib.contextmanager
    def open(self, ask, seen):
        with self.stream(ask, ask.body) as reply:
            self.describe(reply, seen)
            yield reply.iter_bytes()


class AsyncHttpx(_HttpxFamily, AsyncClient):
    library = httpx

    def start(self):
        self.make(self.library.AsyncClient, self.library.AsyncHTTPTransport)

    @contextlib.asynccontextmanager
    async def open(self, ask, seen):
        body = ask.body if isinstance(ask.body, bytes | None) else _asynchronously(ask.body)
        async with self.stream(ask, body) as reply:
            self.describe(reply, seen)
            yield reply.aiter_bytes()

    async def aclose(self):
        await self.client.aclose()


class Httpx2(Httpx):
    library = httpx2


class AsyncHttpx2(AsyncHttpx):
    library = httpx2


class _Adapter(requests.adapters.HTTPAdapter):
    def __init__(self, tls):
        self.tls = tls
        super().__init__()

    def build_connection_pool_key_attributes(self, request, verify, cert=None):
        host, _ = super().build_connection_pool_key_attributes(request, verify, cert)
        return host, {"ssl_context": self.tls}

    def cert_verify(self, *args):
        pass  # it would add the public roots to the context, slowly


class Requests(Client):
    def start(self):
        self.client = requests.Session()
        self.client.mount("https://", _Adapter(self.tls))
        self.client.trust_env = False
        self.client.proxies = {"http": self.proxy, "https": self.proxy} if self.proxy else {}

    @contextlib.contextmanager
    def open(self, ask, seen):
        content = {"data": {"purpose": ask.form[0]}, "files": {"sheet": ("a.bin", ask.form[1])}} if ask.form else {}
        options = {"headers": ask.headers, "data": ask.body, "timeout": ask.timeout, "stream": True} | content
        with self.client.request(ask.method, ask.url, **options) as reply:
            seen.begin(reply.status_code, reply.reason, reply.url, reply.raw.headers.items(), reply.raw.version)
            yield reply.iter_content(1 << 16)

    def forget_cookies(self):
        self.client.cookies.clear()


def _encoded(ask):
    """The body and headers, for a client that has no forms of its own."""
    if not ask.form:
        return ask.body, ask.headers
    body, kind = urllib3.encode_multipart_formdata({"purpose": ask.form[0], "sheet": ("a.bin", ask.form[1])})
    return body, ask.headers | {"Content-Type": kind}


class _UnixSocket:
    def connect(self):
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.connect(self.path)


class Urllib3(Client):
    def start(self):
        options = {"ssl_context": self.tls, "retries": urllib3.Retry(connect=0, read=0, other=0, redirect=5)}
        if self.proxy:
            url = urlsplit(self.proxy)
            password = urllib3.make_headers(proxy_basic_auth=f"{url.username}:{url.password}")
            self.client = urllib3.ProxyManager(f"http://{url.hostname}:{url.port}", proxy_headers=password, **options)
        else:
            self.client = urllib3.PoolManager(**options)
        if self.unix:
            connection = type("Unix", (_UnixSocket, urllib3.connection.HTTPConnection), {"path": self.unix})
            pool = type(
                "UnixPool", (urllib3.HTTPConnectionPool,), {"ConnectionCls": connection, "socket_path": self.unix}
            )
            self.client.pool_classes_by_scheme = {"http": pool}

    @contextlib.contextmanager
    def open(self, ask, seen):
        body, headers = _encoded(ask)
        options = {"body": body, "headers": headers, "timeout": ask.timeout, "preload_content": False}
        with self.client.request(ask.method, ask.url, **options) as reply:
            seen.begin(reply.status, reply.reason, reply.url, reply.headers.items(), reply.version)
            yield reply.stream(1 << 16, decode_content=True)

    def close(self):
        for key in self.client.pools.keys():  # noqa: SIM118 - it cannot be iterated
            self.client.pools[key].close()


def _read_as_it_comes(reply):
    yield from iter(lambda: reply.read1(1 << 16), b"")
    if reply.length:  # read1 does not say that a body was shorter than its length
        raise http.client.IncompleteRead(b"", reply.length)
    reply.close()


class Urllib(Client):
    def start(self):
        self.cookies = urllib.request.HTTPCookieProcessor()
        proxies = urllib.request.ProxyHandler({"http": self.proxy, "https": self.proxy} if self.proxy else {})
        self.client = urllib.request.build_opener(self.cookies, proxies, urllib.request.HTTPSHandler(context=self.tls))

    @contextlib.contextmanager
    def open(self, ask, seen):
        request = urllib.request.Request(ask.url, *_encoded(ask), method=ask.method)
        try:
            reply = self.client.open(request, timeout=ask.timeout)
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            seen.begin(reply.status, reply.reason, reply.url, reply.headers.items(), reply.version)
            yield _read_as_it_comes(reply)

    def forget_cookies(self):
        self.cookies.cookiejar.clear()


class HttpClient(Client):
    def start(self):
        self.connections = {}

    def connection(self, url):
        if self.unix:
            return type("Unix", (_UnixSocket, http.client.HTTPConnection), {"path": self.unix})(url.netloc)
        first = urlsplit(self.proxy) if self.proxy else url
        if url.scheme == "http":
            return http.client.HTTPConnection(first.hostname, first.port)
        connection = http.client.HTTPSConnection(first.hostname, first.port, context=self.tls)
        if self.proxy:
            connection.set_tunnel(url.hostname, url.port)
        return connection

    @contextlib.contextmanager
    def open(self, ask, seen):
        url = urlsplit(ask.url)
        if url.netloc not in self.connections:
            self.connections[url.netloc] = self.connection(url)
        connection = self.connections[url.netloc]
        connection.timeout = ask.timeout
        if connection.sock:
            connection.sock.settimeout(ask.timeout)
        whole_url = self.proxy and url.scheme == "http"
        reply = None
        try:
            target = ask.url if whole_url else ask.url.partition(url.netloc)[2]
            connection.request(ask.method, target, *_encoded(ask))
            reply = connection.getresponse()
            seen.begin(reply.status, reply.reason, ask.url, reply.getheaders(), reply.version)
            yield _read_as_it_comes(reply)
        except BaseException:
            connection.close()
            raise
        finally:
            if reply and not reply.isclosed():
                reply.close()
                connection.close()

    def close(self):
        for connection in self.connections.values():
            connection.close()


class Aiohttp(AsyncClient):
    def start(self):
        async def session():
            connector = aiohttp.UnixConnector(self.unix) if self.unix else aiohttp.TCPConnector(ssl=self.tls)
            jar = aiohttp.CookieJar(unsafe=True)  # which takes cookies from an IP address
            return aiohttp.ClientSession(connector=connector, cookie_jar=jar, proxy=self.proxy)

        self.client = self.run(session())

    @contextlib.asynccontextmanager
    async def open(self, ask, seen):
        body = ask.body if isinstance(ask.body, bytes | io.IOBase | None) else _asynchronously(ask.body)
        if ask.form:
            body = aiohttp.FormData({"purpose": ask.form[0]})
            body.add_field("sheet", ask.form[1], filename="a.bin")
        options = {"headers": ask.headers, "data": body, "timeout": aiohttp.ClientTimeout(sock_read=ask.timeout)}
        async with self.client.request(ask.method, ask.url, **options) as reply:
            seen.begin(reply.status, reply.reason, reply.url, reply.headers.items(), reply.version)
            yield reply.content.iter_any()

    def forget_cookies(self):
        self.client.cookie_jar.clear()

    async def aclose(self):
        await self.client.close()


HTTPX = [Httpx, AsyncHttpx, Httpx2, AsyncHttpx2]
ASYNC = [AsyncHttpx, AsyncHttpx2, Aiohttp]
ALL = [*HTTPX, Requests, Urllib3, Urllib, HttpClient, Aiohttp]


def all_but(*left_out):
    return [client for client in ALL if client not in left_out]
