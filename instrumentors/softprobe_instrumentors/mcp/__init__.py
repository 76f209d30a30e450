"""MCP clients: mcp 1.x and 2.x, and all that is built on them, over stdio, streamable HTTP and SSE.

It replaces the pair of streams that a transport yields. A patch on the session would come after the server's start.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from types import CodeType
from typing import Any

from softprobe_otel.instrumentor import Instrumentor, require

_TRANSPORTS = {
    "mcp.client.stdio": "stdio_client",
    "mcp.client.sse": "sse_client",
    "mcp.client.streamable_http": "streamable_http_client",
}
_transports: set[CodeType] = set()


class McpInstrumentor(Instrumentor):
    """Records and replays the messages between an MCP client session and its server."""

    def patchers(self) -> Mapping[str, Callable[[Any], None]]:
        """Return the patchers for the SDK's session and its three transports."""
        return {"mcp.client.session": self._patch} | dict.fromkeys(_TRANSPORTS, _note_transport)

    def _patch(self, session: Any) -> None:
        from softprobe_instrumentors.mcp import early, patches

        # Libraries bind the transports' names early, and mcp.Client calls one as it is made, which may be before the
        # episode. Whatever was bound or called when, it still has to be entered.
        self.wrap(contextlib._AsyncGeneratorContextManager, "__aenter__", functools.partial(patches.enter, _transports))
        request = functools.partial(patches.request, early.EarlyTransports(_transports))
        if hasattr(session, "JSONRPCDispatcher"):
            sender, method = session.JSONRPCDispatcher, "send_raw_request"
        else:
            sender, method = session.BaseSession, "send_request"
        require(sender, "_write_stream")
        self.wrap(sender, method, request)


def _note_transport(module: Any) -> None:
    _transports.add(inspect.unwrap(getattr(module, _TRANSPORTS[module.__name__])).__code__)
