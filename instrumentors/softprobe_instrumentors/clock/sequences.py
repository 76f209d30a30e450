"""One episode's clocks: taped, served, or carried on from where the tape ends."""

from __future__ import annotations

import contextlib
from typing import Any, cast

from softprobe_otel.instrumentor import Category, Episode
from softprobe_otel.readings import (
    WALL,
    CallerKind,
    Clock,
    Read,
    Reader,
    SequenceStore,
    Source,
    in_zone,
    local_zone,
)

DEADLINE = Clock("asyncio.deadline", CallerKind.APPLICATION, "monotonic")


class _Timeline:
    reached = float("-inf")  # the latest time that the program has seen, in seconds
    lead: float | None = None  # by how much that was ahead of the real clock


class ClockSequences(SequenceStore):
    """One episode's clock readings."""

    def __init__(self, episode: Episode) -> None:
        super().__init__(episode)
        self._is_live = episode.plan.options.get("time_policy") == "live"
        self.replays = episode.mode == "replay" and not self._is_live
        self._timelines: dict[str, _Timeline] = {}

    def untaped(self, source: Source, real: Any) -> Any:
        """Give a library the time that the recording had here, so that its tokens and caches expire as they did."""
        if not (self.replays and isinstance(source, Clock) and source is not DEADLINE):
            return real
        clock = self.episode.gate.clock
        lead_s = {WALL: clock.wall_lead_s(), "monotonic": clock.skipped_us / 1e6}.get(source.timeline, 0)
        return real + int(lead_s * source.ticks_per_second)

    def recorded_zone(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which a replay has the recorded time zone. A recording notes its own."""
        if self.replays:
            for entry in self.episode.tape.entries:
                if entry.category is Category.CLOCK and "zone" in (head := entry.response.facts()):
                    return in_zone(head["zone"])
        elif self.recording:
            self.recording.zone = local_zone()
        return contextlib.nullcontext()

    def begin(self, reader: Reader) -> Read:
        """Return the function that tapes or serves a reader's readings."""
        if self._is_live:
            reader.report(self.episode, "live")
            return self.taping(reader) if self.episode.plan.out else lambda real: real
        if not self.replays:
            return self.taping(reader)
        if reader.source is DEADLINE:
            return self._moving(reader)
        serve, tape = self._serving(reader), self.taping(reader)
        return (lambda real: tape(serve(real))) if self.recording else serve

    def _moving(self, reader: Reader) -> Read:
        """A deadline that was worked out from replayed readings is the recorded one, or near it. It is moved."""
        values, tape = iter(self.recorded(reader)), self.taping(reader)
        timeline, is_replayed = self._timelines.setdefault(DEADLINE.timeline, _Timeline()), False

        def read(given: int) -> int:
            nonlocal is_replayed
            lead = int((timeline.lead or 0) * DEADLINE.ticks_per_second)
            if (recorded := next(values, None)) is not None:
                is_replayed = abs(given - recorded) < abs(given + lead - recorded)
            tape(given if is_replayed else given + lead)
            return given - lead if is_replayed else given

        return read

    def _serving(self, reader: Reader) -> Read:
        clock = cast(Clock, reader.source)
        values, rate = iter(self.recorded(reader)), clock.ticks_per_second
        timeline = self._timelines.setdefault(clock.timeline, _Timeline())
        latest: int | None = None
        reported = False

        def read(real: int) -> int:
            nonlocal latest, reported
            value: int | None = next(values, None)
            if value is None:
                # It goes on at the real pace, so a loop that waits for a deadline ends.
                if (lead := timeline.lead) is None:
                    lead = self.episode.gate.clock.wall_lead_s() if clock.timeline == WALL else 0
                value = real + int(lead * rate)
                value = value if latest is None else max(value, latest)
                if not reported:
                    reported = True
                    reader.report(self.episode, "simulated")
            elif value / rate > timeline.reached:
                timeline.lead = (value - real) / rate
            if timeline.lead is not None and value / rate > timeline.reached:
                timeline.reached = value / rate
            latest = value
            return value

        return read
