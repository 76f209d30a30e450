"""Reads the members of the JSON object or YAML mapping around a place in any text, without parsing the whole text.

The document may be a part of the text, cut short, or itself inside a JSON string.
"""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from softprobe_otel._util.lazy_patterns import lazy_pattern

QUOTE = rb"""\\{0,7}["']"""
LINE_BREAK = rb"(?:\r?\n|(?:\\{1,4}r)?\\{1,4}n)"
SPACE = rb"(?:\s|\\{1,4}[nrt])"

_FAR, _NEAR = 1 << 20, 1 << 8
_LINE_BREAK = lazy_pattern(LINE_BREAK)
_OBJECT = lazy_pattern(rb" ?\{%b*+(%b)" % (SPACE, QUOTE))
_IN_OBJECT = lazy_pattern(rb"""(?:(?P<key>["'] ?: ?)|[{,]%b*)(?P<quote>%b)[\w ./:@-]*\Z""" % (SPACE, QUOTE))
_REST_OF_KEY = lazy_pattern(rb"[\w-]*%b ?:" % QUOTE)
_STRING_START = lazy_pattern(rb'": ?\\*"|\A\[?"')
_STRING_END = lazy_pattern(rb'[^"]*?(\\*"(?:[,}\]]|\Z))')
_YAML_LINE = lazy_pattern(rb"""( *+(?:- +)?)(?:\\*["']?([\w./@-]++)\\*["']? *[:=](?: +|$))?(\\*["']|)(.*)""")


class Member(NamedTuple):
    """A text value, and the keys that lead to it, joined by dots."""

    path: str
    start: int
    end: int


def unescaped(raw: bytes, times: int = 1) -> str:
    """Return the text of a value that was escaped for JSON so many times."""
    for _ in range(times if b"\\" in raw else 0):
        try:
            raw = msgspec.json.decode(b'"%b"' % raw).encode()
        except ValueError:
            break
    return raw.decode(errors="replace")


def depth_of(quote: bytes) -> int:
    """Return how many times the text within a quote is escaped: once for a bare one, twice after a backslash."""
    return len(quote).bit_length()


@functools.cache
def up_to(quote: bytes) -> re.Pattern[bytes]:
    """Return the pattern for a text, as its group, and a closing quote that is escaped as the opening one was."""
    own_backslash = rb"\\{%d}" % (2 * len(quote))
    mark = re.escape(quote)
    return re.compile(rb"((?:[^\\%b\n]++|%b|(?!%b)\\++[^\n])*+)%b" % (quote[-1:], own_backslash, mark, mark))


@functools.cache
def _tokens(quote: bytes) -> tuple[re.Pattern[bytes], re.Pattern[bytes]]:
    """Return the patterns that read an object forwards, and backwards in reversed text."""
    forwards = re.compile(rb"%b%b(\s*:)?|[{}]" % (re.escape(quote), up_to(quote).pattern))
    return forwards, re.compile(rb"%b(?!\\)|[{}]" % re.escape(quote[::-1]))


def _column(line: bytes) -> int:
    return len(line) - len(line.lstrip(b" -"))


