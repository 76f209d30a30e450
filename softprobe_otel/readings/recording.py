"""Collects readings, and tapes them before the next call ends: a killed run keeps all that its calls depended on."""

from __future__ import annotations

import os
from collections import deque
from typing import Any

import msgspec

from softprobe_otel._util.clock import steady_ns
from softprobe_otel._util.forks import renew_in_forked_children
from softprobe_otel.episodes.calls import Answer, Call
from softprobe_otel.episodes.episode import Episode
from softprobe_otel.episodes.own_entries import OwnEntries
from softprobe_otel.readings.reader import Reader
from softprobe_otel.readings.stored import EVERY_TASK, ValueRun, has_every_task
from softprobe_otel.readings.zone import Zone, local_zone
from softprobe_otel.tape.format import READINGS, READINGS_TYPE

_MOST_HELD = 50_000


class ReadingsRecorder:
    """Buffers one episode's readings, and writes them to the tape."""

    def __init__(self, episode: Episode) -> None:
        self._episode = episode
        self.zone: Zone | None = None  # as the episode began; a replay repeats the program's own changes to it
        self.waiting: deque[RecordedSequence] = deque()
        self._entries = OwnEntries.of(episode)
        self._entries.add_buffer(self._flush_before)
        episode.at_end.callback(self.flush)
        renew_in_forked_children(self)

    def renew_after_fork(self) -> None:
        """Drop the readings that the parent will tape."""
        while self.waiting:
            self.waiting.pop().take_values()  # the parent tapes these

    def _flush_before(self, call: Call) -> None:
        # Though nothing waits, another thread may still be writing what this call depends on.
        if (self.waiting or self._entries.writers) and call.category not in READINGS:
            self.flush()

    def flush(self) -> None:
        """Tape all buffered readings."""
        with self._entries.writing():
            self._write([self.waiting.popleft() for _ in range(len(self.waiting))])

    def _write(self, sequences: list[RecordedSequence]) -> None:
        entries: dict[Any, tuple[Reader, int, list[ValueRun]]] = {}
        for sequence in sequences:
            reader, since = sequence.reader, sequence.since_ns
            if values := sequence.take_values():
                run = ValueRun(
                    function=reader.function,
                    strand=reader.strand,
                    process=os.getpid(),
                    values=reader.source.encode(values),
                )
                entries.setdefault((reader.source, reader.module), (reader, since, []))[2].append(run)
        naming = {EVERY_TASK: True} if self._episode.state(has_every_task) else {}
        for reader, since, runs in entries.values():
            answer = Answer(
                READINGS_TYPE,
                msgspec.json.encode(runs),
                head=reader.source.about(self.zone or local_zone()) | naming,
            )
            self._entries.tape(reader.call(), answer, since)


class RecordedSequence:
    """The buffered readings of one reader."""

    __slots__ = ("_recording", "_values", "reader", "since_ns")

    def __init__(self, reader: Reader, recording: ReadingsRecorder) -> None:
        self.reader = reader
        self._recording = recording
        self._values: list[Any] = []
        self.since_ns = 0  # when the oldest value that is not taped yet was read

    def read(self, real: Any) -> Any:
        """Buffer a value, and return it."""
        self._values.append(real)
        if not self.since_ns:
            self.since_ns = steady_ns()
            self._recording.waiting.append(self)
        elif len(self._values) >= _MOST_HELD:
            self._recording.flush()
        return real

    def take_values(self) -> list[Any]:
        """Empty the buffer, and return what it held."""
        self.since_ns = 0  # first, so that a value which another thread adds now is not left behind
        values = self._values[:]
        del self._values[: len(values)]
        return values
