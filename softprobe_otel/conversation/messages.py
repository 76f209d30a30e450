"""One form for a message, whichever API it came from."""

from __future__ import annotations

import contextlib
from typing import Any

import msgspec
from msgspec import Struct

from softprobe_otel.conversation.events import Document

# What reading a document of an unexpected shape can raise.
MISSHAPEN = (AttributeError, LookupError, TypeError, ValueError, RecursionError)
# Made afresh for each answer, and sent back with the history; or only a hint to a cache.
_FLEETING = frozenset(
    "id call_id tool_call_id tool_use_id toolUseId signature thoughtSignature thought_signature encrypted_content "  # noqa: SIM905
    "cache_control".split()
)
_USERS_OWN = frozenset({"input", "args", "arguments", "response", "json"})
_ROLES = {"model": "assistant", "function": "tool"}


class ToolCall(Struct, omit_defaults=True):
    """A model's request to use a tool."""

    name: str
    arguments: Any  # parsed; the text itself if the model did not write JSON
    id: str = ""
    result: str | None = None  # what the model was told came of it, if it was told


class ToolResult(Struct, omit_defaults=True, gc=False):
    """What a model was told that a tool returned."""

    text: str
    id: str = ""
    name: str = ""


class Message(Struct, omit_defaults=True):
    """One message of a conversation, in the same form for every API."""

    role: str
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = []
    tool_results: list[ToolResult] = []
    other: list[Any] = []  # images, files and parts of unknown kinds, in the API's own form


def without_ids(node: Any) -> Any:
    """Return a copy without ids and signatures, which no two runs share. A tool's own data stays whole."""
    if type(node) is dict:
        return {
            key: value if type(value) is str or key in _USERS_OWN else without_ids(value)
            for key, value in node.items()
            if key not in _FLEETING
        }
    return [without_ids(item) for item in node] if type(node) is list else node


def is_from_model(raw: Document) -> bool:
    """Return whether a message, in its API's own form, was written by the model."""
    if "role" in raw:
        return raw["role"] in ("assistant", "model")
    return str(raw.get("type")).endswith(("_call", "reasoning"))


def read_message(raw: Any, role: str = "user") -> Message:
    """Read a message, an item of OpenAI's Responses API, a list of parts or a string."""
    try:
        return _read(raw, role)
    except MISSHAPEN:
        return Message(role, other=[raw])


def _read(raw: Any, role: str) -> Message:
    if type(raw) is not dict:
        raw = {"content": raw}
    elif "role" not in raw and "type" in raw:
        raw = {"role": "assistant" if is_from_model(raw) else role, "content": [raw]}
    role = _text(raw.get("role")) or role
    message = Message(_ROLES.get(role, role))
    _add(message, raw.get("content", raw.get("parts")))
    if message.role == "tool" and not message.tool_results:
        name = _text(raw.get("name") or raw.get("tool_name"))
        message.tool_results.append(ToolResult(message.text, _text(raw.get("tool_call_id")), name))
        message.text = ""
    elif message.tool_results and not (message.text or message.tool_calls):
        message.role = "tool"
    message.text += _text(raw.get("refusal"))
    message.reasoning += _text(raw.get("reasoning_content") or raw.get("reasoning") or raw.get("thinking"))
    for call in raw.get("tool_calls") or ():
        _add_call(message, call.get("function") or call["custom"], call.get("id"))
    if call := raw.get("function_call"):
        _add_call(message, call, None)
    if audio := raw.get("audio"):
        message.text += _text(audio.get("transcript"))
    message.other += [{"type": "image", "image": image} for image in raw.get("images") or ()]
    return message


def _text(value: Any) -> str:
    return value if type(value) is str else "" if value is None else msgspec.json.encode(value).decode()


def _add(message: Message, content: Any) -> None:
    for part in content if type(content) is list else (content,):
        if type(part) is not dict:
            message.text += _text(part)
        elif "type" in part:
            _add_typed(message, part, part["type"])
        else:
            _add_keyed(message, part)


def _add_typed(message: Message, part: Document, kind: str) -> None:
    """Add a part whose kind is in `type`, as with OpenAI and Anthropic."""
    call_id = part.get("call_id") or part.get("tool_use_id") or part.get("id")
    if kind.endswith("text") or kind == "refusal":
        message.text += _text(part.get("text", part.get("refusal")))
    elif kind == "message":
        _add(message, part.get("content"))
    elif kind in ("thinking", "reasoning"):
        message.reasoning += _flat(part.get("thinking") or part.get("summary") or part.get("content"))
    elif kind.endswith(("tool_use", "_call")):
        _add_call(message, {"name": kind.removesuffix("_call")} | part, call_id)
        if "output" in part or "result" in part:  # the provider ran it
            message.tool_calls[-1].result = _text(part.get("output", part.get("result")))
    elif kind.endswith(("tool_result", "_call_output")):
        message.tool_results.append(ToolResult(_flat(part.get("content", part.get("output"))), _text(call_id)))
    elif kind != "redacted_thinking":
        message.other.append(part)


def _add_keyed(message: Message, part: Document) -> None:
    """Add a part whose kind is its key, as with Gemini and Bedrock."""
    if "text" in part and part.get("thought"):
        message.reasoning += _text(part["text"])
    elif "text" in part or "json" in part:
        message.text += _text(part.get("text", part.get("json")))
    elif call := part.get("toolUse") or part.get("functionCall") or part.get("function_call"):
        _add_call(message, call, call.get("toolUseId") or call.get("id"))
    elif result := part.get("toolResult"):
        message.tool_results.append(ToolResult(_flat(result.get("content")), _text(result.get("toolUseId"))))
    elif result := part.get("functionResponse") or part.get("function_response"):
        message.tool_results.append(ToolResult(*(_text(result.get(key)) for key in ("response", "id", "name"))))
    elif "reasoningContent" in part:
        message.reasoning += _text(part["reasoningContent"].get("reasoningText", {}).get("text"))
    elif "citationsContent" in part:
        _add(message, part["citationsContent"].get("content"))
    elif part.keys() - _FLEETING - {"cachePoint"}:
        message.other.append(part)


def _add_call(message: Message, call: Document, call_id: Any) -> None:
    names = ("arguments", "input", "args", "action", "operation", "queries", "code")
    arguments = next((call[key] for key in names if call.get(key) is not None), "")
    if type(arguments) is str:
        with contextlib.suppress(ValueError):
            arguments = msgspec.json.decode(arguments or "{}")
    message.tool_calls.append(ToolCall(_text(call.get("name")), arguments, _text(call_id)))


def _flat(content: Any) -> str:
    if type(content) is str:
        return content
    inner = Message("")
    _add(inner, content)
    return inner.text + (_text(inner.other) if inner.other else "")
