"""The SDK's messages as plain data and back. 1.x wraps each in a root model; 2.x does not."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any

from pydantic_core import to_jsonable_python

from softprobe_instrumentors.mcp.calls import Message


@functools.cache
def _sdk() -> tuple[Any, Any]:
    # Not at import: this module is loaded while mcp is itself half imported.
    return importlib.import_module("mcp.types"), importlib.import_module("mcp.shared.message").SessionMessage


def is_first_generation() -> bool:
    """Return whether the installed SDK is 1.x."""
    return isinstance(_sdk()[0].JSONRPCMessage, type)


def read(item: Any) -> Message:
    """Return the message in one of the SDK's session messages."""
    fields = vars(item.message)
    if "root" in fields:
        fields = vars(fields["root"])
    if "method" in fields:
        return Message(fields.get("id"), fields["method"], to_jsonable_python(fields["params"] or {}))
    if "error" in fields:
        return Message(fields["id"], "", fields["error"].model_dump(mode="json", exclude_unset=True), failed=True)
    return Message(fields["id"], "", fields["result"])


def build(message: Message, metadata: Any = None) -> Any:
    """Return the SDK's session message for a message."""
    types, session_message = _sdk()
    fields: dict[str, Any] = {} if message.id is None else {"id": message.id}
    if message.method:
        kind = types.JSONRPCNotification if message.id is None else types.JSONRPCRequest
        fields["method"] = message.method
        if message.content:
            fields["params"] = message.content
    else:
        kind = types.JSONRPCError if message.failed else types.JSONRPCResponse
        fields["error" if message.failed else "result"] = message.content
    built = kind(jsonrpc="2.0", **fields)
    return session_message(types.JSONRPCMessage(built) if is_first_generation() else built, metadata)


def failure_of(item: Any) -> tuple[type, Exception | None] | None:
    """Return the class and cause that a 2.x transport wants an error to be raised with, or None."""
    kind = getattr(item.metadata, "error_type", None)
    return (kind, item.metadata.cause) if kind else None


def failure_metadata(kind: type | None, cause: BaseException | None) -> Any:
    """Return the metadata with which a 2.x session raises an error as `kind`, or None."""
    module: Any = sys.modules.get("mcp.shared._error_metadata")
    if module is None or kind is None or not issubclass(kind, module.MCPError):
        return None
    return module.ErrorMetadata(error_type=kind, cause=cause)
