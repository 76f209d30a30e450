"""Loopback servers of the other kinds: TLS, a Unix socket, a proxy and HTTP/2. Each logs as the plain world does."""

import contextlib
import functools
import select
import socket
import ssl
import threading
from urllib.parse import urlsplit

import h2.config
import h2.connection
import h2.events

from softprobe_otel._util.unobserved import unobserved
from support.clients import authority
from support.world import Exchange, World


@functools.cache
def server_tls(*protocols):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority().issue_cert("127.0.0.1").configure_cert(context)
    context.set_alpn_protocols(protocols or ["http/1.1"])
    return context


@contextlib.contextmanager
def refusing_url():
    """A port that is ours, and on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


class _UnixExchange(Exchange):
    disable_nagle_algorithm = False


class UnixWorld(World):
    address_family = getattr(socket, "AF_UNIX", None)

    def __init__(self, path):
        self.path = str(path)
        super().__init__()
        self.RequestHandlerClass = _UnixExchange
        self.url = "http://localhost"

    def server_bind(self):
        self.socket.bind(self.path)
        self.server_port = 0


class _Relay(Exchange):
    def serve(self):
        self.server.requests.append(f"{self.command} {self.path}")
        self.server.passwords.append(self.headers.get("Proxy-Authorization"))
        self.close_connection = True
        if self.server.refuses:
            self.reply("who are you?", 407)
            return
        # A real proxy is another process, whose connections no episode sees.
        with unobserved(), socket.create_connection(self.server.target.server_address) as far:
            if self.command == "CONNECT":
                self.start(200)
                self._carry(far)
                return
            del self.headers["Proxy-Authorization"], self.headers["Connection"]
            lines = [f"{self.command} {urlsplit(self.path).path} HTTP/1.1", "Connection: close"]
            lines += [f"{name}: {value}" for name, value in self.headers.items()]
            far.sendall("\r\n".join([*lines, "\r\n"]).encode() + self._read_body())
            with far.makefile("rb") as answer:
                self.wfile.write(answer.read().replace(b"\r\n", b"\r\nConnection: close\r\n", 1))

    do_GET = do_POST = do_CONNECT = serve

    def _carry(self, far):
        other = {far: self.connection, self.connection: far}
        while data := (ready := select.select(list(other), [], [])[0][0]).recv(1 << 16):
            other[ready].sendall(data)


class Proxy(World):
    """Forwards and tunnels to one world, whatever it is asked for."""

    def __init__(self, target, *, refuses=False):
        super().__init__()
        self.RequestHandlerClass = _Relay
        self.target, self.refuses, self.passwords = target, refuses, []


class _Http2(Exchange):
    def handle(self):
        peer = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False, header_encoding="utf-8"))
        peer.initiate_connection()
        paths, bodies = {}, {}
        with contextlib.suppress(OSError):
            while data := self.connection.recv(1 << 16):
                for event in peer.receive_data(data):
                    if isinstance(event, h2.events.RequestReceived):
                        paths[event.stream_id], bodies[event.stream_id] = dict(event.headers)[":path"], b""
                    elif isinstance(event, h2.events.DataReceived):
                        bodies[event.stream_id] += event.data
                    elif isinstance(event, h2.events.StreamEnded):
                        self._answer(peer, event.stream_id, paths[event.stream_id], bodies[event.stream_id])
                self.connection.sendall(peer.data_to_send())

    def _answer(self, peer, stream, path, body):
        self.server.requests.append(path)
        peer.send_headers(stream, [(":status", "200"), ("x-tag", "a"), ("x-tag", "b")])
        for frame in (b"one ", b"two ", body or b"three"):
            peer.send_data(stream, frame)
        if path == "/reset":
            peer.reset_stream(stream)
        else:
            peer.end_stream(stream)


class Http2World(World):
    """Answers in three frames, the last of which is the request's body. At /reset it then resets the stream."""

    def __init__(self):
        super().__init__(server_tls("h2"))
        self.RequestHandlerClass = _Http2


class Stall:
    """A route that sends `first`, if given, and then nothing more until the test is over."""

    def __init__(self, first=b""):
        self.first = first
        self.reached = threading.Semaphore(0)
        self.over = threading.Event()

    def __call__(self, exchange):
        exchange.close_connection = True
        exchange.wfile.write(self.first)
        self.reached.release()
        self.over.wait()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.over.set()


def raw(data):
    """A route that sends these bytes and hangs up."""

    def route(exchange):
        exchange.close_connection = True
        exchange.wfile.write(data)

    return route


CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
