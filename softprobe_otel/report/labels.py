"""An entry in a few words."""

from __future__ import annotations

import msgspec

from softprobe_otel.conversation.trajectory import Trajectory
from softprobe_otel.tape.format import Category, Entry

_KINDS = {
    Category.TOOL_CALL: "tool",
    Category.MCP_CALL: "mcp",
    Category.HTTP_CLIENT: "http",
    Category.FILESYSTEM: "file",
    Category.CHILD_PROCESS: "command",
    Category.CLOCK: "clock",
    Category.RANDOM: "random",
    Category.USER_TURN: "user",
    Category.EVALUATION: "eval",
}
_LONGEST = 200


def label_of(trajectory: Trajectory, entry: Entry) -> tuple[str, str]:
    """Return an entry's kind and what it did. A model's turn is labelled by its answer, not its URL."""
    exchange = trajectory.exchanges.get(entry.sequence)
    if entry.category in (Category.TOOL_CALL, Category.MCP_CALL):
        return _KINDS[entry.category], entry.operation + _arguments(entry)
    if exchange is None or entry.category is not Category.HTTP_CLIENT:
        return _KINDS[entry.category], entry.operation
    if not exchange.is_turn:
        return "model", entry.operation
    answer = exchange.reply.messages[0]
    did = ", ".join(call.name for call in answer.tool_calls)
    did = f"calls {did}" if did else " ".join(answer.text[:_LONGEST].split()) or "(says nothing)"
    return "model", f"{exchange.model}: {did}" if exchange.model else did


def _arguments(entry: Entry) -> str:
    """Return a tool's arguments as text, if they are short enough to be stored in the entry itself."""
    request = msgspec.json.decode(entry.request.canonical or b"{}")
    match request:
        case {"args": [dict() as given]} | {"args": dict() as given} | {"params": {"arguments": dict() as given}}:
            words = [f"{name}={msgspec.json.encode(value).decode()}" for name, value in given.items()]
        case {"args": list() as values}:
            words = [msgspec.json.encode(value).decode() for value in values]
        case _:
            words = []
    return f"({', '.join(words)[:_LONGEST]})" if words else ""
