"""A dependency span's name, kind and standard attributes, by the semantic conventions of its kind."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
from opentelemetry.trace import SpanKind

from softprobe_otel._util.ports import DEFAULT_PORTS
from softprobe_otel.episodes.calls import Answer, Call
from softprobe_otel.tape import span_names
from softprobe_otel.tape.format import Category
from softprobe_otel.tracing.delayed_spans import may_hold_secret
from softprobe_otel.tracing.spans import PendingSpan

HTTP_MARKS = ("http.request.method", "http.method")
_REQUEST = re.compile(r"(\S+) ((\w+)://(?:\[([^\]]*)\]|([^/:]*))(?::(\d+))?.*)", re.DOTALL)
_PROGRAM = re.compile(r"""\A(?:\w+=(?:"[^"]*"|'[^']*'|[^\s"'])*\s+)*[\s"'(]*([^\s"'();|&=]*)""")  # after any NAME=value
_METHODS = {"CONNECT", "DELETE", "GET", "HEAD", "OPTIONS", "PATCH", "POST", "PUT", "QUERY", "TRACE"}
_MCP_METHOD = re.compile(r"[a-z]+/[a-zA-Z/_]+|initialize|ping")
_MCP_TARGETS = {"tools/call": "gen_ai.tool.name", "prompts/get": "gen_ai.prompt.name"}


class Convention(NamedTuple):
    """The span name, kind and attributes that the semantic conventions give an operation."""

    name: str
    attributes: Mapping[str, Any]
    kind: SpanKind = SpanKind.INTERNAL
    marks: tuple[str, ...] = ()  # a CLIENT span with one of these attributes already stands for the call
    may_hold_secret: bool = False


@functools.lru_cache(maxsize=1024)
def convention_for(category: str, operation: str) -> Convention:
    """Return the convention for a call's category and operation."""
    if category == Category.TOOL_CALL:
        attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": operation}
        return Convention(f"execute_tool {operation}", attributes)
    if category == Category.HTTP_CLIENT and (request := _REQUEST.fullmatch(operation)):
        convention = _http(request)
    elif category == Category.MCP_CALL:
        convention = _mcp(operation)
    elif category == Category.CHILD_PROCESS:
        program = os.path.basename(_PROGRAM.findall(operation)[0]).strip("<>")  # <python> stands for a path
        # A command's arguments are payload, as a tool's are.
        return Convention(program, {"process.executable.name": program, span_names.OPERATION: program}, SpanKind.CLIENT)
    elif category == Category.FILESYSTEM:
        return Convention("file", {}, may_hold_secret=True)  # its path is in the request
    else:
        convention = Convention(operation, {})
    return convention._replace(may_hold_secret=may_hold_secret(operation))


def _http(request: re.Match[str]) -> Convention:
    method, url, scheme, bracketed, host, port = request.groups()
    attributes = {
        "http.request.method": method,
        "url.full": url,  # with no query, which is payload
        "server.address": bracketed or host,
        "server.port": int(port or DEFAULT_PORTS.get(scheme, 80)),
    }
    if method not in _METHODS:
        attributes |= {"http.request.method": "_OTHER", "http.request.method_original": method}
    name = method if method in _METHODS else "HTTP"
    return Convention(name, attributes, SpanKind.CLIENT, HTTP_MARKS)


def _mcp(operation: str) -> Convention:
    words = operation.split()
    at = next((at for at, word in enumerate(words) if at and _MCP_METHOD.fullmatch(word)), None)  # after the server
    if at is None:  # wrap_mcp_call, whose operation is the program's own
        return Convention(operation, {})
    method, target = words[at], " ".join(words[at + 1 :])
    name, attributes = method, {"mcp.method.name": method}
    if target and method in _MCP_TARGETS:
        name, attributes[_MCP_TARGETS[method]] = f"{method} {target}", target
    if method == "tools/call":
        attributes["gen_ai.operation.name"] = "execute_tool"
    return Convention(name, attributes, SpanKind.CLIENT, ("mcp.method.name",))


def is_wrapper(call: Call) -> bool:
    """Return whether the program named the call itself, as with `wrap_http`.

    It may then hold any number of requests.
    """
    return "args" in call.request


def describe_answer(pending: PendingSpan, category: Category, answer: Answer) -> None:
    """Add to a span how its call ended."""
    head = answer.head or {}
    if answer.error is not None:
        pending.fail(answer.runtime_type)
    if answer.end != "complete":
        pending.attributes[span_names.END] = answer.end
    if category is Category.HTTP_CLIENT:
        if status := head.get("status"):
            describe_status(pending, status)
            pending.attributes["network.protocol.version"] = str(head.get("version", "")).removeprefix("HTTP/")
        if isinstance(failure := head.get("failure"), dict):
            pending.fail(str(failure.get("kind")))
    elif category is Category.CHILD_PROCESS and isinstance(status := head.get("returncode"), int):
        pending.attributes["process.exit.code"] = status
        if status:
            pending.fail(str(status))
    elif "mcp.method.name" in pending.attributes:
        _describe_mcp_answer(pending, answer)


def _describe_mcp_answer(pending: PendingSpan, answer: Answer) -> None:
    body = answer.body if isinstance(answer.body, bytes) else b""
    content = msgspec.json.decode(body) if answer.runtime_type == "error" and body else {}
    if code := content.get("code"):
        pending.attributes["rpc.response.status_code"] = str(code)
    if answer.runtime_type in ("error", "disconnected"):
        pending.fail(str(code or answer.runtime_type))
    elif b'"isError":true' in body and msgspec.json.decode(body).get("isError"):
        pending.fail("tool_error")


def describe_status(pending: PendingSpan, status: int) -> None:
    """Add an HTTP status to a span, and mark the span as failed from 400 on."""
    pending.attributes["http.response.status_code"] = status
    if isinstance(status, int) and status >= 400:
        pending.fail(str(status))
