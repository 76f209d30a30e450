"""A JSON-RPC message, and the call that it is matched as."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from msgspec import Struct

from softprobe_instrumentors.mcp.servers import Server
from softprobe_otel.http import HEADERS
from softprobe_otel.instrumentor import Call, Category, Episode

Id = int | str

CANCELLED = "notifications/cancelled"
INITIALIZED = "notifications/initialized"
LISTEN = "subscriptions/listen"
PROGRESS = "notifications/progress"
SUBSCRIPTION = "io.modelcontextprotocol/subscriptionId"

HANDSHAKES = frozenset({"initialize", "server/discover"})
LISTINGS = frozenset({"tools/list", "prompts/list", "resources/list", "resources/templates/list"})
REPEATABLE = HANDSHAKES | LISTINGS | {"ping"}
# What a server must have heard before a live call makes sense to it.
SETS_UP = frozenset(
    {"initialize", INITIALIZED, LISTEN, "logging/setLevel", "resources/subscribe", "resources/unsubscribe"}
)
_READ_ONLY = REPEATABLE | SETS_UP | {"resources/read", "prompts/get", "completion/complete"}
_VOLATILE_META = frozenset(
    {
        "progressToken",
        *HEADERS,
        *(f"fastmcp.{name}" for name in ("traceparent", "tracestate")),
        *(
            f"io.modelcontextprotocol/{name}"
            for name in ("clientCapabilities", "clientInfo", "logLevel", "protocolVersion")
        ),
    }
)


class Message(Struct, gc=False):
    """A JSON-RPC message.

    A request has an id and a method, a notification only a method, and an answer only an id.
    """

    id: Id | None
    method: str
    content: dict[str, Any]  # the params, the result or the error
    failed: bool = False

    def meta(self, name: str) -> Any:
        """Return a field of the message's `_meta`, or None."""
        meta = self.content.get("_meta")
        return meta.get(name) if isinstance(meta, dict) else None

    @property
    def target(self) -> str:
        """The tool, prompt or resource, as the last word of an operation."""
        if self.method.startswith("resources/") and "uri" in self.content:
            return f" {self.content['uri']}".partition("?")[0]
        return f" {self.content.get('name')}" if self.method in ("tools/call", "prompts/get") else ""


def normal_id(given: Any) -> Any:
    """Return a request id in the form that the SDK compares, in which "7" is 7."""
    if isinstance(given, str):
        return int(given) if given.isdecimal() and len(given) < 20 else given
    return given if isinstance(given, int) else None


def without_volatile_meta(content: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of a message's content without the `_meta` fields that differ from run to run."""
    content = dict(content)
    if isinstance(meta := content.get("_meta"), dict):
        content["_meta"] = {name: value for name, value in meta.items() if name not in _VOLATILE_META}
    if not content.get("_meta"):
        content.pop("_meta", None)
    return content


def call_for(episode: Episode, server: Server, message: Message, read_only_tools: Collection[str] = ()) -> Call:
    """Return the call that a client's message is matched as."""
    # The client describes itself in a handshake. Its version is no reason to record again.
    params = {} if message.method in HANDSHAKES else without_volatile_meta(message.content)
    name, request = server.identify(episode, params)
    read_only = message.method in _READ_ONLY or (
        message.method == "tools/call" and message.target[1:] in read_only_tools
    )
    operation = f"{name} {message.method}{message.target}"
    return Call(Category.MCP_CALL, operation, request, read_only=read_only, scope=name)


def read_only_marks(listing: dict[str, Any]) -> dict[str, bool]:
    """Return, for each tool of a listing, whether the server says that it changes nothing."""
    tools = listing.get("tools")
    return {
        str(tool.get("name")): isinstance(hints := tool.get("annotations"), dict) and hints.get("readOnlyHint") is True
        for tool in (tools if isinstance(tools, list) else ())
        if isinstance(tool, dict)
    }
