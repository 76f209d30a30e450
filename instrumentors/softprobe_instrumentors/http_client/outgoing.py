"""A request under way on a connection, whose body may come in any number of calls to `send`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import urlsplit

from softprobe_instrumentors.http_client.errors import note_failure, raise_failure
from softprobe_otel.http import (
    Exchange,
    HttpRecording,
    HttpReplay,
    HttpRequest,
    TapeSocket,
    Unchunker,
    Wire,
    open_exchange,
    open_upload,
    record_response,
)
from softprobe_otel.instrumentor import Episode, Spool

UNDER_WAY = "_softprobe_outgoing"
_TLS_SETTINGS = ("cert_file", "_context", "ssl_context")  # the last is urllib3's


def origin_of(connection: Any) -> HttpRequest:
    """Return a CONNECT request for the server that a connection leads to, past any proxy."""
    scheme = "https" if connection.default_port == 443 else "http"
    if connection._tunnel_host:
        return HttpRequest("CONNECT", scheme, connection._tunnel_host, connection._tunnel_port, "/", ())
    return HttpRequest("CONNECT", scheme, connection.host, connection.port, "/", ())


def translated(connection: Any) -> HttpRequest:
    """Return the request whose head the connection is about to send."""
    first, *lines = (line.encode() if isinstance(line, str) else line for line in connection._buffer)
    method, _, target = first.decode("latin-1").rpartition(" ")[0].partition(" ")
    headers = [(name, value) for name, _, value in (line.partition(b": ") for line in lines)]
    origin = origin_of(connection)
    scheme, host, port = origin.scheme, origin.host, origin.port
    if target.startswith(("http://", "https://")):  # for a proxy, the whole URL
        url = urlsplit(target)
        with contextlib.suppress(ValueError):
            port, scheme, host = url.port, url.scheme, url.hostname or host
            target = url.path + ("?" + url.query if url.query else "")
    tls = next(filter(None, (getattr(connection, name, None) for name in _TLS_SETTINGS)), None)
    return HttpRequest(method, scheme, host, port, target if target.startswith("/") else "/" + target, headers, tls=tls)


class Outgoing:
    """One request of a connection, from `endheaders` to `getresponse`."""

    def __init__(self, episode: Episode, connection: Any, body: object) -> None:
        self.episode = episode
        self._connection = connection
        self._request = request = translated(connection)
        self._real_socket = None if isinstance(connection.sock, TapeSocket) else connection.sock
        self._head_left = sum(len(line) + 2 for line in connection._buffer) + 2
        self._unchunker = Unchunker() if "chunked" in request.header(b"transfer-encoding").lower() else None
        length = request.header(b"content-length").strip()
        self._left = int(length) if length.isdecimal() else 0
        # Until a replay has seen the whole body it cannot tell whether the request is to be sent.
        self._content, self._held = Spool(), Spool()
        self._send_held: Callable[[bytes], None] | None = None
        self._exchange: Exchange | None = None
        whole = body if isinstance(body, bytes) and self._left else b""
        self._streams = self._unchunker is not None or len(whole) != self._left
        self._take(open_upload(episode, request) if self._streams else open_exchange(episode, request, whole))

    def _take(self, exchange: Exchange | None) -> None:
        self._exchange = exchange
        if isinstance(exchange, HttpRecording):
            self._connection.sock = self._real_socket
        else:
            response = Wire(exchange, self._request.method).response() if exchange else None
            self._connection.sock = TapeSocket(response, self.episode, self._real_socket)

    def send(self, really_send: Callable[[Any], None], data: Any) -> None:
        """Send and record bytes of the request, or hold them until a replay can decide it."""
        exchange = self._exchange
        if isinstance(exchange, HttpReplay):
            if exchange.failed_sending:
                raise_failure(exchange)
        elif exchange is None:
            self._send_held = really_send
            self._held.append(wire := bytes(memoryview(data)))
            if self._follow(wire, self._content.append):
                self._decide()
        else:
            with self._for_real(exchange, sending=True):
                really_send(data)
            if self._streams and self._follow(bytes(data), exchange.sent):
                exchange.sent_all()

    def _follow(self, wire: bytes, keep: Callable[[bytes], None]) -> bool:
        """Keep the body's content, and tell whether that was the last of it."""
        data, self._head_left = wire[self._head_left :], max(self._head_left - len(wire), 0)
        if self._unchunker is None:
            keep(data[: self._left])
            self._left = max(self._left - len(data), 0)
            return not self._left
        for piece, _ in self._unchunker.feed(data):
            keep(piece)
        return self._unchunker.ended

    def _decide(self) -> None:
        self._streams = False
        self._take(open_exchange(self.episode, self._request, self._content))
        for block in self._held.blocks() if self._send_held else ():
            self.send(self._send_held, block)  # type: ignore[arg-type]

    def respond(self, getresponse: Callable[[], Any]) -> Any:
        """Return the response, recorded as it is read or parsed from the tape."""
        if self._exchange is None:
            self._decide()
        exchange = self._exchange
        if isinstance(exchange, HttpRecording):
            with self._for_real(exchange, sending=False):
                response = getresponse()
            record_response(response, exchange)
            return response
        try:
            return getresponse()
        finally:
            if self._connection.sock is not None and self._real_socket is not None:
                self._connection.sock = self._real_socket

    @contextlib.contextmanager
    def _for_real(self, recording: HttpRecording, *, sending: bool) -> Iterator[None]:
        state = vars(self._connection)
        state.pop(UNDER_WAY, None)  # what a tunnel sends is no part of the request
        try:
            with recording.live:
                yield
        except BaseException as error:
            note_failure(recording, error, self._connection, sending=sending)
            raise
        finally:
            state[UNDER_WAY] = self

    def close(self) -> None:
        """Finish the recording of a request whose connection was closed before the response."""
        if isinstance(self._exchange, HttpRecording):
            self._exchange.close()
