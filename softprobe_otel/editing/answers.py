"""Changes an entry's answer, and mends all that describes it: length, compression, chunks and checksums."""

from __future__ import annotations

import contextlib
import http
import re
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
from msgspec import Raw

from softprobe_otel.errors import UsageError
from softprobe_otel.filesystem.records import FileRecord
from softprobe_otel.http.framing import is_bodiless
from softprobe_otel.http.replay import Head, read_head
from softprobe_otel.tape import codings
from softprobe_otel.tape.format import FILE_FACT, INLINE_LIMIT, READINGS, Category, Entry, Response, encode_head
from softprobe_otel.tape.spool import pack_sizes
from softprobe_otel.tape.store import FolderStore

_CHECKSUM = re.compile(r"content-md5|(content-|repr-)?digest|x-goog-hash|x-amz-(crc32|checksum-.*)")
_HEADER = re.compile(r"([\w!#$%&'*+.^`|~-]+):[ \t]*([\t -\xff]*)", re.ASCII)
_EVENT = re.compile(rb".*?(?:\r\n\r\n|\n\n|\Z)", re.DOTALL)
_HOLDS_JSON = frozenset({Category.TOOL_CALL, Category.MCP_CALL, Category.EVALUATION, Category.HTTP_CLIENT, *READINGS})


class Change(NamedTuple):
    """The new parts of an answer."""

    body: bytes | None = None  # not compressed
    status: int | None = None
    headers: Sequence[str] = ()  # `Name: value`; one with no value is removed


def plain_body(response: Response, store: FolderStore, *, edited: bool = False) -> bytes:
    """Return the body decompressed.

    In an entry that was `edited` by hand, plain text may stand in place of a compressed body, or in `decoded`.
    """
    stored = store.read(response.body) if response.body else b""
    try:
        plain = b"".join(codings.decode((stored,), response.coding))
    except codings.UndecodableError:
        return stored
    if response.coding and not plain and response.body and response.body.text:
        return stored
    return response.decoded.encode() if edited and response.coding and response.decoded is not None else plain


def give_answer(entry: Entry, plain: bytes, change: Change, store: FolderStore) -> None:
    """Apply a change to the entry, whose current body is `plain`. Raises UsageError or ValueError."""
    response = entry.response
    is_http = entry.category is Category.HTTP_CLIENT and _is_exchange(response)
    if not is_http and (change.status or change.headers):
        raise UsageError("it is no HTTP exchange, so it has no status or headers")
    if change.body is not None or change.status:  # a call that failed or was cut off is now answered in full
        response.error, response.end = None, "complete"
    plain = plain if change.body is None else change.body
    if is_http:
        _answer_request(entry, plain, change, store)
    elif response.body or change.body is not None:
        _check_value(entry, plain)
        _put_body(response, plain, store)
        if response.runtime_type == FILE_FACT + "content":
            _resize_file(response, len(plain))


def _is_exchange(response: Response) -> bool:
    """Return whether this is a real HTTP exchange. `wrap_http_client` tapes a value under the same category."""
    head = msgspec.json.decode(response.head, type=dict[str, Raw]) if response.head else {}
    return "status" in head or "failure" in head


def _check_value(entry: Entry, plain: bytes) -> None:
    response = entry.response
    if entry.category in _HOLDS_JSON:
        try:
            for value in plain.splitlines() if b'generator"' in bytes(response.head) else [plain]:
                msgspec.json.decode(value)
        except ValueError as error:
            raise UsageError(f"its body is a value in JSON, so text needs its quotes ({error})") from None


def _resize_file(response: Response, size: int) -> None:
    fact = msgspec.json.decode(response.head, type=FileRecord)
    if fact.status and fact.content == "whole":
        fact.status = fact.status._replace(size=size)
        response.head = Raw(encode_head(fact))


def _put_body(response: Response, plain: bytes, store: FolderStore, *, events: bool = False) -> int:
    """Compress and store the body, and return its stored size."""
    stored = b"".join(codings.encode((plain,), response.coding))
    response.body, response.decoded = store.put(stored), None
    if response.coding and len(plain) <= INLINE_LIMIT:
        with contextlib.suppress(UnicodeDecodeError):
            response.decoded = plain.decode()
    recorded = sum(item if isinstance(item, int) else item[0] * item[1] for item in response.chunks or ())
    if events and not response.coding:
        response.chunks = pack_sizes([len(event) for event in _EVENT.findall(plain) if event])
    elif recorded != len(stored):
        response.chunks = None
    return len(stored)


def _answer_request(entry: Entry, plain: bytes, change: Change, store: FolderStore) -> None:
    response, head = entry.response, read_head(entry.response.head)
    if change.status:
        head.status, head.reason = change.status, _reason(change.status)
    if change.body is not None or change.status:
        head.failure, head.missing, head.while_sending, head.status = None, 0, False, head.status or 200
    head.headers = [line for line in head.headers if not _CHECKSUM.fullmatch(_name(line))]
    head.headers = _with_headers(head.headers, change.headers)
    head.reads = None
    if is_bodiless(entry.operation.partition(" ")[0], head.status):
        response.body = response.chunks = response.decoded = None
        response.coding, head.negotiated = "", False
    else:
        response.coding = codings.known_coding(_value(head, "content-encoding"))
        head.negotiated = head.negotiated and bool(response.coding)
        size = _put_body(response, plain, store, events="event-stream" in _value(head, "content-type"))
        if (declared := _value(head, "content-length")).isdecimal():
            is_whole = response.end == "complete" and head.failure is None
            length = size if is_whole else max(size + 1, int(declared))
            head.headers = [
                f"{line.partition(':')[0]}: {length}" if _name(line) == "content-length" else line
                for line in head.headers
            ]
    response.head = Raw(encode_head(head))


def _reason(status: int) -> str:
    return next((known.phrase for known in http.HTTPStatus if known == status), "")


def _name(line: str) -> str:
    return line.partition(":")[0].lower()


def _value(head: Head, name: str) -> str:
    return ",".join(line.partition(":")[2].strip() for line in head.headers if _name(line) == name)


def _with_headers(lines: list[str], given: Sequence[str]) -> list[str]:
    added = []
    for line in given:
        if (header := _HEADER.fullmatch(line)) is None:
            raise UsageError(f"{line!r} is no header; write it like 'Retry-After: 1'")
        added += [f"{header[1]}: {header[2]}"] if header[2] else []
    replaced = set(map(_name, given))
    return [*(line for line in lines if _name(line) not in replaced), *added]
