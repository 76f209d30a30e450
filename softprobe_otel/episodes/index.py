"""Finds the entry that answers a call."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Sequence

from softprobe_otel.episodes.call_site import without_line
from softprobe_otel.episodes.calls import Call
from softprobe_otel.shared_state.run_state import SharedRunState
from softprobe_otel.tape.format import MISSED, Category, Entry

Key = tuple[Category, str, str]  # category, operation, digest


class Index:
    """Finds entries by their key.

    Equal keys are served in recorded order, once each. Strand, call site and causal parent break ties.
    """

    def __init__(
        self,
        entries: list[Entry],
        key_of: Callable[[Entry], Key],
        run_state: SharedRunState,
        locate: Callable[[Call], tuple[str, str]],
    ) -> None:
        self._locate = locate
        self._entries = entries
        self._run_state = run_state
        self._first: dict[Key, int] = {}
        self._repeated: dict[Key, list[int]] = {}  # most keys stand once, and need no list
        self._recorded: dict[Key, list[Entry]] = {}
        self._misses: dict[Key, list[int]] = {}
        self._queues: dict[tuple[int, int, int], dict[object, deque[int]]] = {}
        for index, key in enumerate(map(key_of, entries)):
            if (response := entries[index].response).attachments and response.runtime_type == MISSED:
                self._misses.setdefault(key, []).append(index)
            elif (first := self._first.setdefault(key, index)) != index:
                self._repeated.setdefault(key, [first]).append(index)

    def by_key(self) -> Iterable[tuple[Key, list[int]]]:
        """Yield each key with the indexes of its entries."""
        return ((key, self.places(key)) for key in self._first)

    def places(self, key: Key) -> list[int]:
        """The index of every entry with this key, used or not."""
        first = self._first.get(key)
        return [] if first is None else self._repeated.get(key) or [first]

    def recorded(self, key: Key) -> list[Entry]:
        """Return every entry with this key, used or not."""
        if key not in self._recorded and key in self._first:
            self._recorded[key] = [self._entries[index] for index in self.places(key)]
        return self._recorded.get(key, [])

    def __contains__(self, key: Key) -> bool:
        return key in self._first

    def take_miss(self, key: Key, call: Call) -> Entry | None:
        """Claim an entry that stands for a miss, as an `out` tape holds them."""
        return self.take_among(self._misses.get(key, ()), call)

    def take_among(self, indexes: Sequence[int], call: Call) -> Entry | None:
        """Claim the first unused one of these entries that is most like the call, if any is unused."""
        if len(indexes) <= 1:
            return self._entries[indexes[0]] if indexes and self._run_state.claim(indexes[0]) else None
        call_site, strand = self._locate(call)
        name = indexes[0], indexes[-1], len(indexes)
        queues = self._queues.get(name) or self._queues.setdefault(name, self._line_up(indexes))
        for tie in _ties(call_site, call.causal_parent, strand):
            queue = queues.get(tie)
            while queue:
                try:
                    index = queue.popleft()
                except IndexError:  # another thread took the last one
                    break
                if self._run_state.claim(index):
                    return self._entries[index]
        return None

    def give_back(self, indexes: set[int]) -> None:
        """Let these entries be claimed again."""
        self._run_state.give_back(indexes)
        self._queues.clear()

    def _line_up(self, indexes: Sequence[int]) -> dict[object, deque[int]]:
        queues: dict[object, deque[int]] = {}
        for index in indexes:
            entry = self._entries[index]
            for tie in _ties(entry.call_site, entry.causal_parent, entry.strand):
                queues.setdefault(tie, deque()).append(index)
        return queues


def _ties(call_site: str, causal_parent: str | None, strand: str) -> tuple[object, ...]:
    """From the closest likeness to none."""
    site = without_line(call_site)
    by_place = (strand, site, None), *([(strand, None, None)] if strand else []), site, None
    if causal_parent is None:
        return by_place
    return (strand, site, causal_parent), (site, causal_parent), (None, causal_parent), *by_place
