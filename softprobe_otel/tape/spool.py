"""Holds a body that arrives in pieces, in bounded memory."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import IO

from softprobe_otel.tape.files import private_root, unnamed_file

BLOCK = 1 << 20
_MEMORY_LIMIT = 4 << 20


class Spool:
    """The pieces of one body and their sizes. A large body moves to a file that has no name."""

    __slots__ = ("_file", "_pieces", "_spill_at", "size", "sizes")

    def __init__(self, pieces: Iterable[bytes] = ()) -> None:
        self._pieces: list[bytes] = []
        self._file: IO[bytes] | None = None
        self.sizes: list[int] = []
        self.size = 0
        self._spill_at = _MEMORY_LIMIT
        for piece in pieces:
            self.append(piece)

    def append(self, piece: bytes, *, joined: bool = False) -> None:
        """Add a piece. A `joined` one continues the piece before it."""
        if not piece:
            return
        if joined and self.sizes:
            self.sizes[-1] += len(piece)
        else:
            self.sizes.append(len(piece))
        self.size += len(piece)
        self._pieces.append(piece)
        if self.size > self._spill_at:
            self._spill()

    def _spill(self) -> IO[bytes]:
        if self._file is None:
            self._file = unnamed_file(private_root())
        self._file.seek(0, 2)
        self._file.writelines(self._pieces)
        self._pieces.clear()
        self._spill_at = self.size + BLOCK
        return self._file

    def read(self) -> bytes:
        """Return the whole body."""
        return b"".join(self._pieces if self._file is None else self.blocks())

    def blocks(self) -> Iterator[bytes]:
        """Yield the whole body from its start: in one block if it is small."""
        if self._file is None:
            yield b"".join(self._pieces)
            return
        file = self._spill()
        for offset in range(0, self.size, BLOCK):
            file.seek(offset)
            yield file.read(BLOCK)

    def __del__(self) -> None:
        if self._file is not None:
            self._file.close()


def pack_sizes(sizes: Sequence[int]) -> list[int | list[int]] | None:
    """Encode chunk sizes for a tape: a run of equal ones is one pair, and a single chunk needs no list."""
    if len(sizes) < 2:
        return None
    runs = ((size, sum(1 for _ in run)) for size, run in itertools.groupby(sizes))
    return [size if times == 1 else [size, times] for size, times in runs]


def unpack_sizes(packed: Iterable[int | list[int]]) -> Iterator[int]:
    """Yield the chunk sizes that `pack_sizes` encoded."""
    for item in packed:
        size, times = (item, 1) if isinstance(item, int) else item
        if size:
            yield from itertools.repeat(size, times)


def cut(blocks: Iterable[bytes], sizes: Iterable[int]) -> Iterator[bytes]:
    """Yield the bytes of `blocks` in pieces of the given sizes. What is left over comes as it is."""
    remaining = iter(sizes)
    wanted = next(remaining, 0)
    held: list[bytes] = []
    for block in blocks:
        at = 0
        while wanted and len(block) - at >= wanted:
            held.append(block[at : at + wanted])
            yield b"".join(held)
            held.clear()
            at += wanted
            wanted = next(remaining, 0)
        if at < len(block) and wanted:
            held.append(block[at:])
            wanted -= len(block) - at
        elif at < len(block):
            yield block[at:]
    if held:
        yield b"".join(held)
