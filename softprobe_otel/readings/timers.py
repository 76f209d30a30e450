"""The application's sleeps and timed waits. One that expired during a call does so at the same point on replay."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import ClassVar, NamedTuple

from softprobe_otel._util import waiting
from softprobe_otel.episodes.episode import Episode
from softprobe_otel.episodes.order.held_answer import HeldAnswer
from softprobe_otel.episodes.order.timeline import END, Times, Turn, is_call, times_of
from softprobe_otel.episodes.strands import current_strand
from softprobe_otel.errors import TapeError
from softprobe_otel.readings.callers import CallerKind
from softprobe_otel.readings.reader import Reader
from softprobe_otel.readings.recording import ReadingsRecorder, RecordedSequence
from softprobe_otel.readings.sources import Source
from softprobe_otel.readings.stored import body_of, joined
from softprobe_otel.tape.format import Category, holds_readings
from softprobe_otel.tape.tape import Tape

_REPEATING = 3  # from this many timers of one function on, it is polling
_LATE_US = 250_000  # how long a wait that the recording did not see expire is drawn out for a busy program


class Expiry(NamedTuple):
    """A timer that ran out. `number` counts the timers of its function and strand."""

    number: int
    timeout_us: int
    start_us: int
    end_us: int


class _Expiries(Source):
    category: ClassVar[Category] = Category.CLOCK

    def encode(self, values: Sequence[Expiry]) -> str:
        return " ".join(":".join(map("{:_}".format, expiry)) for expiry in values)

    def parse(self, words: list[str]) -> list[Expiry]:
        return [Expiry._make(map(int, word.split(":"))) for word in words]


_SOURCE = _Expiries("timer", CallerKind.APPLICATION)


def recorded_expiries(tape: Tape) -> dict[Hashable, Expiry]:
    """Return a tape's timers by strand, function and number. Raises TapeError."""
    bodies = [body_of(one, tape) for one in tape.entries if one.operation == _SOURCE.operation and holds_readings(one)]
    try:
        runs = joined(bodies)
        return {
            (run.strand, run.function, one.number): one for run in runs for one in _SOURCE.parse(run.values.split())
        }
    except (ValueError, TypeError) as error:
        raise TapeError(f"the timers of {tape.path or 'the tape'} cannot be read: {error}") from None


class Timers:
    """One episode's timers. Get it with `episode.state(Timers)`."""

    def __init__(self, episode: Episode) -> None:
        self.episode = episode
        self._replays = episode.mode == "replay"
        self._expiries = recorded_expiries(episode.tape) if self._replays else {}
        calls = sorted(tuple(times_of(one)) for one in episode.tape.entries if is_call(one)) if self._expiries else []
        self._call_starts = [times[0] for times in calls]
        self._latest_ends = list(itertools.accumulate((times[-1] for times in calls), max))
        self.estimated: set[Timer] = set()  # those that are running, if the tape is too old to hold timers
        if self._replays and not episode.tape.setup.has_order:
            episode.gate.schedule.also_waits = self._outlasts_a_timer

    def start(self, function: str, seconds: float, *, is_sleep: bool, may_hurry: bool) -> Timer:
        """Begin a timer of `function`. `may_hurry` is False if its owner checks the clock when it is woken."""
        episode, strand = self.episode, current_strand(self.episode)
        number = next(strand.sequences.setdefault((_SOURCE, function), itertools.count()))
        timer = Timer(self, Reader(_SOURCE, "", function, strand.name, ""), number, seconds, is_sleep)
        if episode.recorder:
            key = _SOURCE, function, RecordedSequence
            if key not in strand.sequences:
                strand.sequences[key] = RecordedSequence(timer.reader, episode.state(ReadingsRecorder))
            timer.sequence = strand.sequences[key]
        expiry = self._expiries.get(name := (strand.name, function, number))
        if expiry and _are_alike(expiry.timeout_us / 1e6, seconds):
            if may_hurry and number >= _REPEATING and self._is_within_a_call(expiry):
                timer.seconds = 0
            timer.follow((expiry.start_us, expiry.end_us), episode.gate.schedule.turns_by_key[name][0])
        elif expiry:
            episode.gate.schedule.finish(episode.gate.schedule.turns_by_key[name][0])
        elif self._replays and not episode.tape.setup.has_order and not (is_sleep and number >= _REPEATING):
            self.estimated = {one for one in self.estimated.copy() if not one.is_gone()} | {timer}
        return timer

    def _is_within_a_call(self, expiry: Expiry) -> bool:
        """Then the program is polling for something that the tape answers, and its turn is all that matters."""
        before = bisect.bisect(self._call_starts, expiry.start_us)
        is_within = before > 0 and self._latest_ends[before - 1] >= expiry.end_us
        return is_within and not self.episode.policy.live_and_fallback

    def _outlasts_a_timer(self, turn: Turn) -> bool:
        """Whether a running timer must have expired before this call ended, to judge by the call's duration."""
        for timer in self.estimated.copy():
            if (
                not timer.is_gone()
                and (deadline := max(timer.reached_us, turn.since_us) + timer.timeout_us) < turn.at_us
            ):
                timer.estimated_end_us = deadline
                return True
        return False


