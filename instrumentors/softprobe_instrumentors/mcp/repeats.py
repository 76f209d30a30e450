"""Chooses the entry for a handshake or a listing. SDKs send these as often as they like, so each may be served again.

A server's listing can change after a call. So the entry is chosen by where the connection stands in the recording, and
not by how many listings came before.
"""

from __future__ import annotations

import bisect
import functools
from collections import defaultdict, deque
from collections.abc import Sequence

from softprobe_otel.instrumentor import Call, Category, Entry, Episode, Served


def _sequence(entry: Entry) -> int:
    return entry.sequence


class Repeats:
    """Serves one episode's handshakes, listings and pings, any number of times each."""

    def __init__(self, episode: Episode) -> None:
        self._episode = episode
        self._differing: dict[int, dict[str, list[Entry]] | None] = {}  # by the first entry of a request
        self._unused: dict[tuple[int, str, int], deque[Entry]] = {}

    def serve(self, call: Call, reached: Entry | None) -> Served | None:
        """Return the answer that fits this point of the session, or None to leave the call to the gate.

        `reached` is the connection's latest entry that was no listing. A handshake has none.
        """
        gate = self._episode.gate
        if not (entries := gate.recorded(call)):
            return None
        if (key := entries[0].sequence) not in self._differing:
            differ = any(entry.response.body != entries[0].response.body for entry in entries)
            self._differing[key] = self._by_connection(entries) if differ else None
        differing = self._differing[key]
        if reached is None or differing is None:
            return gate.serve(call) or gate.serve_shared(entries[-1], call)
        if self._episode.policy.live_and_fallback:  # the route may be another, so the gate goes by the writes so far
            return None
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
            if served := gate.serve_entry(unused.popleft(), call):
                return served
        return gate.serve_shared(entries[max(end - 1, 0)], call)

    @functools.cached_property
    def _changes(self) -> dict[str, list[Entry]]:
        entries = self._episode.tape.entries
        return self._by_connection([one for one in entries if one.category is Category.MCP_CALL and not one.read_only])

    def _by_connection(self, entries: Sequence[Entry]) -> dict[str, list[Entry]]:
        grouped: dict[str, list[Entry]] = defaultdict(list)
        for entry in entries:
            grouped[self._connection(entry)].append(entry)
        return grouped

    def _connection(self, entry: Entry) -> str:
        return str(Served(self._episode, entry).head().get("connection"))
