"""The real transport. Its process and its HTTP belong to the MCP calls, so no other instrumentor sees them."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import AsyncIterator, Callable, Iterator
from contextvars import Context, copy_context
from types import SimpleNamespace
from typing import Any

import anyio
from anyio.abc import TaskGroup

from softprobe_instrumentors.mcp import sdk
from softprobe_instrumentors.mcp.calls import Message, normal_id
from softprobe_instrumentors.mcp.inbox import Inbox
from softprobe_otel.episodes import Scope, running, scope

_NO_EPISODE = SimpleNamespace(is_open=False, accepts=lambda _: True)  # a connection may be opened between episodes


class TransportScope:
    """The scope of everything that a transport does. Tasks and threads that it starts inherit it."""

    is_open = True

    def __init__(self) -> None:
        self.outer: Scope | None = scope.get()

    @property
    def episode(self) -> Any:
        """The episode in which the transport was opened, or else one that is running."""
        return self.outer.episode if self.outer else next(iter(running), _NO_EPISODE)

    def __enter__(self) -> None:
        scope.set(self)

    def __exit__(self, *_: object) -> None:
        if scope.get() is self:  # not so when the garbage collector closes a generator, in another task
            scope.set(self.outer)

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Leave the scope while the program's own code runs."""
        self.__exit__()
        try:
            yield
        finally:
            self.outer = scope.get()
            self.__enter__()


def in_transport_scope() -> bool:
    """Return whether this code runs on behalf of a real MCP transport."""
    return isinstance(scope.get(), TransportScope)


def _outside_transport_scope(context: Context | None) -> Context | None:
    """Return a message's context without the transport's scope, since 2.x runs the program's callbacks in it."""
    if context is not None and isinstance(owner := context.get(scope), TransportScope):
        context = context.copy()
        context.run(scope.set, owner.outer)
    return context


class Transport:
    """A real transport: one call of `stdio_client`, `sse_client` or `streamable_http_client`."""

    def __init__(self, name: str, arguments: dict[str, Any]) -> None:
        self.arguments = arguments
        self.is_streamable = name == "streamable_http_client"
        self._open: Callable[[], contextlib.AbstractAsyncContextManager[Any]]

    @classmethod
    def called(cls, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Transport:
        """Return the transport for a call of one of those functions, without opening it."""
        bound = inspect.signature(function).bind(*args, **kwargs)
        transport = cls(function.__name__, bound.arguments)
        transport._open = lambda: contextlib.asynccontextmanager(function)(*bound.args, **bound.kwargs)
        return transport

    @contextlib.asynccontextmanager
    async def opened(self) -> AsyncIterator[tuple[Any, ...]]:
        """Open the real transport, and yield its streams."""
        owner = TransportScope()
        with owner:
            async with self._open() as ends:
                with owner.suspended():
                    yield ends


class Link:
    """Carries messages to the real server and back. In a replay it opens the transport for the first live message."""

    def __init__(self, transport: Transport, inbox: Inbox) -> None:
        self._transport = transport
        self._inbox = inbox
        self._ends: tuple[Any, ...] = ()
        self._set_up: list[Any] = []  # served from the tape, and not yet heard by the real server
        self._unwanted: dict[Any, anyio.Event] = {}  # their answers, which the program has had already
        self._opened: anyio.Event | None = None
        self._closed = anyio.Event()
        self._sending = anyio.Lock()
        self.tasks: TaskGroup

    @property
    def is_open(self) -> bool:
        """Whether the real transport has been opened."""
        return bool(self._ends)

    @property
    def session_id(self) -> Callable[[], str | None] | None:
        """The third thing that 1.x yields for streamable HTTP."""
        return self._ends[2] if len(self._ends) > 2 else None

    def attach(self, ends: tuple[Any, ...], tasks: TaskGroup) -> None:
        """Start reading from an open transport's streams."""
        self._ends = ends
        tasks.start_soon(self._pump)

    def remember(self, item: Any) -> None:
        """Keep a served set-up message, to send it first if the real server is ever needed."""
        self._set_up.append(item)

    async def send(self, item: Any) -> None:
        """Send a message to the real server, after opening the transport and setting the server up if need be."""
        if self._set_up or not self._ends or self._sending.locked():
            async with self._sending:
                await self._catch_up()
        await self._send(item)

    async def _send(self, item: Any) -> None:
        with TransportScope():  # 2.x posts in the sender's context
            await self._ends[1].send(item)

    async def _catch_up(self) -> None:
        if not self._ends:
            if self._opened is None:
                self._opened = anyio.Event()
                self.tasks.start_soon(self._hold_open, self._opened)
            await self._opened.wait()
        while self._set_up:
            item = self._set_up.pop(0)
            message = sdk.read(item)
            if message.id is not None:
                self._unwanted[normal_id(message.id)] = answered = anyio.Event()
            await self._send(item)
            if message.id is not None and not message.method.startswith("subscriptions/"):
                await answered.wait()

    async def _hold_open(self, opened: anyio.Event) -> None:
        with anyio.CancelScope() as holding:
            async with self._transport.opened() as ends, anyio.create_task_group() as tasks:
                holding.shield = True  # a server is shut down in its own way, not cancelled
                self.attach(ends, tasks)
                opened.set()
                await self._closed.wait()
                tasks.cancel_scope.cancel()

    async def _pump(self) -> None:
        stream = self._ends[0]
        with contextlib.closing(stream), contextlib.suppress(anyio.ClosedResourceError):
            async for item in stream:
                if not (self._unwanted and self._is_unwanted(item)):
                    self._inbox.put(item, _outside_transport_scope(getattr(stream, "last_context", None)), real=True)
        for answered in self._unwanted.values():
            answered.set()
        self._inbox.put(None, real=True)

    def _is_unwanted(self, item: Any) -> bool:
        message = Message(None, "", {}) if isinstance(item, Exception) else sdk.read(item)
        answered = None if message.method else self._unwanted.pop(normal_id(message.id), None)
        if answered:
            answered.set()
        return answered is not None

    def senders_context(self) -> Context | None:
        """Return the context in which the real transport would deliver a request's answer."""
        return copy_context() if self._transport.is_streamable else None

    def stop_sending(self) -> None:
        """Close the real write stream."""
        if self._ends:
            self._ends[1].close()

    def close(self) -> None:
        """Shut down a transport that this link opened."""
        self._closed.set()
