"""Feeds a recorded response to aiohttp's own protocol, a piece each time that the program waits for more."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from typing import Any

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.connector import Connection

from softprobe_instrumentors.aiohttp.errors import error_of
from softprobe_otel._util import call_in_loop
from softprobe_otel.http import HttpReplay, Wire
from softprobe_otel.tape import unpack_sizes


class Player(asyncio.Transport):
    """Plays a recorded response, as the connection's transport and as the timer that the body's reader waits under."""

    def __init__(self, replay: HttpReplay, request: Any, connector: Any) -> None:
        super().__init__()
        self._replay = replay
        self._request = request
        self._connector = connector
        self._loop: asyncio.AbstractEventLoop = connector._loop
        self._protocol: Any = ResponseHandler(self._loop)
        self._closing = False
        self._content: Any = None
        self._waiting: asyncio.TimerHandle | None = None

    def connect(self) -> Connection:
        """Return a connection that has this object as its transport."""
        self._protocol.transport = self
        self._protocol.force_close()  # it must never enter the pool
        self._connector._acquired.add(self._protocol)  # so that it is closed with the session
        return Connection(self._connector, self._request.connection_key, self._protocol, self._loop)

    async def begin(self, response: Any) -> None:
        """Feed the recorded head to the protocol, or raise the recorded failure, just before the response starts."""
        replay, protocol = self._replay, self._protocol
        protocol.read_timeout = None  # the tape answers only when it is asked, however late that is
        protocol.start_timeout()
        await replay.served.wait_for_turn_async(replay.head_part)
        if not replay.head.status:
            with response._timer:
                await replay.served.await_cancellation()
            raise error_of(replay, self._request)
        if response._continue is not None and not response._continue.done():
            response._continue.set_result(True)
        if response._writer is not None and self._request._traces:
            await response._writer
        wire = Wire(replay, self._request.method)
        self._arrivals = replay.parts(_arrivals(wire, replay), last_is_end=True)
        self._next = next(self._arrivals, None)
        protocol.data_received(wire.head() + self._take_arrival())
        content = protocol._payload
        if content is not None and content is not aiohttp.EMPTY_PAYLOAD and not content.is_eof():
            self._content, self._timer, content._timer = content, content._timer, self
        self._take_turns()

    def _take_arrival(self) -> bytes:
        """Empty if there is none, or if it is not its turn."""
        if self._next is None or self._replay.served.is_held(self._next[0]):
            return b""
        (_, arrival), self._next = self._next, next(self._arrivals, None)
        return arrival

    def _take_turns(self) -> None:
        """aiohttp receives whether or not the program reads, so the turns do not wait for the program either."""
        self._replay.served.is_turn(lambda: call_in_loop(self._loop, self._take_turns))
        self._feed()

    def _feed(self) -> None:
        while self._content is not None and self._content._waiter is not None and not self._closing:
            if not (arrival := self._take_arrival()):
                if self._next is None and not self._replay.served.is_held():
                    self._run_out()
                break
            self._protocol.data_received(arrival)

    def __enter__(self) -> None:
        self._feed()
        self._timer.__enter__()

    def __exit__(self, *error: object) -> Any:
        return self._timer.__exit__(*error)

    def assert_timeout(self) -> None:
        """Raise if the request's real timer has run out."""
        self._timer.assert_timeout()

    def _run_out(self) -> None:
        if self._replay.complete:
            self.close()
        elif self._replay.served.response.end != "cancelled":
            self._fail()
        elif self._waiting is None:
            self._waiting = self._loop.call_later(self._replay.served.patience_s, self._fail)

    def _fail(self) -> None:
        if self._content._waiter is None:  # nothing is asked of the tape at the moment
            self._waiting = None
        else:
            self._content.set_exception(error_of(self._replay, self._request))

    def close(self) -> None:
        """Stop playing, and tell the protocol that the connection is lost."""
        if self._closing:
            return
        self._closing = True
        self._replay.served.give_up_turn()
        if self._waiting is not None:
            self._waiting.cancel()
        if not self._loop.is_closed():
            self._loop.call_soon(self._protocol.connection_lost, None)

    abort = close

    def is_closing(self) -> bool:
        """Return whether `close` has been called."""
        return self._closing

    def get_write_buffer_size(self) -> int:
        """Return 0, since writes are discarded."""
        return 0

    def _ignore(self, *_: Any, **__: Any) -> None:
        pass

    write = writelines = pause_reading = resume_reading = _ignore


def _arrivals(wire: Wire, replay: HttpReplay) -> Iterator[bytes]:
    """Yield the body in the portions that the recorded program found waiting, or else chunk by chunk."""
    if replay.head.reads is None or not replay.exact:
        yield from map(b"".join, wire.chunks())
        return
    sizes = unpack_sizes(replay.head.reads)
    wanted, held = next(sizes, 0), bytearray()
    for before, chunk, after in wire.chunks():
        held += before
        rest = memoryview(chunk)
        while 0 < wanted < len(rest):
            yield bytes(held + rest[:wanted])
            held, rest, wanted = bytearray(), rest[wanted:], next(sizes, 0)
        if not wanted:
            return
        held += bytes(rest) + after
        if not (wanted := wanted - len(rest)):
            yield bytes(held)
            held, wanted = bytearray(), next(sizes, 0)
