"""The time that a run would show if each answer from the tape had taken as long as it did when recorded."""

from __future__ import annotations

from softprobe_otel._util.clock import steady_ns, wall_ns
from softprobe_otel.episodes.order.timeline import Times


class RunClock:
    """Counts microseconds from the run's start. While recording it is the real clock; a replay skips ahead."""

    def __init__(self, started_ns: int, recorded_wall_us: int) -> None:
        self._started_ns = self._reached_ns = started_ns
        self._recorded_wall_us = recorded_wall_us
        self.skipped_us = 0
        self.reached_us = 0  # how far the replay has got in the recording
        self._shift_us = self._served_until_us = self._live_until_us = 0

    def now_us(self) -> int:
        """Return this run's time."""
        return (steady_ns() - self._started_ns) // 1000 + self.skipped_us

    def wall_lead_s(self) -> float:
        """Return by how much the recording's date, where the replay has got to, is ahead of the real one."""
        if not self._recorded_wall_us:
            return 0
        return ((self._recorded_wall_us + self.reached_us) * 1000 + steady_ns() - self._reached_ns - wall_ns()) / 1e9

    def begin(self, times: Times) -> int:
        """Note that something recorded begins, and return what to add to its times to get this run's.

        What overlapped in the recording is shifted alike, and so keeps its order.
        """
        start, end = times[0], times[-1]
        if start >= self._served_until_us or end <= self.reached_us:
            self._shift_us = self.now_us() - start
        self._shift_us = max(self._shift_us, self._live_until_us - start)
        self._served_until_us = max(self._served_until_us, end)
        self.reach(start)
        return self._shift_us

    def reach(self, recorded_us: int, shift_us: int | None = None) -> None:
        """Note that the replay has got to this moment of the recording. With its shift, skip ahead to it."""
        if recorded_us >= self.reached_us:
            self.reached_us, self._reached_ns = recorded_us, steady_ns()
        if shift_us is not None:
            self.skipped_us += max(recorded_us + shift_us - self.now_us(), 0)

    def end_live_call(self) -> int:
        """Note that a real call ends, and return the time."""
        self._live_until_us = self.now_us()
        return self._live_until_us
