"""An episode's tape as one run of bytes, which travels in pieces, each on a span of its own.

It is the sealed tape and then its stored payloads, each after a line with its name and size. A tape is sent only once
it is sealed: by then every process has written to it, and secrets that were learnt late are out of it.
"""

from __future__ import annotations

import base64
import codecs
import contextlib
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from softprobe_otel.errors import TapeError
from softprobe_otel.tape import span_names
from softprobe_otel.tape.files import store_path
from softprobe_otel.tape.format import digest_of, sealed_content, sealed_trailer
from softprobe_otel.tape.reader import load_tape
from softprobe_otel.tape.spool import BLOCK
from softprobe_otel.tape.store import FolderStore
from softprobe_otel.tape.tape import Tape

if TYPE_CHECKING:
    from softprobe_otel.tracing.spans import PendingSpan

PIECE_BYTES = 192 << 10  # 256 KiB in base64
_IN_MEMORY = 128 << 10
_HEADING = re.compile(rb"(tape|[0-9a-f]{64}) (\d{15})\n")
_NOT_TEXT = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")  # which some backends' databases refuse


class TapeArchive:
    """A copy of a tape that outlives its run. A large one waits in a file that has no name."""

    def __init__(self, tape: Tape, episode: PendingSpan, piece_bytes: int = PIECE_BYTES) -> None:
        self._episode = episode
        self._piece_bytes = piece_bytes
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115 - closed once it is sent
        try:
            content = sealed_content(tape.setup, tape.entries)
            self._add("tape", iter((content, sealed_trailer(len(tape.entries), digest_of(content)))))
            for name in sorted(tape.payload_names()):
                self._add(name, tape.store.file_blocks(name))
        except BaseException:
            self.close()
            raise
        self.size = self._file.tell()

    def _add(self, name: str, blocks: Iterator[bytes]) -> None:
        heading_at = self._file.tell()
        self._file.write(_heading(name, 0))
        size = sum(map(self._file.write, blocks))
        self._file.seek(heading_at)
        self._file.write(_heading(name, size))
        self._file.seek(0, 2)

    def pieces(self) -> Iterator[tuple[PendingSpan, int]]:
        """Yield each piece's span and its approximate size, and then close the archive."""
        offset = 0
        with self._file:
            while offset < self.size:
                self._file.seek(offset)
                key, encoded, length = _encoded(self._file.read(self._piece_bytes))
                piece = self._episode.child(span_names.PIECE_SPAN)
                piece.attributes = {
                    span_names.EPISODE_ID: self._episode.attributes[span_names.EPISODE_ID],
                    span_names.PIECE_OFFSET: offset,
                    span_names.PIECE_LENGTH: length,
                    span_names.PIECE_TOTAL: self.size,
                    key: encoded,
                }
                yield piece, length * 4 // 3
                offset += length

    def close(self) -> None:
        """Discard the copy."""
        self._file.close()


def _heading(name: str, size: int) -> bytes:
    return b"%b %015d\n" % (name.encode(), size)


def _encoded(data: bytes) -> tuple[str, str, int]:
    """Return a piece's attribute name, its value and the number of bytes in it.

    The value is always a string, since some backends lose a bytes attribute. Text ends at a whole character.
    """
    with contextlib.suppress(UnicodeDecodeError):
        text, length = codecs.utf_8_decode(data, "strict", False)
        if length and not _NOT_TEXT.search(text):
            return span_names.PIECE_TEXT, text, length
    return span_names.PIECE_BASE64, base64.b64encode(data).decode(), len(data)


def piece_content(attributes: dict[str, Any]) -> bytes | None:
    """Return the bytes in a payload span's attributes, or None if they were removed."""
    if isinstance(text := attributes.get(span_names.PIECE_TEXT), str):
        return text.encode()
    if isinstance(encoded := attributes.get(span_names.PIECE_BASE64), str):
        with contextlib.suppress(ValueError):
            return base64.b64decode(encoded, validate=True)
        return b""
    return None


def unpack(archive: IO[bytes], folder: Path) -> Tape:
    """Write the archive's files into `folder`, and check the tape as any other. No name in it is used as a path."""
    path = folder / "exported.tape"
    store = FolderStore(store_path(path))
    while line := archive.readline(100):
        heading = _HEADING.fullmatch(line)
        if heading is None:
            raise TapeError("it is not laid out as this release sends one")
        blocks = _next_bytes(archive, int(heading[2]))
        if heading[1] == b"tape":
            path.write_bytes(b"".join(blocks))
        else:
            store.write_file(blocks)
    return load_tape(path)


def _next_bytes(file: IO[bytes], size: int) -> Iterator[bytes]:
    while size and (block := file.read(min(size, BLOCK))):
        size -= len(block)
        yield block