def _are_alike(recorded_s: float, seconds: float) -> bool:
    """A timeout that was worked out from a deadline varies a little."""
    return abs(recorded_s - seconds) <= 0.05 + recorded_s / 10


class Timer:
    """One sleep or timed wait. If its `seconds` run out, wait for its turn and `expire` it; otherwise `cancel` it."""

    def __init__(self, timers: Timers, reader: Reader, number: int, seconds: float, is_sleep: bool) -> None:
        self._timers, self._gate = timers, timers.episode.gate
        self.reader, self._number, self._is_sleep = reader, number, is_sleep
        self.seconds, self.timeout_us = seconds, round(seconds * 1e6)
        self.sequence: RecordedSequence | None = None
        self.is_gone: Callable[[], bool] = lambda: False  # for an owner that cannot call `cancel`
        self.reached_us, self.estimated_end_us = self._gate.clock.reached_us, 0
        self._start_us, self._end_us = self._gate.clock.now_us(), 0
        self._events, self._overlapped = self._gate.overlaps.events, bool(self._gate.overlaps.open_calls)
        if is_sleep and self.reader.strand and timers.episode.recorder:  # the next call of another strand may follow it
            is_task = waiting.running_loop() or waiting.trio_task()
            self._overlapped = self._overlapped or not is_task or waiting.has_other_tasks()
        self._held: HeldAnswer | None = None
        self._is_recorded = self._has_waited = False

    def follow(self, times: Times, turn: Turn) -> None:
        """Have the timer expire where it did in the recording."""
        self._held, self._is_recorded = HeldAnswer(self._gate.schedule, self._gate.clock, times, [turn]), True
        self._gate.schedule.timer_started(turn, self.seconds, lambda: self.is_gone())  # noqa: PLW0108 (it is set later)

    @property
    def may_be_early(self) -> bool:
        """Whether the recording's wait did not run out, so that this one goes on until `is_due`."""
        episode = self._timers.episode
        return episode.mode == "replay" and episode.tape.setup.has_order and not (self._is_recorded or self._is_sleep)

    def _turn(self) -> HeldAnswer | None:
        if self._held is None and self.may_be_early:  # it comes after all that is waiting
            clock = self._gate.clock
            self._held = HeldAnswer(self._gate.schedule, clock, (clock.reached_us, clock.reached_us), ())
            self._held.add_last_turn(Turn(END - _LATE_US, END))
        return self._held

    def wait_for_turn(self) -> None:
        """Block, after the time has run out, until the timer may expire."""
        if held := self._turn():
            held.wait()

    async def wait_for_turn_async(self) -> None:
        """Suspend the task, after the time has run out, until the timer may expire."""
        if held := self._turn():
            await held.wait_async()

    def is_due(self, wake: waiting.Wake) -> bool:
        """Return whether the timer may expire now. If not, `wake` is called when it is worth asking again."""
        if held := self._turn():
            return held.is_due(END, wake)
        has_waited, self._has_waited = self._has_waited, True
        return has_waited or self.sequence is None or self._gate.overlaps.is_turn_in_loop(self.reader.strand, wake)

    def is_early(self) -> bool:
        """Return whether a timed wait that has run out should go on, since what it awaits may be on its way."""
        if self.may_be_early:
            return not self.is_due(lambda: None)
        ready_us = self._start_us + self.timeout_us
        return self.sequence is not None and not self._gate.overlaps.is_turn(self.reader.strand, ready_us)

    def note_expiry(self) -> None:
        """Take the time at which the timer runs out."""
        if self.sequence is not None:
            overlaps = self._gate.overlaps
            self._overlapped |= bool(overlaps.open_calls) or overlaps.events != self._events
            if self._is_sleep:
                overlaps.end_in_turn(self.reader.strand, self._take_time)
            else:
                overlaps.note_end(self.reader.strand)
                self._take_time()

    def _take_time(self) -> None:
        self._end_us = self._gate.clock.now_us()

    def expire(self) -> None:
        """Note that the program is about to see the timer run out."""
        self._gate.clock.reach(self.estimated_end_us)
        if not self._end_us:
            self.note_expiry()
        # A wait may be for a call of another process, so it is taped though nothing overlapped it here.
        if self.sequence is not None and (self._overlapped or self._is_recorded or not self._is_sleep):
            times = self._held.times if self._held and self._is_recorded else (self._start_us, self._end_us)
            self.sequence.read(Expiry(self._number, self.timeout_us, *times))
        self.cancel()

    def cancel(self) -> None:
        """Let no answer wait for this timer any longer."""
        self.is_gone = lambda: True
        if self._held:
            self._held.give_up()
