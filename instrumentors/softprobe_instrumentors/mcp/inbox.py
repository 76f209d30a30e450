"""The read stream that a session is given. The real server and the tape both put messages into it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from contextvars import Context
from typing import Any, Self

import anyio
from anyio.lowlevel import checkpoint
from anyio.streams.memory import MemoryObjectStreamStatistics


class Stream:
    """The part of anyio's stream interface that the read and write streams share."""

    closed = False
    _ended = False

    def statistics(self) -> MemoryObjectStreamStatistics:
        """Return the number of open ends, by which fastmcp on mcp 1.x finds that a server has died."""
        ends = int(not (self.closed or self._ended))
        return MemoryObjectStreamStatistics(0, 0, ends, ends, 0, 0)

    def close(self) -> None:
        """Mark the stream as closed."""
        self.closed = True

    async def aclose(self) -> None:
        """Close the stream."""
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()


class Inbox(Stream):
    """A session's read stream.

    `watch` is shown each real message just as the session takes it, so a tape has the order that the session saw.
    """

    def __init__(self, watch: Callable[[Any], None]) -> None:
        self._watch = watch
        self._items: deque[tuple[Any, Context | None, bool]] = deque()
        self._arrived: anyio.Event | None = None
        self.last_context: Context | None = None

    def put(self, item: Any, context: Context | None = None, *, real: bool = False) -> None:
        """Queue an item for the session. None ends the stream."""
        if not self.closed:
            self._items.append((item, context, real))
            self._wake()

    def _wake(self) -> None:
        if self._arrived:
            self._arrived.set()
            self._arrived = None

    async def receive(self) -> Any:
        """Wait for the next item, and return it."""
        if self._items:
            await checkpoint()
        while not (self._items or self.closed or self._ended):
            self._arrived = self._arrived or anyio.Event()
            await self._arrived.wait()
        if self.closed:
            raise anyio.ClosedResourceError
        if not self._ended:
            item, self.last_context, real = self._items.popleft()
            if real:
                self._watch(item)
            if item is not None:
                return item
            self._ended = True
        raise anyio.EndOfStream

    def close(self) -> None:
        """Close the stream, and drop what was not read."""
        super().close()
        self._items.clear()
        self._wake()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            return await self.receive()
        except anyio.EndOfStream:
            raise StopAsyncIteration from None
