"""Pairs the calls of one tape with those of another."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence

from softprobe_otel.report.subsequences import Pair, common_subsequence, in_order
from softprobe_otel.tape.format import Entry

Key = Callable[[int], Hashable]  # of the call at a position; None pairs with nothing

_MOST_CROSSED = 256


class Alignment:
    """The pairs between two lists of calls. They are made in passes, from the strictest key to the loosest."""

    def __init__(self, left_count: int, right_count: int) -> None:
        self._counts = left_count, right_count
        self._left: dict[int, int] = {}
        self._right: set[int] = set()

    def pair_in_order(self, left_key: Key, right_key: Key) -> None:
        """Pair calls with equal keys, without crossing the pairs that are already made."""
        if not self._is_settled():
            for left, right, _ in list(self._gaps()):
                if left and right:
                    keys = [left_key(at) or (0, at) for at in left], [right_key(at) for at in right]
                    for row, column in common_subsequence(*keys):
                        self._pair(left[row], right[column])

    def pair_anywhere(self, left_key: Key, right_key: Key) -> None:
        """Pair the remaining calls with equal keys, wherever they are."""
        if self._is_settled():
            return
        waiting: dict[Hashable, deque[int]] = {}
        for at in itertools.filterfalse(self._left.__contains__, range(self._counts[0])):
            waiting.setdefault(left_key(at), deque()).append(at)
        waiting.pop(None, None)
        for at in itertools.filterfalse(self._right.__contains__, range(self._counts[1])):
            if partners := waiting.get(right_key(at)):
                self._pair(partners.popleft(), at)

    def release_displaced(self) -> bool:
        """Unpair what is out of order. Returns whether there was any."""
        before = len(self._left)
        self._left = dict(in_order(list(self._left.items())))
        self._right = set(self._left.values())
        return len(self._left) < before

    def rows(self) -> Iterator[tuple[int | None, int | None, bool]]:
        """Yield both positions, in the right side's order, and whether the pair is out of the left side's."""
        partners = {right: left for left, right in self._left.items()}
        done = 0
        for left, _, end in self._gaps():
            yield from ((at, None, False) for at in left)
            yield from ((partners.get(at), at, at in partners) for at in range(done, end[1]))
            if end != self._counts:
                yield *end, False
            done = end[1] + 1

    def _is_settled(self) -> bool:
        return len(self._left) == min(self._counts)

    def _pair(self, left: int, right: int) -> None:
        self._left[left] = right
        self._right.add(right)

    def _gaps(self) -> Iterator[tuple[Sequence[int], Sequence[int], Pair]]:
        """Yield the unpaired positions before each pair that is in order, and before the end."""
        left = right = 0
        for end in (*in_order(list(self._left.items())), self._counts):
            yield (
                [at for at in range(left, end[0]) if at not in self._left] if left < end[0] else (),
                [at for at in range(right, end[1]) if at not in self._right] if right < end[1] else (),
                end,
            )
            left, right = end[0] + 1, end[1] + 1


def _overlap(one: Entry, other: Entry) -> bool:
    return one.start_us < other.start_us + other.duration_us and other.start_us < one.start_us + one.duration_us


def _bursts(calls: list[Entry]) -> dict[int, int]:
    """Map each entry to the first of its group: overlapping calls from one place in the code, as a pool makes."""
    running: dict[str, tuple[int, int]] = {}
    bursts = {}
    for entry in calls:
        first, until = running.get(entry.call_site, (0, 0))
        bursts[entry.sequence] = first = first if entry.start_us < until else entry.sequence
        running[entry.call_site] = first, max(until, entry.start_us + entry.duration_us)
    return bursts


def raced(pairs: list[tuple[Entry, Entry]], displaced: list[int], sides: Sequence[list[Entry]]) -> set[int]:
    """Return the displaced pairs that passed only calls which ran at the same time. Their order is chance."""
    bursts = [_bursts(calls) for calls in sides] if displaced else []
    highest = list(itertools.accumulate((left.sequence for left, _ in pairs), max))
    lowest = list(itertools.accumulate((left.sequence for left, _ in reversed(pairs)), min))[::-1]

    def passed(at: int) -> Iterator[tuple[Entry, Entry]]:
        own = pairs[at][0].sequence
        before = itertools.takewhile(lambda other: highest[other] > own, range(at - 1, -1, -1))
        after = itertools.takewhile(lambda other: lowest[other] < own, range(at + 1, len(pairs)))
        for other in itertools.chain(*(itertools.islice(way, _MOST_CROSSED) for way in (before, after))):
            if (pairs[other][0].sequence > own) == (other < at):
                yield pairs[other]

    def concurrent(one: tuple[Entry, Entry], other: tuple[Entry, Entry]) -> bool:
        sides = zip(one, other, bursts, strict=True)
        return any(_overlap(x, y) or burst[x.sequence] == burst[y.sequence] for x, y, burst in sides)

    # One that passed nothing nearby has come from afar.
    return {at for at in displaced if _all_and_some(concurrent(pairs[at], other) for other in passed(at))}


def _all_and_some(verdicts: Iterator[bool]) -> bool:
    return next(verdicts, False) and all(verdicts)
