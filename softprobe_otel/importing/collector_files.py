"""Reads what the Collector's `file` exporter writes: JSON lines, or messages that each follow their length."""

from __future__ import annotations

import base64
import contextlib
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import msgspec
import zstandard
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from msgspec import Struct
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

from softprobe_otel.errors import TapeError

_GZIP, _ZSTD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
_LARGEST_MESSAGE = 9 << 24  # so a length begins with a byte below the tab, which no JSON does
_MALFORMED = (ValueError, RecursionError, DecodeError, zstandard.ZstdError)


class ExportedSpan(NamedTuple):
    """The fields of an OTLP span that an import needs."""

    trace_id: str
    span_id: str
    parent_id: str
    start_ns: int
    failed: bool
    attributes: dict[str, Any]


class _Json(Struct, rename="camel"):
    pass


class _Value(_Json):
    string_value: str | None = None
    int_value: int | None = None  # OTLP writes it as a string


class _Attribute(_Json):
    key: str = ""
    value: _Value | None = None


class _Status(_Json):
    code: int | str = 0


class _Span(_Json):
    trace_id: str = ""
    span_id: str = ""
    parent_span_id: str = ""
    start_time_unix_nano: int = 0
    status: _Status | None = None
    attributes: list[_Attribute] = []


class _Scope(_Json):
    spans: list[_Span] = []


class _Resource(_Json):
    scope_spans: list[_Scope] = []


class _Traces(_Json):
    resource_spans: list[_Resource] = []  # a line of logs or metrics has none


def read_spans(path: Path, damage: list[str]) -> Iterator[ExportedSpan]:
    """Yield the file's spans. What cannot be read is skipped and named in `damage`."""
    try:
        with contextlib.ExitStack() as stack:
            file: Any = stack.enter_context(open(path, "rb"))
            if file.peek(4).startswith(_GZIP):
                file = stack.enter_context(gzip.GzipFile(fileobj=file))
            elif file.peek(4).startswith(_ZSTD):
                file = io.BufferedReader(zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True))
            for place, message in _messages(file):
                try:
                    yield from _spans_in(message)
                except _MALFORMED:
                    damage[1:] = [f"{place} of {path} is not OTLP, or is cut short"]  # only the first is shown
    except (EOFError, zlib.error, gzip.BadGzipFile, zstandard.ZstdError, UnicodeError):
        damage.append(f"{path} is cut short or damaged")
    except OSError as error:
        raise TapeError(f"{path} cannot be read: {error.strerror}") from None


def _messages(file: Any) -> Iterator[tuple[str, bytes]]:
    start = file.peek(4)[:4]
    encoding = json.detect_encoding(start)
    if start[:1] and start[0] < 9:
        yield from _length_prefixed(file)
    elif encoding.startswith("utf-8"):
        yield from _documents(line.removeprefix(b"\xef\xbb\xbf") for line in _lines(file))
    else:
        with io.TextIOWrapper(file, encoding) as text:
            yield from _documents(line.encode() for line in _lines(text))


def _lines(file: Any) -> Iterator[Any]:
    """Yield lines of bounded length, since a small compressed file may hold a line with no end."""
    while line := file.readline(_LARGEST_MESSAGE):
        if len(line) == _LARGEST_MESSAGE:
            raise EOFError
        yield line


def _length_prefixed(file: IO[bytes]) -> Iterator[tuple[str, bytes]]:
    number = 0
    while prefix := file.read(4):
        size = int.from_bytes(prefix)
        if len(prefix) < 4 or size >= _LARGEST_MESSAGE or len(message := file.read(size)) < size:
            raise EOFError
        number += 1
        yield f"message {number}", message


def _documents(lines: Iterator[bytes]) -> Iterator[tuple[str, bytes]]:
    """Yield JSON documents: one a line, or spread over many as `jq` prints them."""
    numbered = enumerate(lines, 1)
    for number, line in numbered:
        document = bytearray(line)
        if line.rstrip() == b"{":
            for _, following in numbered:
                document += following
                if len(document) >= _LARGEST_MESSAGE:
                    raise EOFError
                if following.rstrip() == b"}":
                    break
        if line.strip():
            yield f"line {number}", bytes(document).strip()


def _spans_in(message: bytes) -> Iterator[ExportedSpan]:
    if message.startswith(_ZSTD):  # the exporter's own compression is of each message
        message = zstandard.ZstdDecompressor().stream_reader(message).read(_LARGEST_MESSAGE)
    return _from_protobuf(message) if message[:1] in (b"\n", b"") else _from_json(message)


def _from_protobuf(message: bytes) -> Iterator[ExportedSpan]:
    for resource in TracesData.FromString(message).resource_spans:
        for span in (span for scope in resource.scope_spans for span in scope.spans):
            attributes = {
                pair.key: getattr(pair.value, kind)
                for pair in span.attributes
                if (kind := pair.value.WhichOneof("value")) in ("string_value", "int_value")
            }
            ids = span.trace_id.hex(), span.span_id.hex(), span.parent_span_id.hex()
            yield ExportedSpan(*ids, span.start_time_unix_nano, span.status.code == 2, attributes)


def _from_json(message: bytes) -> Iterator[ExportedSpan]:
    for resource in msgspec.json.decode(message, type=_Traces, strict=False).resource_spans:
        for span in (span for scope in resource.scope_spans for span in scope.spans):
            attributes = {
                pair.key: pair.value.int_value if pair.value.string_value is None else pair.value.string_value
                for pair in span.attributes
                if pair.value
            }
            failed = span.status is not None and span.status.code in (2, "STATUS_CODE_ERROR")
            ids = _hex(span.trace_id), _hex(span.span_id), _hex(span.parent_span_id)
            yield ExportedSpan(*ids, span.start_time_unix_nano, failed, attributes)


def _hex(encoded: str) -> str:
    """Return an id in hex. OTLP writes ids so, but protobuf's own JSON printer uses base64."""
    return base64.b64decode(encoded).hex() if encoded.endswith("=") else encoded.lower()
