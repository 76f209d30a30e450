"""Secrets that a model spells out piece by piece: across the events of a stream, or token by token in logprobs."""

import bisect
import contextlib
import re
from collections.abc import Iterator, Sequence
from itertools import accumulate

import msgspec

from softprobe_otel._util.lazy_patterns import lazy_pattern
from softprobe_otel.redaction.replacements import Edit, Finder, apply_edits, without_overlaps

_TEXT = rb'(?:[^"\\]++|\\.)*+'
_FIELDS = (
    "content text delta arguments partial_json input thinking reasoning reasoning_content refusal transcript response"
)
_PIECE = lazy_pattern(
    rb':(?<=[tasnge]":)(?= ?"[^"])(?:%b) ?"(%b)"'
    % (b"|".join(b'(?<="%b":)' % name.encode() for name in _FIELDS.split()), _TEXT)
)
_INDEX = lazy_pattern(rb'ndex": ?(\d+)')
_LATER_INDEX = lazy_pattern(rb'ndex": ?[1-9]')
_NEAR = 1024
_FLAT = rb'(?:[^{}"]++|"%b")' % _TEXT
_CHOSEN_TOKEN = lazy_pattern(rb'\{%b*?"top_logprobs":\s*\[(?:\{%b*+\}|[,\s])*+\]%b*+\}' % (_FLAT, _FLAT, _FLAT))


def across_events(data: bytes, find: Finder) -> list[Edit]:
    """Return the edits for secrets that are split over a stream's events.

    The replacement goes into the piece where a secret begins, and the other pieces lose their parts of it.
    """
    pieces = _PIECE.findall(data)
    if len(pieces) < 2:
        return []
    interleaved = bool(_LATER_INDEX.search(data))
    if not interleaved and not find(b"".join(pieces)):
        return []
    strands: dict[tuple[bytes, ...], list[re.Match[bytes]]] = {}
    for piece in _PIECE.finditer(data):
        at = piece.start()
        name = data[data.rfind(b'"', 0, at - 1) : at]
        strands.setdefault((name, *(_indexes_in_line(data, at) if interleaved else ())), []).append(piece)
    return [
        (strand[index].start(1) + start, strand[index].start(1) + end, new)
        for strand in strands.values()
        if any(piece[1] != strand[0][1] for piece in strand)  # closing events repeat the whole text
        for index, (start, end, new) in shared_out([piece[1] for piece in strand], find)
    ]


def _indexes_in_line(data: bytes, at: int) -> list[bytes]:
    """Return the `index` fields near `at`, which tell apart the choices and tool calls that share a stream."""
    before, after = data[max(at - _NEAR, 0) : at], data[at : at + _NEAR]
    return _INDEX.findall(before.rpartition(b"\n")[2] + after.partition(b"\n")[0])


def shared_out(pieces: Sequence[bytes], find: Finder) -> Iterator[tuple[int, Edit]]:
    """Search the joined pieces, and yield each edit as edits to single pieces, with their indexes."""
    starts = [0, *accumulate(map(len, pieces))]
    for start, end, replacement in without_overlaps(find(b"".join(pieces))):
        first = bisect.bisect_right(starts, start) - 1
        for index in range(first, bisect.bisect_left(starts, end)):
            span = max(start - starts[index], 0), min(end - starts[index], len(pieces[index]))
            yield index, (*span, replacement if index == first else b"")


def in_logprobs(data: bytes, find: Finder) -> list[Edit]:
    """Return edits that take a secret's tokens, with their bytes and alternatives, out of logprobs."""
    if data.find(b'"top_logprobs"') < 0:
        return []
    chosen = []
    for match in _CHOSEN_TOKEN.finditer(data):
        with contextlib.suppress(ValueError, KeyError, AttributeError):
            token = msgspec.json.decode(match[0])
            chosen.append((match.span(), token, token["token"].encode()))
    changes: dict[int, list[Edit]] = {}
    for index, edit in shared_out([text for *_, text in chosen], find):
        changes.setdefault(index, []).append(edit)
    edits = []
    for index, change in changes.items():
        span, token, text = chosen[index]
        text = apply_edits(text, change)
        token |= {"token": text.decode(errors="replace"), "top_logprobs": []}
        edits.append((*span, msgspec.json.encode(token | ({"bytes": list(text)} if token.get("bytes") else {}))))
    return edits
