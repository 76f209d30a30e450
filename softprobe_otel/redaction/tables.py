"""Reads a column of CSV, or of a table as Markdown and database shells draw it."""

import re
from collections.abc import Iterator

from softprobe_otel._util.lazy_patterns import lazy_pattern
from softprobe_otel.redaction.documents import LINE_BREAK

_ROW_START = lazy_pattern(rb'%b|": ?\\*"|\A\[?"(?=\w+[ ,|])' % LINE_BREAK)
_ROW_END = lazy_pattern(rb'(%b)|\Z|\\*"(?:[}\]]|, ?\\*"\w+\\*":|\Z)' % LINE_BREAK)
_HEADING = lazy_pattern(rb'[ \\"*]*+(?:[A-Za-z#][\w ./()-]{0,40}+)?[ \\"*]*+')
_AROUND_CELL = b' \\"`'
_LONGEST_HEADING, _LONGEST_ROW = 512, 4096


def cells_below(data: bytes, at: int) -> Iterator[tuple[int, int]]:
    """Yield the span of each cell below the heading at `at`, if its line is a row of headings."""
    row_end = _ROW_END.search(data, at, at + _LONGEST_HEADING)
    if not row_end or not row_end[1]:
        return
    before = _ROW_START.split(data[max(at - _LONGEST_HEADING, 0) : at])[-1]
    headings = before + data[at : row_end.start()]
    sign = next((sign for sign in (b"|", b"\t", b"\\\\t", b"\\t", b",", b";") if sign in headings), None)
    if (
        sign is None
        or (sign == b"," and (b", " in headings or b"(" in headings or headings.startswith(b" ")))
        or headings.endswith((b",", b";"))
    ):
        return
    if not all(map(_HEADING.fullmatch, headings.split(sign))):
        return
    index, at = before.count(sign), row_end.end()
    while row_end and row_end[1] and (row_end := _ROW_END.search(data, at, at + _LONGEST_ROW)):
        row = data[at : row_end.start()]
        cells = re.sub(rb'"[^"]*"', lambda quoted: b"x" * len(quoted[0]), row).split(sign)
        if not row or row == headings or (len(cells) != headings.count(sign) + 1 and row.strip(b"-+=|: ")):
            return
        if row.strip(b"-+=|: "):
            start = at + sum(map(len, cells[:index])) + index * len(sign)
            cell = data[start : start + len(cells[index])]
            start += len(cell) - len(cell.lstrip(_AROUND_CELL))
            yield start, start + len(cell.strip(_AROUND_CELL))
        at = row_end.end()
