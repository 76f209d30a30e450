"""Opens git's objects to a search for secrets. They are named by their content, so one with a secret is left out."""

from __future__ import annotations

import contextlib
import os
import zlib
from collections.abc import Iterator

from softprobe_otel.filesystem.records import SIZE_LIMIT

_OFFSET_DELTA, _REFERENCE_DELTA = 6, 7
_BLOCK = 1 << 14


def inflated(path: str, data: bytes) -> Iterator[bytes]:
    """Yield the content of a loose object, or of each object in a pack. Any other file yields nothing."""
    if os.path.basename(os.path.dirname(os.path.dirname(path))) == "objects":
        with contextlib.suppress(zlib.error, IndexError):
            if data.startswith(b"PACK"):
                yield from _in_pack(data)
            else:
                yield zlib.decompressobj().decompress(data, SIZE_LIMIT).partition(b"\0")[2]


def _in_pack(data: bytes) -> Iterator[bytes]:
    """See gitformat-pack(5). A delta holds the bytes that it adds as they are."""
    at = 12
    for _ in range(int.from_bytes(data[8:12])):
        kind, at = data[at] >> 4 & 7, _after_number(data, at)
        at = _after_number(data, at) if kind == _OFFSET_DELTA else at + 20 * (kind == _REFERENCE_DELTA)
        stream, parts = zlib.decompressobj(), []
        while not stream.eof and (block := data[at : at + _BLOCK]):
            parts.append(stream.decompress(block))
            at += len(block) - len(stream.unused_data)
        yield b"".join(parts)


def _after_number(data: bytes, at: int) -> int:
    while data[at] & 0x80:
        at += 1
    return at + 1
