"""An entry with its payloads read, for people and for `--json`."""

from __future__ import annotations

import base64
import codecs
from typing import Any

import msgspec

from softprobe_otel.tape.format import FILE_FACT, Entry, Payload
from softprobe_otel.tape.inspection import SHOWN_LIMIT, plain_bytes
from softprobe_otel.tape.store import size_of
from softprobe_otel.tape.tape import Tape


def outcome_of(entry: Entry) -> str:
    """Return a few words on how a call ended."""
    response, head = entry.response, entry.response.facts()
    failure = head.get("failure")
    words = [str(head["status"])] if isinstance(head.get("status"), int) else []
    if isinstance(code := head.get("returncode"), int):
        words.append(f"exit {code}" if code >= 0 else f"signal {-code}")
    if isinstance(failure, dict):
        words.append(f"failed: {failure.get('kind')}")
    elif response.error:
        words.append(f"raised {response.runtime_type}")
    elif not words and response.end == "complete":
        words.append(response.runtime_type.removeprefix(FILE_FACT))
    if response.end != "complete":
        words.append(response.end)
    return " ".join(words)


def has_failed(entry: Entry) -> bool:
    """Return whether a call ended with an exception, an error status or an exit code other than 0."""
    head, response = entry.response.facts(), entry.response
    if isinstance(status := head.get("status"), int) and status >= 400:
        return True
    return bool(response.error or head.get("returncode") or head.get("errno") or response.runtime_type == "error")


def response_size(entry: Entry) -> int:
    """Return the size of an entry's response body in bytes."""
    return size_of(entry.response.body) if entry.response.body else 0


def in_full(tape: Tape, entry: Entry) -> dict[str, Any]:
    """Return the entry with its request as JSON and its payloads decompressed."""
    full: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(entry))
    digest = entry.request.canonical_digest
    full["request"] = {"canonical_digest": digest, "canonical": msgspec.json.decode(tape.canonical_request(entry))}
    response = entry.response
    full["response"].pop("decoded", None)
    if response.body:
        full["response"]["body"] = _readable(tape, response.body, response.coding)
    if response.error:
        full["response"]["error"] = _readable(tape, response.error)
    if response.attachments:
        full["response"]["attachments"] = {name: _readable(tape, data) for name, data in response.attachments.items()}
    return full


def _readable(tape: Tape, payload: Payload, coding: str = "") -> dict[str, Any]:
    data = plain_bytes(tape, payload, coding)
    cut = {"truncated": True, "payload_ref": payload.payload_ref} if len(data) > SHOWN_LIMIT else {}
    try:
        return {"text": codecs.getincrementaldecoder("utf-8")().decode(data[:SHOWN_LIMIT], final=not cut), **cut}
    except UnicodeDecodeError:
        return {"base64": base64.b64encode(data[:SHOWN_LIMIT]).decode(), **cut}
