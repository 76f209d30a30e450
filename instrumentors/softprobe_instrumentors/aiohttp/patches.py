"""Wrappers for the steps of an attempt: it connects, sends its head, writes its body, and starts its response."""

from __future__ import annotations

import copy
from typing import Any

import aiohttp

from softprobe_instrumentors.aiohttp.bodies import Collector, Spooled, Watcher
from softprobe_instrumentors.aiohttp.errors import error_of, note_failure
from softprobe_instrumentors.aiohttp.listener import Listener
from softprobe_instrumentors.aiohttp.player import Player
from softprobe_otel.http import (
    Exchange,
    HttpRecording,
    HttpReplay,
    HttpRequest,
    episode_for,
    open_exchange,
    open_upload,
)
from softprobe_otel.instrumentor import Episode, Spool

Arguments = tuple[Any, ...]

_ATTEMPT = "_softprobe_attempt"  # on the Connection, which lasts for one request


class _Attempt:
    def __init__(self, request: Any) -> None:
        self.request = request
        self.drained: Spool | None = None  # a body that had to be read before the request could be decided
        self.recording: HttpRecording | None = None
        self.player: Player | None = None

    async def open(self, episode: Episode, connector: Any) -> Exchange:
        request, body = _translated(self.request), self.request._body
        request.unix_socket = connector.path if isinstance(connector, aiohttp.UnixConnector) else None
        request.tls = getattr(connector, "_ssl", None) if self.request.ssl is True else self.request.ssl
        if body is None:
            return open_exchange(episode, request, b"")
        length = self.request._get_content_length()
        if type(body).write_with_length is aiohttp.BytesPayload.write_with_length:
            return open_exchange(episode, request, bytes(body._value)[:length])
        if exchange := open_upload(episode, request):
            return exchange
        self.drained = Spool()
        await body.write_with_length(Collector(self.drained), length)
        return open_exchange(episode, request, self.drained)


def _translated(request: Any) -> HttpRequest:
    url = request.url
    # A body that aiohttp compresses is seen before that.
    skipped = ("content-encoding", "content-length") if request.compress else ()
    headers = [
        (name.encode(errors="replace"), value.encode(errors="backslashreplace"))
        for name, value in request.headers.items()
        if not skipped or name.lower() not in skipped
    ]
    return HttpRequest(request.method, url.scheme, url.raw_host or "", url.port, url.raw_path_qs, headers)


async def connect(wrapped: Any, connector: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    """Decide a request when it asks for a connection, and return a real one or one that plays the tape."""
    request = args[0] if args else kwargs["req"]
    episode = episode_for(_translated, request)
    if episode is None:
        return await wrapped(*args, **kwargs)
    attempt = _Attempt(request)
    exchange = await attempt.open(episode, connector)
    if isinstance(exchange, HttpReplay):
        if exchange.failed_sending:
            await exchange.served.wait_for_turn_async()
            raise error_of(exchange, request)
        attempt.player = Player(exchange, request, connector)
        connection = attempt.player.connect()
    else:
        attempt.recording = exchange
        try:
            with exchange.live:
                connection = await wrapped(*args, **kwargs)
        except BaseException as error:
            note_failure(exchange, error, request, connecting=True)
            raise
    setattr(connection, _ATTEMPT, attempt)
    return connection


async def send(wrapped: Any, request: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    """Start listening for the response, and send the request's head."""
    connection = args[0] if args else kwargs["conn"]
    attempt: _Attempt | None = getattr(connection, _ATTEMPT, None)
    if attempt is None or attempt.recording is None:
        return await wrapped(*args, **kwargs)
    Listener(attempt.recording, request, connection)
    try:
        return await wrapped(*args, **kwargs)
    except BaseException as error:
        note_failure(attempt.recording, error, request)
        raise


def write_bytes(wrapped: Any, request: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    """Write the request's body, from its spool or through a recorder where it is streamed."""
    attempt: _Attempt | None = getattr(args[1], _ATTEMPT, None) if len(args) > 1 else None
    if attempt is None:
        return wrapped(*args, **kwargs)
    # The request keeps its own payload: a redirect asks it whether it can be sent again.
    if attempt.drained is not None:
        body: object = Spooled(attempt.drained)
    elif attempt.recording is not None and attempt.recording.uploading:
        body = Watcher(request._body, attempt.recording)
    else:
        return wrapped(*args, **kwargs)
    stand_in = copy.copy(request)
    stand_in._body = body
    return wrapped.__func__(stand_in, *args, **kwargs)


def write(wrapped: Any, writer: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    """Write to the socket as part of the live call. Generators and trace hooks between the writes stay outside it."""
    listener = getattr(writer._protocol, "_parser", None)
    if not isinstance(listener, Listener):
        return wrapped(*args, **kwargs)
    with listener.live:
        return wrapped(*args, **kwargs)


async def start(wrapped: Any, response: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    """Start a response: feed it the recorded head, or record its failure."""
    connection = args[0] if args else kwargs["connection"]
    attempt: _Attempt | None = getattr(connection, _ATTEMPT, None)
    if attempt is not None and attempt.player is not None:
        await attempt.player.begin(response)
    try:
        return await wrapped(*args, **kwargs)
    except BaseException as error:
        if attempt is not None and attempt.recording is not None:
            note_failure(attempt.recording, error, attempt.request)
        raise
