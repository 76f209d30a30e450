"""Chooses the entry for a handshake or a listing. SDKs send these as often as they like, so each may be served again.

A server's listing can change after a call. So the entry is chosen by where the connection stands in the recording, and
not by how many listings came before.
"""

from __future__ import annotations

import bisect
import functools
from collections import defaultdict, deque

from softprobe_otel.episodes.calls import Call
from softprobe_otel.episodes.episode import Episode
from softprobe_otel.episodes.index import Key
from softprobe_otel.episodes.turns import Served
from softprobe_otel.tape.format import Category, Entry


def _sequence(entry: Entry) -> int:
    return entry.sequence


class Repeats:
    def __init__(self, episode: Episode) -> None:
        self._episode = episode
        self._recorded: dict[Key, tuple[list[Entry], dict[str, list[Entry]] | None]] = {}
        self._unused: dict[tuple[Key, str, int], deque[Entry]] = {}

    def serve(self, call: Call, canonical: bytes, reached: Entry | None) -> Served | None:
        """`reached` is the connection's latest entry that was no listing. A handshake has none."""
        gate = self._episode.gate
        key = gate.key(call, canonical)
        if key not in self._recorded:
            entries = gate.index.recorded(key)
            differ = any(entry.response.body != entries[0].response.body for entry in entries)
            self._recorded[key] = entries, self._by_connection(entries) if differ else None
        entries, differing = self._recorded[key]
        if not entries:
            return None
        if reached is None or differing is None:
            return gate.serve(call, canonical) or self._again(entries[-1], call)
        if gate.world:  # the route is another, so only the writes so far can tell
            return gate.answer(call, canonical)
        # The listings that this connection made between the call that it has reached and its next change.
        connection = self._connection(reached)
        entries, changes = differing.get(connection, entries), self._changes.get(connection, [])
        start = bisect.bisect(entries, reached.sequence, key=_sequence)
        following = bisect.bisect(changes, reached.sequence, key=_sequence)
        end = len(entries)
        if following < len(changes):
            end = bisect.bisect(entries, changes[following].sequence, key=_sequence)
        if (key, connection, start) not in self._unused:
            self._unused[key, connection, start] = deque(entries[start:end])
        unused = self._unused[key, connection, start]
        while unused:
            if self._episode.run_state.claim((entry := unused.popleft()).sequence - 1):
                return gate.answer_with(entry, call)
        return self._again(entries[max(end - 1, 0)], call)

    def _again(self, entry: Entry, call: Call) -> Served:
        self._episode.run_state.claim(entry.sequence - 1)
        return self._episode.gate.answer_with(entry, call)

    @functools.cached_property
    def _changes(self) -> dict[str, list[Entry]]:
        entries = self._episode.tape.entries
        return self._by_connection([one for one in entries if one.category is Category.MCP_CALL and not one.read_only])

    def _by_connection(self, entries: list[Entry]) -> dict[str, list[Entry]]:
        grouped: dict[str, list[Entry]] = defaultdict(list)
        for entry in entries:
            grouped[self._connection(entry)].append(entry)
        return grouped

    def _connection(self, entry: Entry) -> str:
        return str(Served(self._episode, entry).head().get("connection"))