class Documents:
    """The documents in one piece of data.

    Once the data has been read eight times over, as only nonsense calls for, just the near surroundings are read.
    """

    def __init__(self, data: bytes) -> None:
        self.data = data
        self._farthest = _FAR
        self._bytes_left = 8 * len(data)

    @property
    def _reach(self) -> int:
        return self._farthest if self._bytes_left > 0 else _NEAR

    def depth_at(self, start: int) -> int:
        """Return how many times the value that starts here is escaped."""
        quote = re.search(rb'\\*"\Z', self.data[max(start - 8, 0) : start])
        return depth_of(quote[0]) if quote else 1

    def object_at(self, at: int) -> list[Member] | None:
        """Return the members of the JSON object that begins at `at`, or None if none does."""
        opening, self._farthest = _OBJECT.match(self.data, at), _FAR
        return self._read_object(at, opening[1]) if opening else None

    def around(self, at: int, farthest: int = _FAR) -> list[Member]:
        """Return the members, at any depth, of the object or mapping that has the key or the value at `at`."""
        data, near, self._farthest = self.data, max(at - _NEAR, 0), farthest
        inside = _IN_OBJECT.search(data[near:at])
        if inside and (inside["key"] or _REST_OF_KEY.match(data, at)):
            start = self._opening_brace(near + inside.start("quote"), inside["quote"])
            members = self._read_object(start, inside["quote"]) if start >= 0 else []
            if not any(one.start <= at < one.end and _LINE_BREAK.search(data, one.start, one.end) for one in members):
                return members
        return self._read_mapping(*self._first_line(at))

    def _opening_brace(self, at: int, quote: bytes) -> int:
        reach = _NEAR
        while reach <= self._reach and reach < 16 * at + _NEAR:
            depth, in_string = 0, False
            for token in _tokens(quote)[1].finditer(self.data[max(at - reach, 0) : at][::-1]):
                if token[0] not in b"{}":
                    in_string = not in_string
                elif not in_string:
                    depth += 1 if token[0] == b"}" else -1
                    if depth < 0:
                        self._bytes_left -= token.end()
                        return at - token.end()
            self._bytes_left -= min(reach, at)
            reach *= 16
        return -1

    def _read_object(self, start: int, quote: bytes) -> list[Member]:
        keys: list[str] = []
        members = []
        end = start
        for token in _tokens(quote)[0].finditer(self.data, start, start + 2 * self._reach):
            end = token.end()
            if token[0] == b"{":
                keys.append("")
            elif token[0] == b"}":
                if not (keys := keys[:-1]):
                    break
            elif token[2]:
                keys[-1] = token[1][:128].decode(errors="replace")
            elif len(keys) < 8:
                members.append(Member(".".join(keys), *token.span(1)))
        self._bytes_left -= end - start
        return members

    def _lines_upwards(self, at: int) -> Iterator[tuple[int, bytes]]:
        """Yield the start and the text of each line, from the one that holds `at`."""
        data, end, reach = self.data, at + 1, self._reach
        while at - end < reach:
            near = max(end - min(reach, 1 << 16), 0)
            start = data.rfind(b"\n", near, end) + 1
            if (escape := data.rfind(b"\\n", max(start, near), end)) >= 0:
                start = escape + 2
            opening = [*_STRING_START.finditer(data, start or near, end)] if escape >= 0 or not start else []
            if opening and (not start or not data[start : opening[-1].start()].lstrip().startswith((b"\\", b"{"))):
                yield opening[-1].end(), data[opening[-1].end() : end]  # the text begins in a JSON string
                return
            yield start or near, data[start or near : end]
            if not start:
                return
            end = start - 1
            while end and data[end - 1] in b"\\\r" and start - end < 8:
                end -= 1

    def _first_line(self, at: int) -> tuple[int, int]:
        """Return where the mapping with a key on the line of `at` begins, and the column of its keys."""
        first, column = at, -1
        for start, line in self._lines_upwards(at):
            column = _column(line) if column < 0 else column
            if line.startswith(b"---") or (line.strip() and _column(line) < column):
                break
            first = start
            if _column(line) == column and line.lstrip().startswith(b"- "):
                break
        return first, column

    def _read_mapping(self, first: int, column: int) -> list[Member]:
        data, at, last = self.data, first, min(len(self.data), first + 2 * self._reach)
        keys: list[tuple[int, str]] = []
        members = []
        while at < last:
            gap = _LINE_BREAK.search(data, at, last)
            end, following = gap.span() if gap else (last, last)
            if (cut := _STRING_END.match(data, at, end)) and not re.search(rb"[:=] \Z", data[at : cut.start(1)]):
                end, following = cut.start(1), last  # the JSON string that holds the text has ended
            line = _YAML_LINE.match(data, at, end)
            if line and (line[2] or line[4]) and not line[4].startswith(b"#"):
                indent = len(line[1])
                is_next = indent < column or (indent == column and b"-" in line[1]) or line[0].startswith(b"---")
                if at > first and is_next:
                    break
                if line[2]:
                    keys = [*(key for key in keys if key[0] < indent), (indent, line[2].decode())]
                text = line[4].rpartition(line[3])[0] if line[3] else line[4].partition(b" #")[0].rstrip()
                if text and not re.fullmatch(rb"[|>][+-]?|\{\}", text):
                    members.append(Member(".".join(key for _, key in keys), line.start(4), line.start(4) + len(text)))
            at = following
        self._bytes_left -= min(at, end) - first if first < last else 0
        return members
