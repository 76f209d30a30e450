"""Searches bytes for many short patterns in one pass, with Hyperscan."""

from collections.abc import Sequence
from typing import Any

import hyperscan


def escaped(literal: bytes) -> bytes:
    """Return the pattern that matches exactly these bytes."""
    return b"".join(b"\\x%02x" % byte for byte in literal)


class Scanner:
    """A set of patterns, compiled at its first use. It is safe in threads, signal handlers and forked children.

    Keep the patterns close to literals: those compile in 10 µs each, and one with a repeat takes milliseconds.
    """

    def __init__(self, patterns: Sequence[bytes]) -> None:
        self._patterns = patterns
        self._idle: list[tuple[Any, Any]] = []  # a database and its working memory, which one scan uses at a time
        self._database: Any = None

    def scan(self, data: bytes) -> list[tuple[int, int]]:
        """Return the index of the pattern and the end offset of each match."""
        try:
            database, scratch = self._idle.pop()
        except IndexError:
            database, scratch = self._prepare()
        hits: list[tuple[int, int]] = []
        database.scan(data, lambda index, _start, end, _flags, _context: hits.append((index, end)), scratch=scratch)
        self._idle.append((database, scratch))
        return hits

    def _prepare(self) -> tuple[Any, Any]:
        if (database := self._database) is None:
            database = hyperscan.Database()
            database.compile(expressions=list(self._patterns), ids=list(range(len(self._patterns))))
            self._database = database
        return database, hyperscan.Scratch(database)
