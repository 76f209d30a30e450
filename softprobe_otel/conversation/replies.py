"""Puts a model's answer together, streamed or not. The API is known by the shape, as gateways mix paths and shapes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from softprobe_otel.conversation.events import Document
from softprobe_otel.conversation.messages import MISSHAPEN, Message, read_message
from softprobe_otel.errors import UsageError
from softprobe_otel.tape.fields import parse_path

# Each alternative in the API's own form of a message, and why the model stopped.
Assembled = tuple[list[Any], Any]


class Reply(Struct):
    """A model's whole answer to one request."""

    messages: list[Message]  # several if alternatives were asked for; none if this is no answer that we know
    stop_reason: str | None = None
    error: str | None = None


def read_reply(documents: list[Document]) -> Reply:
    """Assemble a reply from a response's documents, which are modified in the process."""
    error = _error_in(documents[-1]) if documents else None
    assemble = next(filter(None, map(_assembler, documents)), None)
    try:
        raw, stop = assemble(documents) if assemble else ([], None)
    except (*MISSHAPEN, UsageError):
        raw, stop = [], None
    return Reply([read_message(message, "assistant") for message in raw], str(stop) if stop else None, error)


def _error_in(document: Document) -> str | None:
    inner = document.get("response")
    error = (inner if type(inner) is dict else document).get("error")
    if document.get("type") == "error":
        error = error or document
    elif len(document) == 1 and (name := next(iter(document))).endswith("Exception"):
        error = document[name]
    return str(error.get("message", error) if type(error) is dict else error) if error else None


def _assembler(document: Document) -> Callable[[list[Document]], Assembled] | None:
    if "choices" in document:
        return _openai_chat
    kind = str(document.get("type"))
    if kind in ("message", "message_start"):
        return _anthropic
    if kind.startswith("response.") or type(document.get("output")) is list:
        return _openai_responses
    if "candidates" in document or "promptFeedback" in document:
        return _gemini
    if "messageStart" in document or "contentBlockDelta" in document or "output" in document:
        return _bedrock
    if "done" in document:
        return _ollama
    return None if _PLAIN_TEXT.isdisjoint(document) else _plain_text


def _grow(whole: Document, piece: Document) -> None:
    """Merge a streamed piece into the whole. Texts and lists are appended to."""
    for key, value in piece.items():
        known = whole.get(key)
        if known is None or key in ("role", "type", "id"):
            whole[key] = value or known
        elif type(value) is dict:
            _grow(known, value)
        elif type(value) in (str, list):
            whole[key] = known + value


def _openai_chat(documents: list[Document]) -> Assembled:
    messages: dict[int, Document] = {}
    open_calls: dict[tuple[int, Any], Document] = {}
    stop = None
    for document in documents:
        for choice in document.get("choices") or ():
            number = choice.get("index") or 0
            stop = stop if number else choice.get("finish_reason") or stop
            if (delta := choice.get("delta")) is None and "message" in choice:
                messages[number] = choice["message"]
                continue
            message = messages.setdefault(number, {})
            for piece in (delta and delta.pop("tool_calls", None)) or ():
                call = open_calls.get(slot := (number, piece.pop("index", None)))
                # Some compatible servers give every call the same index, or none.
                if call is None or piece.get("id") not in (None, "", call.get("id")):
                    call = open_calls[slot] = {}
                    message.setdefault("tool_calls", []).append(call)
                _grow(call, piece)
            _grow(message, {"content": choice.get("text")} if delta is None else delta)
    return [messages[number] for number in sorted(messages)], stop


_RESPONSES_DELTAS = {
    "response.output_text.delta": "content",
    "response.refusal.delta": "content",
    "response.reasoning_text.delta": "content",
    "response.reasoning_summary_text.delta": "summary",
    "response.function_call_arguments.delta": "arguments",
    "response.mcp_call_arguments.delta": "arguments",
    "response.custom_tool_call_input.delta": "input",
    "response.code_interpreter_call_code.delta": "code",
}


