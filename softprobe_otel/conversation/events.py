"""Splits a model's answer into JSON documents, however it was framed."""

from __future__ import annotations

import base64
import contextlib
import re
import struct
from collections.abc import Iterator
from typing import Any

import msgspec

Document = dict[str, Any]

_MALFORMED = (ValueError, RecursionError)
_DATA_LINE = re.compile(rb"\ndata: ?(\{[^\n]*)")
_PRELUDE = struct.Struct("!III")  # an AWS frame's length, its headers' length, and a checksum
_FRAME_NAME = re.compile(rb":(?:event|exception)-type\x07\x00(.)", re.DOTALL)
_decode = msgspec.json.Decoder().decode


def objects(*values: Any) -> list[Document]:
    """Return those of the values that are JSON objects."""
    return [value for value in values if isinstance(value, dict)]


def documents_in(body: bytes) -> list[Document]:
    """Return the JSON objects in a response body, which may be cut short.

    It may be one document, an array, server-sent events, JSON lines or an AWS event stream.
    """
    if body[:1] == b"\0":
        return objects(*_aws_events(body))
    body = body.removeprefix(b"\xef\xbb\xbf").lstrip()
    if body[:1] not in (b"{", b"["):
        return _server_sent(body)
    try:
        whole = _decode(body)
    except _MALFORMED:
        return _each(body.splitlines()) if body[:1] == b"{" else _unfinished_array(body)
    return objects(*whole) if isinstance(whole, list) else [whole]


def _each(pieces: list[bytes]) -> list[Document]:
    found: list[Document] = []
    for piece in pieces:
        with contextlib.suppress(*_MALFORMED):
            found += objects(_decode(piece))
    return found


def _server_sent(body: bytes) -> list[Document]:
    with contextlib.suppress(*_MALFORMED):  # nearly always, each event is one whole line
        if lines := _DATA_LINE.findall(b"\n" + body):
            return objects(*_decode(b"[%b]" % b",".join(lines)))
    events = b"\n".join(body.splitlines()).split(b"\n\n")
    return _each([b"\n".join(line[5:] for line in event.split(b"\n") if line[:5] == b"data:") for event in events])


def _unfinished_array(body: bytes) -> list[Document]:
    import json

    text, found, take = body.decode(errors="replace"), [], json.JSONDecoder().raw_decode
    with contextlib.suppress(*_MALFORMED):
        end = 0
        while True:
            document, end = take(text, text.index("{", end))
            found.append(json.dumps(document).encode())
    return _each(found)


def _aws_events(body: bytes) -> Iterator[Any]:
    """Yield each event as `{event type: payload}`. InvokeModel wraps the model's own, which are unwrapped."""
    at = 0
    while at + _PRELUDE.size <= len(body):
        length, headers_length, _ = _PRELUDE.unpack_from(body, at)
        payload_at = at + _PRELUDE.size + headers_length
        if not payload_at + 4 <= at + length <= len(body):
            return
        named = _FRAME_NAME.search(body, at, payload_at)
        name = body[named.end() : named.end() + named[1][0]].decode(errors="replace") if named else ""
        with contextlib.suppress(*_MALFORMED, KeyError, TypeError):
            payload = _decode(body[payload_at : at + length - 4])
            yield _decode(base64.b64decode(payload["bytes"])) if name == "chunk" else {name: payload}
        at += length
