"""Finds and replaces byte strings: many at once, across the blocks of a stream, keeping track of chunk boundaries."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Protocol

from softprobe_otel.redaction.scanner import Scanner, escaped

Edit = tuple[int, int, bytes]  # start, end, replacement
Finder = Callable[[bytes], list[Edit]]

LONGEST_MATCH = 16 << 10
_FEW = 4  # so many are searched for one by one, which saves compiling them
_TAIL = 24  # of a longer literal, the scanner is given only so much
_MARGIN = 16


class Searcher(Protocol):
    """A table of byte strings to replace, however it recognises them."""

    replacements: dict[bytes, bytes]

    def find(self, data: bytes) -> list[Edit]:
        """Return an edit for each occurrence. They may overlap."""


class _Batch:
    """Literals that one scanner finds."""

    def __init__(self, literals: list[bytes]) -> None:
        self.literals = literals
        by_tail: dict[bytes, list[bytes]] = {}
        for literal in literals:
            by_tail.setdefault(literal[-_TAIL:], []).append(literal)
        self._by_index = list(by_tail.values())
        self._scan = Scanner([*map(escaped, by_tail)]).scan

    def occurrences(self, data: bytes) -> list[tuple[int, bytes]]:
        hits = self._scan(data)
        return [
            (end - len(one), one) for index, end in hits for one in self._by_index[index] if data.endswith(one, 0, end)
        ]


class Literals:
    """Byte strings and what replaces each. A search costs about the same however many there are.

    One of fewer than `short` bytes does not count in the middle of a long word, such as a digest.
    """

    def __init__(self, short: int = 0) -> None:
        self._short = short
        self.replacements: dict[bytes, bytes] = {}
        self._added: list[bytes] = []
        # How many of the first that were added are in batches, and those. Replaced whole, so threads need no lock.
        self._batches: tuple[int, tuple[_Batch, ...]] = (0, ())

    def add(self, literal: bytes, replacement: bytes) -> None:
        """Search for `literal` from now on. Its first replacement stays."""
        if literal and literal not in self.replacements:
            self.replacements[literal] = replacement
            self._added.append(literal)

    def find(self, data: bytes) -> list[Edit]:
        """Return an edit for each occurrence. They may overlap."""
        if not self._added:
            return []
        batched, batches = self._batches
        recent = self._added[batched:]
        if len(recent) > _FEW:
            batched += len(recent)
            # Batches halve in size, so there are few, and a literal is compiled again only when its batch doubles.
            while batches and len(batches[-1].literals) < 2 * len(recent) + 64:
                batches, recent = batches[:-1], batches[-1].literals + recent
            batches, recent = (*batches, _Batch(recent)), []
            self._batches = batched, batches
        found: list[tuple[int, bytes]] = []
        for batch in batches:
            found += batch.occurrences(data)
        for literal in recent:
            at = data.find(literal)
            while at >= 0:
                found.append((at, literal))
                at = data.find(literal, at + 1)
        if not found:
            return []
        return [
            (at, at + len(literal), self.replacements[literal])
            for at, literal in found
            if len(literal) >= self._short or not _is_coincidence(data, at, at + len(literal))
        ]


def _is_coincidence(data: bytes, start: int, end: int) -> bool:
    before, after = data[max(start - _MARGIN, 0) : start][::-1], data[end : end + _MARGIN]
    return sum(len(re.split(rb"[^A-Za-z0-9]", side)[0]) for side in (before, after)) >= _MARGIN


def without_overlaps(edits: list[Edit]) -> list[Edit]:
    """Return the edits in order. Of two that overlap, the earlier or longer one grows to cover both."""
    if len(edits) < 2:
        return edits
    kept: list[Edit] = []
    for start, end, replacement in sorted(edits, key=lambda edit: (edit[0], -edit[1])):
        if kept and start < kept[-1][1]:
            kept[-1] = (kept[-1][0], max(end, kept[-1][1]), kept[-1][2])
        else:
            kept.append((start, end, replacement))
    return kept


def apply_edits(data: bytes, edits: Sequence[Edit]) -> bytes:
    """Return the data with the edits made. They must be in order and not overlap."""
    return b"".join(apply_to_stream((data,), edits)) if edits else data


def find_in_stream(blocks: Iterable[bytes], find: Finder) -> list[Edit]:
    """Return the edits by their offsets in the whole stream. A match may span blocks, up to LONGEST_MATCH."""
    edits: list[Edit] = []
    window, offset = b"", 0
    for block in blocks:
        if len(window) > 4 * LONGEST_MATCH:
            # A match near the end may be cut short; the next window sees it whole.
            settled = len(window) - LONGEST_MATCH
            edits += [(offset + start, offset + end, new) for start, end, new in find(window) if start < settled]
            offset += settled - LONGEST_MATCH
            window = window[settled - LONGEST_MATCH :]
        window += block
    edits += [(offset + start, offset + end, new) for start, end, new in find(window)]
    return without_overlaps(edits)


def apply_to_stream(blocks: Iterable[bytes], edits: Sequence[Edit]) -> Iterator[bytes]:
    """Yield the blocks with the edits made, whose offsets count from the start of the stream."""
    upcoming = iter(edits)
    edit = next(upcoming, None)
    offset = done = 0
    for block in blocks:
        pieces = []
        while edit is not None and edit[0] < offset + len(block):
            pieces += [block[max(done - offset, 0) : edit[0] - offset], edit[2]]
            done = edit[1]
            edit = next(upcoming, None)
        pieces.append(block[max(done - offset, 0) :])
        offset += len(block)
        yield b"".join(pieces)


def sizes_after(sizes: Sequence[int], edits: Sequence[Edit]) -> list[int]:
    """Return the chunk sizes after the edits. A boundary inside an edit keeps its offset in the replacement."""
    boundaries = [0]
    index = growth = 0
    for boundary in accumulate(sizes):
        while index < len(edits) and edits[index][1] <= boundary:
            start, end, replacement = edits[index]
            growth += len(replacement) - (end - start)
            index += 1
        if index < len(edits) and edits[index][0] < boundary:
            boundary = min(boundary, edits[index][0] + len(edits[index][2]))  # noqa: PLW2901
        boundaries.append(boundary + growth)
    return [right - left for left, right in pairwise(boundaries) if right > left]
