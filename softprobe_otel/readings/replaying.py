"""Gives each reader its recorded sequence."""

from __future__ import annotations

import contextlib
import os
from collections import deque
from typing import Any

import msgspec

from softprobe_otel._util.locks import ForkSafeLock, LockRank
from softprobe_otel._util.unobserved import unobserved
from softprobe_otel.episodes.episode import Episode
from softprobe_otel.episodes.observer import observers_postponed
from softprobe_otel.errors import TapeError
from softprobe_otel.readings.reader import Reader
from softprobe_otel.readings.stored import ValueRun, body_of, joined
from softprobe_otel.tape import codings
from softprobe_otel.tape.format import holds_readings


class RecordedReadings:
    """Finds the recorded readings of one episode."""

    def __init__(self, episode: Episode) -> None:
        self._lock = ForkSafeLock(LockRank.REPLAYED_READINGS)
        self._episode = episode
        self._indexes: dict[tuple[str, str], list[int]] = {}
        self._unclaimed: dict[tuple[str, str], dict[object, deque[tuple[int, ValueRun]]]] = {}
        self._seeds: dict[str, set[str]] = {}
        self._claimed: set[bytes] = set()
        for index, entry in enumerate(episode.tape.entries):
            if holds_readings(entry):
                with contextlib.suppress(ValueError):
                    request = msgspec.json.decode(episode.tape.canonical_request(entry), type=dict[str, str])
                    self._indexes.setdefault((entry.operation, request.get("module", "")), []).append(index)

    def claim(self, reader: Reader) -> list[Any]:
        """The reader's values. One that the tape does not know takes over the most alike that nobody has taken."""
        key = (reader.source.operation, reader.module)
        if key not in self._indexes:
            return []
        with unobserved(), observers_postponed(), self._lock:
            try:
                if key not in self._unclaimed:
                    self._unclaimed[key] = self._queues_of(self._indexes[key], reader)
                for likeness in _likenesses(reader.function, reader.strand):
                    queue = self._unclaimed[key].get(likeness)
                    while queue:
                        number, run = queue.popleft()
                        if self._take(b"readings:%d:%d" % (self._indexes[key][0], number)):
                            return reader.source.parse(run.values.split())
            except ValueError as error:
                self._episode.fail(f"the tape's readings of {key[0]} in {key[1]} cannot be read: {error}")
            return []

    def seeds(self, operation: str) -> set[str]:
        """The seeds under which a source has sequences."""
        if operation not in self._seeds:
            tape, found = self._episode.tape, set()
            indexes = [index for key, some in self._indexes.items() if key[0] == operation for index in some]
            with contextlib.suppress(ValueError, TapeError), unobserved():
                runs = joined([body_of(tape.entries[index], tape) for index in indexes])
                found = {run.function.partition(" ")[2] for run in runs}
            self._seeds[operation] = found
        return self._seeds[operation]

    def _queues_of(self, indexes: list[int], reader: Reader) -> dict[object, deque[tuple[int, ValueRun]]]:
        episode = self._episode
        bodies = []
        for index in indexes:
            # Other processes may take other sequences of the same entry.
            served = episode.gate.serve_shared(episode.tape.entries[index], reader.call())
            blocks = served.blocks(served.response.body)
            bodies.append(b"".join(codings.decode_leniently(blocks, served.response.coding)))
        queues: dict[object, deque[tuple[int, ValueRun]]] = {}
        for number, run in enumerate(joined(bodies)):
            for likeness in _likenesses(run.function, run.strand):
                queues.setdefault(likeness, deque()).append((number, run))
        return queues

    def _take(self, subject: bytes) -> bool:
        """Of all the readers in all processes that try, one succeeds."""
        if subject in self._claimed:
            return False
        self._claimed.add(subject)
        first = self._episode.run_state.number(subject, process := str(os.getpid()))
        return first is not None and first[1] == process


def _likenesses(function: str, strand: str) -> tuple[object, ...]:
    """The same reader; the same function in another strand; another function under the same `random.seed`."""
    return (function, strand), function, (None, strand, function.partition(" ")[2])
