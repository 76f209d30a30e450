"""What a server does apart from answering, as a tape holds it.

An event during a request is attached to that request's entry. One between requests is an entry of its own, a *push*,
which names the request that it followed by that request's *mark*. The client's answer to a request from the server is
an entry too, so that it is matched like any other.
"""

from __future__ import annotations

from typing import Any, Literal

import msgspec
from msgspec import Struct

from softprobe_instrumentors.mcp.calls import Message, without_volatile_meta
from softprobe_otel.instrumentor import Call, Category

PUSH, REPLY, CONNECT = "push", "reply", "connect"  # the runtime types of entries that are no request of the client's


class Event(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """Something that the server or the transport did, other than answer the current request."""

    kind: Literal["notification", "request", "replied", "result", "error", "unreadable", "disconnected", "crashed"]
    method: str = ""
    content: dict[str, Any] = {}
    label: str = ""  # of the server's request that this is, follows or cancels
    subscription: int | None = None  # which of the connection's subscriptions it belongs to
    errors: list[Any] = []  # exceptions, as `dump_exception` encodes them
    error_type: str = ""
    on_exit: bool = False  # the transport raised only as the program left it


encode = msgspec.json.encode
decode_event = msgspec.json.Decoder(Event).decode
decode_events = msgspec.json.Decoder(list[Event]).decode


class Origin(Struct, gc=False):
    """The call that events are tied to."""

    mark: str
    server: str
    target: str = ""
    call_site: str | None = None

    def _call(self, method: str, request: dict[str, Any]) -> Call:
        operation = f"{self.server} {method}{self.target}"
        return Call(Category.MCP_CALL, operation, request, self.call_site, read_only=True, scope=self.server)

    def push(self, position: int, method: str) -> Call:
        """Return the call for the event at this position after the origin's answer."""
        return self._call(f"{PUSH} {method}", {"after": self.mark, "position": position})

    def reply(self, label: str, method: str, reply: Message) -> Call:
        """Return the call for the client's reply to a request from the server."""
        content = without_volatile_meta(reply.content)
        return self._call(method, {"reply_to": label, "params": {"error": content} if reply.failed else content})
