"""The two patches: on entering a transport, and around a session's wait for an answer."""

from __future__ import annotations

from collections.abc import Collection
from types import CodeType
from typing import Any

from softprobe_instrumentors.mcp.connection import Writer, awaited, connect
from softprobe_instrumentors.mcp.early import EarlyTransports
from softprobe_instrumentors.mcp.link import Transport, in_transport_scope
from softprobe_otel.instrumentor import current_episode


def enter(transports: Collection[CodeType], wrapped: Any, manager: Any, args: Any, kwargs: Any) -> Any:
    """Wrap `__aenter__` of a generator's context manager, to put a connection in place of an MCP transport."""
    if manager is not None and getattr(manager.gen, "ag_code", None) in transports and not in_transport_scope():
        manager.gen = connect(Transport.called(manager.func, manager.args, manager.kwds))
    return wrapped(*args, **kwargs)


def request(early: EarlyTransports, wrapped: Any, session: Any, args: Any, kwargs: Any) -> Any:
    """Wrap a session's request, taking its transport over first if that is older than the patches."""
    stream = session._write_stream
    if not isinstance(stream, Writer):
        if current_episode() is None or (stream := early.take_over(stream)) is None:
            return wrapped(*args, **kwargs)
        session._write_stream = stream
    return _watch(stream, wrapped, args, kwargs)


async def _watch(writer: Writer, wrapped: Any, args: Any, kwargs: Any) -> Any:
    """The streams do not show that a caller gave up: 1.x never says so, nor does 2.x for a handshake."""
    sent: list[Any] = []
    token = awaited.set(sent)
    try:
        return await wrapped(*args, **kwargs)
    except Exception:
        if sent and (miss := writer.connection.player.misses.pop(sent[0], None)):
            raise miss from None
        raise
    finally:
        if sent:
            writer.connection.give_up(sent[0])
        if awaited.get() is sent:  # not so when the garbage collector closes this coroutine
            awaited.reset(token)
