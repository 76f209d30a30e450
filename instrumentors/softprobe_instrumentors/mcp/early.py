"""Takes over a connection that was opened before the patches went on, as by a fixture that several tests share.

Its session is already waiting on the transport's own stream, so the streams cannot be replaced. They are spliced.
"""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Collection
from contextvars import copy_context
from types import AsyncGeneratorType, CodeType
from typing import Any

import anyio

from softprobe_instrumentors.mcp.connection import Connection, Writer
from softprobe_instrumentors.mcp.inbox import Inbox
from softprobe_instrumentors.mcp.link import Transport, TransportScope


class EarlyTransports:
    """Finds the transports that were opened before the patches went on."""

    def __init__(self, functions: Collection[CodeType]) -> None:
        self._functions = functions

    @functools.cached_property
    def _open(self) -> list[tuple[str, dict[str, Any]]]:
        """Nothing leads from a stream to its transport, so the heap is searched, once."""
        generators = (found for found in gc.get_objects() if type(found) is AsyncGeneratorType)
        return [
            (one.ag_code.co_name, dict(one.ag_frame.f_locals))
            for one in generators
            if one.ag_code in self._functions and one.ag_frame
        ]

    def take_over(self, write_stream: Any) -> Writer | None:
        """Splice a connection into the transport that made a stream, and return the stream to use instead.

        Returns None if no transport made it: the server is then in this process, and part of the program.
        """
        for name, variables in self._open:
            if variables.get("write_stream") is write_stream:
                return _splice(name, variables)
        return None


def _splice(name: str, variables: dict[str, Any]) -> Writer:
    sender = variables["read_stream_writer"]
    with_context = hasattr(sender, "_inner")  # 2.x over HTTP sends each message in a pair with its context
    sender = sender._inner if with_context else sender
    to_session: Any
    to_session, from_server = anyio.create_memory_object_stream[Any]()
    sender._state, to_session._state = to_session._state, sender._state
    connection = Connection(Transport(name, variables))
    ends = (type(variables["read_stream"])(from_server) if with_context else from_server, variables["write_stream"])
    inbox, writer = connection.take_over(ends, variables["tg"])

    async def forward(inbox: Inbox) -> None:
        with to_session, contextlib.closing(connection), contextlib.suppress(anyio.BrokenResourceError):
            async for item in inbox:
                await to_session.send((inbox.last_context or copy_context(), item) if with_context else item)

    variables["tg"].start_soon(forward, inbox)
    if "client" in variables:
        _own_requests(variables["client"], variables.get("endpoint_url") or variables["url"])
    return writer


def _own_requests(client: Any, url: str) -> None:
    """The transport's tasks have begun, and can no longer inherit an owner. The program may share the client."""
    send = client.send

    async def owned_send(request: Any, **options: Any) -> Any:
        with TransportScope() if request.url == url else contextlib.nullcontext():
            return await send(request, **options)

    client.send = owned_send
