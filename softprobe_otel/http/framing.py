"""Where an HTTP/1.1 body ends, and its chunked encoding undone as the bytes pass by."""

from __future__ import annotations

from collections.abc import Iterator

_LONGEST_LINE = 1 << 16


def is_bodiless(method: str, status: int) -> bool:
    """Return whether a response has no body, whatever its headers say."""
    return status < 200 or status in (204, 304) or method == "HEAD"


class Unchunker:
    """An incremental decoder of chunked transfer encoding."""

    __slots__ = ("_begun", "_left", "_line", "ended", "malformed")

    def __init__(self) -> None:
        self.ended = False
        self.malformed = False
        self._line = b""  # an unfinished line of the framing
        self._left = 0  # of the current chunk
        self._begun = False

    @property
    def missing(self) -> int:
        """The number of bytes that the current chunk still lacks."""
        return self._left if self._begun else 0

    def feed(self, data: bytes) -> Iterator[tuple[bytes, bool]]:
        """Yield each piece of content in `data`, and whether it continues the chunk before it."""
        at = 0
        while at < len(data) and not (self.ended or self.malformed):
            if self._left:
                piece, joined = data[at : at + self._left], self._begun
                self._left, self._begun, at = self._left - len(piece), True, at + len(piece)
                yield piece, joined
            elif line_end := data.find(b"\n", at) + 1:
                line, self._line, at = self._line + data[at:line_end], b"", line_end
                if size := line.partition(b";")[0].strip():  # and not the blank line that ends a chunk
                    self._begin_chunk(size)
            else:
                self._line, at = self._line + data[at:], len(data)
                self.malformed = len(self._line) > _LONGEST_LINE

    def _begin_chunk(self, size: bytes) -> None:
        if size.strip(b"0123456789abcdefABCDEF"):
            self.malformed = True
        else:
            self._left, self._begun = int(size, 16), False
            self.ended = not self._left
