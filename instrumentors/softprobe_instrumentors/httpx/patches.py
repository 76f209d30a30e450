"""Translates between httpcore's requests and responses and ours."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from softprobe_otel.http import (
    Exchange,
    FailureKind,
    HttpRecording,
    HttpReplay,
    HttpRequest,
    as_bytes,
    episode_for,
    open_exchange,
    open_upload,
)
from softprobe_otel.instrumentor import Episode, Spool

_ERRORS: dict[FailureKind, str] = {
    "connect": "ConnectError",
    "connect_timeout": "ConnectTimeout",
    "proxy": "ProxyError",
    "write_timeout": "WriteTimeout",
    "read_timeout": "ReadTimeout",
    "disconnected": "RemoteProtocolError",
    "broken": "ReadError",
}
_KINDS: dict[str, FailureKind] = {name: kind for kind, name in _ERRORS.items()} | {
    "PoolTimeout": "connect_timeout",
    "WriteError": "broken",
}
_SCHEMES = (b"http", b"https", b"ws", b"wss")


class PoolPatches:
    """The wrappers for the connection pools of `core`, which is httpcore or httpcore2."""

    def __init__(self, core: Any) -> None:
        self._core = core
        self._client: str = core.__name__

    def handle(self, wrapped: Any, pool: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Record or replay one request of a synchronous pool."""
        request = args[0] if args else kwargs["request"]
        episode = episode_for(_translated, request)
        if episode is None or request.url.scheme not in _SCHEMES:
            return wrapped(request)
        exchange = _open(episode, request, pool)
        if exchange is None:
            exchange = _open_spooled(episode, request, pool, Spool(map(as_bytes, request.stream)))
        if isinstance(exchange, HttpReplay):
            exchange.served.wait_for_turn(exchange.head_part)
            if not exchange.head.status:
                exchange.wait_for_the_end()
            return self._replayed(exchange, _Replayed(exchange, self))
        try:
            with exchange.live:
                response = wrapped(request)
        except BaseException as error:
            self.failed(exchange, error)
            raise
        return self._recorded(exchange, response, _Recorded)

    async def handle_async(self, wrapped: Any, pool: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Record or replay one request of an asynchronous pool."""
        request = args[0] if args else kwargs["request"]
        episode = episode_for(_translated, request)
        if episode is None or request.url.scheme not in _SCHEMES:
            return await wrapped(request)
        exchange = _open(episode, request, pool)
        if exchange is None:
            body = Spool()
            async for piece in request.stream:
                body.append(as_bytes(piece))
            exchange = _open_spooled(episode, request, pool, body)
        if isinstance(exchange, HttpReplay):
            await exchange.served.wait_for_turn_async(exchange.head_part)
            if not exchange.head.status:
                await exchange.served.await_cancellation()
            return self._replayed(exchange, _AsyncReplayed(exchange, self))
        try:
            with exchange.live:
                response = await wrapped(request)
        except BaseException as error:
            self.failed(exchange, error)
            raise
        return self._recorded(exchange, response, _AsyncRecorded)

    def _recorded(self, recording: HttpRecording, response: Any, stream: type[_Stream]) -> Any:
        reason = response.extensions.get("reason_phrase", b"").decode("latin-1")
        version = response.extensions.get("http_version", b"HTTP/1.1").decode("latin-1")
        recording.begin(response.status, reason, version, response.headers)
        if recording.live.is_open:
            response.stream = stream(response.stream, recording, self)
        return response

    def _replayed(self, replay: HttpReplay, stream: object) -> Any:
        head = replay.head
        if not head.status:
            self.raise_ending(replay)
        extensions = {"http_version": head.version.encode("latin-1")}
        if head.version != "HTTP/2":
            extensions["reason_phrase"] = head.reason.encode("latin-1")
        return self._core.Response(head.status, headers=replay.headers, content=stream, extensions=extensions)

    def failed(self, recording: HttpRecording, error: BaseException) -> None:
        """Record the exception that ended a request."""
        kind = _KINDS.get(type(error).__name__, "other") if type(error).__module__.startswith("httpcore") else "other"
        if kind == "connect" and "SSL" in str(error):
            kind = "tls"
        recording.fail(error, kind, self._client)

    def raise_ending(self, replay: HttpReplay) -> None:
        """Raise the exception that ends a replayed request, if it has one."""
        error = replay.ending(
            self._client, lambda kind, text: getattr(self._core, _ERRORS.get(kind, "ConnectError"))(text)
        )
        if error is not None:
            raise error


def _translated(request: Any, pool: Any = None) -> HttpRequest:
    url = request.url
    target = url.target.decode("latin-1")
    return HttpRequest(
        request.method.decode(),
        url.scheme.decode(),
        url.host.decode(),
        url.port,
        target,
        request.headers,
        getattr(pool, "_uds", None),
        editable=True,
        tls=getattr(pool, "_ssl_context", None),
    )


def _open(episode: Episode, request: Any, pool: Any) -> Exchange | None:
    stream = request.stream
    if type(stream).__name__ == "ByteStream":
        return open_exchange(episode, _translated(request, pool), b"".join(stream))
    exchange = open_upload(episode, _translated(request, pool))
    if isinstance(exchange, HttpRecording):
        request.stream = _Upload(lambda: exchange.watch(stream), lambda: exchange.watch_async(stream))
    return exchange


def _open_spooled(episode: Episode, request: Any, pool: Any, body: Spool) -> Exchange:
    async def blocks() -> AsyncIterator[bytes]:
        for block in body.blocks():
            yield block

    request.stream = _Upload(body.blocks, blocks)
    return open_exchange(episode, _translated(request, pool), body)


class _Upload:
    def __init__(self, pieces: Callable[[], Iterator[bytes]], async_pieces: Callable[[], AsyncIterator[bytes]]) -> None:
        self._pieces = pieces
        self._async_pieces = async_pieces

    def __iter__(self) -> Iterator[bytes]:
        return self._pieces()

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._async_pieces()


class _Stream:
    def __init__(self, stream: Any, recording: HttpRecording, patches: PoolPatches) -> None:
        self._stream = stream
        self._recording = recording
        self._patches = patches


class _Recorded(_Stream):
    def __iter__(self) -> Iterator[bytes]:
        try:
            for piece in self._stream:
                self._recording.feed(piece)
                yield piece
        except GeneratorExit:
            raise  # the response is closed next, by code that knows why
        except BaseException as error:
            self._patches.failed(self._recording, error)
            raise
        self._recording.end()

    def close(self) -> None:
        self._recording.close()
        self._stream.close()


class _AsyncRecorded(_Stream):
    async def __aiter__(self) -> AsyncIterator[bytes]:
        pieces = aiter(self._stream)
        try:
            async for piece in pieces:
                await self._recording.live.wait_for_turn_async()
                self._recording.feed(piece)
                yield piece
        except GeneratorExit:
            raise  # the response is closed next, by code that knows why
        except BaseException as error:
            self._patches.failed(self._recording, error)
            raise
        finally:
            if hasattr(pieces, "aclose"):
                await pieces.aclose()
        self._recording.end()

    async def aclose(self) -> None:
        self._recording.close()
        await self._stream.aclose()


class _ReplayedStream:
    def __init__(self, replay: HttpReplay, patches: PoolPatches) -> None:
        self._replay = replay
        self._patches = patches


class _Replayed(_ReplayedStream):
    def __iter__(self) -> Iterator[bytes]:
        served = self._replay.served
        for part, piece in self._replay.parts(self._replay.chunks()):
            served.wait_for_turn(part)
            yield piece
        served.wait_for_turn()
        if not self._replay.complete:
            self._replay.wait_for_the_end()
            self._patches.raise_ending(self._replay)

    def close(self) -> None:
        self._replay.served.give_up_turn()


class _AsyncReplayed(_ReplayedStream):
    async def __aiter__(self) -> AsyncIterator[bytes]:
        served = self._replay.served
        for part, piece in self._replay.parts(self._replay.chunks()):
            if served.is_held(part):
                await served.wait_for_turn_async(part)
            yield piece
        await served.wait_for_turn_async()
        if not self._replay.complete:
            await self._replay.served.await_cancellation()
            self._patches.raise_ending(self._replay)

    async def aclose(self) -> None:
        self._replay.served.give_up_turn()
