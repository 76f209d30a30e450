"""Reads a tape for the commands that show or compare all of it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from softprobe_otel.tape import codings
from softprobe_otel.tape.format import FILE_FACT, Entry, Payload, is_call
from softprobe_otel.tape.reader import read_tape
from softprobe_otel.tape.store import FolderStore
from softprobe_otel.tape.tape import Tape

_SMALL_FILE, _KEPT_BYTES = 64 << 10, 256 << 20
SHOWN_LIMIT = 8 << 20
_FILE_CHECKS = frozenset(FILE_FACT + kind for kind in ("file", "dir", "link", "other", "missing"))
_LISTING = FILE_FACT + "listing"


class _KeepingStore(FolderStore):
    """A report checks every payload and then reads it. A small one is fetched from the disk only once."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._kept: dict[str, bytes] = {}
        self._room = _KEPT_BYTES

    def file_blocks(self, name: str) -> Iterator[bytes]:
        if name in self._kept:
            yield self._kept[name]
            return
        for number, block in enumerate(super().file_blocks(name)):
            if not number and len(block) < min(_SMALL_FILE, self._room):
                self._kept[name] = block
                self._room -= len(block)
            yield block


def open_tape(path: str | os.PathLike[str]) -> Tape:
    """Load and check a tape like `load_tape`, and cache its small payloads for a caller that reads them all."""
    tape = read_tape(Path(path))
    if isinstance(tape.store, FolderStore):
        tape.store = _KeepingStore(tape.store.folder)
    tape.payload_names(verify=True)
    return tape


def is_background(entry: Entry) -> bool:
    """Return whether the entry is a reading, a copy of the program's own writes, or a check on whether a file exists.

    The number of those varies with timing and with libraries' caches.
    """
    kind, body = entry.response.runtime_type, entry.response.body
    if kind == _LISTING and body and body.text:  # it may tell nothing but the order that the disk happened to give
        return '"appeared":' not in body.text and '"gone":' not in body.text
    return not is_call(entry) or kind in _FILE_CHECKS


def plain_bytes(tape: Tape, payload: Payload | None, coding: str = "", limit: int = SHOWN_LIMIT) -> bytes:
    """Return the payload decompressed. One that is longer than `limit` is cut off one byte after it."""
    if payload is None:
        return b""
    if not coding and payload.size <= limit:
        return tape.store.read(payload)
    data = bytearray()
    for block in codings.decode_leniently(tape.store.blocks(payload), coding):
        data += block
        if len(data) > limit:
            break
    return bytes(data[: limit + 1])