def _openai_responses(documents: list[Document]) -> Assembled:
    items: dict[int, Document] = {}
    response: Document = {}
    for document in documents:
        kind = document.get("type", "")
        if field := _RESPONSES_DELTAS.get(kind):
            item = items.setdefault(document.get("output_index", 0), {"type": "message"})
            item[field] = (item[field] if type(item.get(field)) is str else "") + document["delta"]
        elif kind.startswith("response.output_item."):
            items[document.get("output_index", 0)] = document["item"]
        elif "response" in document or "output" in document:
            response = document.get("response", document)
    status = response.get("status")
    stop = (response.get("incomplete_details") or {}).get("reason") or (status != "in_progress" and status)
    return [{"content": response.get("output") or list(items.values())}], stop


def _anthropic(documents: list[Document]) -> Assembled:
    blocks: dict[int, Document] = {}
    stop = None
    for document in documents:
        match document.get("type"):
            case "message" | "message_start":
                message = document.get("message", document)
                blocks, stop = dict(enumerate(message.get("content") or ())), message.get("stop_reason")
            case "content_block_start":
                blocks[document["index"]] = document["content_block"]
            case "content_block_delta":
                delta = document["delta"]
                del delta["type"]
                _grow(blocks[document["index"]], delta)
            case "message_delta":
                stop = document["delta"].get("stop_reason")
    for block in blocks.values():
        if streamed := block.pop("partial_json", None):
            block["input"] = streamed
    return [{"content": list(blocks.values())}], stop


def _gemini(documents: list[Document]) -> Assembled:
    candidates: dict[int, list[Document]] = {}
    stop = None
    for document in documents:
        stop = document.get("promptFeedback", {}).get("blockReason", stop)
        for candidate in document.get("candidates", ()):
            number = candidate.get("index", 0)
            stop = stop if number else candidate.get("finishReason", stop)
            parts = candidates.setdefault(number, [])
            for part in candidate.get("content", {}).get("parts", ()):
                if (call := part.get("functionCall")) is None or call.get("name"):
                    parts.append(part)
                for piece in call.get("partialArgs", ()) if call else ():
                    _add_argument(parts[-1]["functionCall"].setdefault("args", {}), piece)
    return [{"parts": candidates[number]} for number in sorted(candidates)] or [{}], stop


def _add_argument(node: Any, piece: Document) -> None:
    """Add a streamed argument, which Vertex AI sends as a value at a JSON path."""
    path = parse_path(piece["jsonPath"])
    for step, following in zip(path, [*path[1:], None], strict=True):
        key: Any = int(step) if type(node) is list else step
        if type(node) is list and key == len(node):
            node.append(None)
        known = node[key] if type(node) is list else node.get(key)
        if following is not None:
            node[key] = known if known is not None else [] if f"[{following}]" in piece["jsonPath"] else {}
        elif "stringValue" in piece:
            node[key] = (known or "") + piece["stringValue"]
        else:
            node[key] = piece.get("numberValue", piece.get("boolValue"))
        node = node[key]


def _bedrock(documents: list[Document]) -> Assembled:
    if "output" in documents[0]:
        return [documents[0]["output"]["message"]], documents[0].get("stopReason")
    blocks: dict[int, Document] = {}
    stop = None
    for document in documents:
        if event := document.get("contentBlockStart") or document.get("contentBlockDelta"):
            piece = event.get("start") or event.get("delta") or {}
            if "reasoningContent" in piece:
                piece = {"reasoningContent": {"reasoningText": piece["reasoningContent"]}}
            _grow(blocks.setdefault(event["contentBlockIndex"], {}), piece)
        stop = document.get("messageStop", {}).get("stopReason", stop)
    return [{"content": list(blocks.values())}], stop


def _ollama(documents: list[Document]) -> Assembled:
    message: Document = {}
    for document in documents:
        generated = {"content": document.get("response"), "thinking": document.get("thinking")}
        _grow(message, document.get("message") or generated)
    return [message], documents[-1].get("done_reason")


_PLAIN_TEXT = frozenset({"completion", "generation", "outputText"})


def _plain_text(documents: list[Document]) -> Assembled:
    """Assemble the answer of a completion API that has no messages."""
    text = "".join(document[key] or "" for document in documents for key in _PLAIN_TEXT & document.keys())
    return [text], documents[-1].get("stop_reason")
