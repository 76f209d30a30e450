"""The longest common subsequence. difflib's matcher is quadratic on tapes, whose calls repeat."""

from __future__ import annotations

import bisect
from collections.abc import Hashable, Iterator, Sequence

Pair = tuple[int, int]

_ROWS_HELD = 512
_CELLS_A_PAIR = 4000  # of the table, which cost as much as one pair does


def common_subsequence(left: Sequence[Hashable], right: Sequence[Hashable]) -> list[Pair]:
    """Return the positions of equal items, in order on both sides, and as many as there can be."""
    shorter = min(len(left), len(right))
    lead = next((at for at in range(shorter) if left[at] != right[at]), shorter)
    trail = next((at for at in range(shorter - lead) if left[-1 - at] != right[-1 - at]), shorter - lead)
    pairs = [(at, at) for at in range(lead)]
    if lead + trail < shorter:
        shared = set(left[lead : len(left) - trail]).intersection(right[lead : len(right) - trail])
        rows, columns = ([at for at in range(lead, len(s) - trail) if s[at] in shared] for s in (left, right))
        found = _longest([left[at] for at in rows], [right[at] for at in columns])
        pairs += [(rows[row], columns[column]) for row, column in found]
    return pairs + [(len(left) - back, len(right) - back) for back in range(trail, 0, -1)]


def _longest(left: list[Hashable], right: list[Hashable]) -> list[Pair]:
    """Choose the algorithm: a pass over the equal pairs where calls seldom repeat, and else the table."""
    places: dict[Hashable, list[int]] = {}
    for column, item in enumerate(right):
        places.setdefault(item, []).append(column)
    if sum(len(places[item]) for item in left) * _CELLS_A_PAIR < len(left) * len(right):
        return in_order([(row, column) for row, item in enumerate(left) for column in places[item]])
    return list(_from_the_end(left, right, places))[::-1]


def _from_the_end(left: list[Hashable], right: list[Hashable], places: dict[Hashable, list[int]]) -> Iterator[Pair]:
    """Yield the pairs, last first. A table row is one integer, with a zero bit where the length grows."""
    masks = {item: _bits(columns) for item, columns in places.items() if len(columns) > 8}
    full = (1 << len(right)) - 1

    def rows_from(row: int, start: int) -> list[int]:
        rows = [row]
        for item in left[start : start + _ROWS_HELD]:
            matches = rows[-1] & (masks.get(item) or _bits(places[item]))
            rows.append(((rows[-1] + matches) | (rows[-1] - matches)) & full)
        return rows

    # Only the first row of each block is kept. The rest are worked out again on the way back.
    starts, firsts = range(0, len(left), _ROWS_HELD), [full]
    for start in starts[:-1]:
        firsts.append(rows_from(firsts[-1], start)[-1])
    column = len(right)
    for start in reversed(starts):
        rows = rows_from(firsts.pop(), start)
        for at in range(len(rows) - 1, 0, -1):
            before = (1 << column) - 1
            if (rows[at] & before).bit_count() < (rows[at - 1] & before).bit_count():
                column = (~rows[at] & before).bit_length() - 1
                yield start + at - 1, column


def _bits(places: list[int]) -> int:
    return sum(1 << place for place in places)


def in_order(pairs: list[Pair]) -> list[Pair]:
    """Return the most pairs that can be kept so that none crosses or shares a position with another."""
    pairs = sorted(pairs, key=lambda pair: (pair[0], -pair[1]))
    ends: list[int] = []  # for each length, the least right position that a chain of that length ends at
    lengths = []
    for _, right in pairs:
        lengths.append(length := bisect.bisect_left(ends, right))
        ends[length : length + 1] = [right]
    kept: list[Pair] = []
    for pair, length in zip(reversed(pairs), reversed(lengths), strict=True):
        if length == len(ends) - len(kept) - 1:
            kept.append(pair)
    return kept[::-1]
