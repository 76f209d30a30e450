"""The turns of one served answer."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Iterable

from softprobe_otel._util import waiting
from softprobe_otel.episodes.order.clock import RunClock
from softprobe_otel.episodes.order.schedule import Schedule
from softprobe_otel.episodes.order.timeline import END, Times, Turn, is_call, times_of
from softprobe_otel.tape.format import Entry

_SHORTEST_HELD_US = 1000  # other threads and tasks got nothing done during a shorter call


class HeldAnswer:
    """Holds the parts of an answer, and its end, until their turns. `times` are when they come on this run's clock."""

    def __init__(self, schedule: Schedule, clock: RunClock, recorded: Times, turns: Iterable[Turn]) -> None:
        self._schedule, self._clock, self._recorded = schedule, clock, recorded
        self._shift_us = clock.begin(recorded)
        self._turns = deque(turns)

    @classmethod
    def of(cls, entry: Entry, schedule: Schedule, clock: RunClock) -> HeldAnswer | None:
        """Return the turns of an entry that is being served, or None if it stands for no call."""
        if not is_call(entry):
            clock.reach(entry.start_us)
            return None
        times, turns = times_of(entry), schedule.turns_by_key.get(entry.sequence)
        if turns is not None:
            schedule.look_for_other_processes()
            return cls(schedule, clock, times, turns)
        # It overlapped no call, but the program may have done other work meanwhile.
        if entry.response.end == "complete" and times[-1] - times[0] >= _SHORTEST_HELD_US:
            return cls(schedule, clock, times, [Turn(times[0], times[-1], part=0)])
        held = cls(schedule, clock, times, ())
        clock.reach(times[-1], held._shift_us)
        return held

    @property
    def times(self) -> list[int]:
        """The times of the call's start, its parts and its end, on this run's clock."""
        return [recorded + self._shift_us for recorded in self._recorded]

    def add_last_turn(self, turn: Turn) -> None:
        """Add a turn that is on no tape."""
        self._turns.append(turn)

    def is_held(self, part: int = END) -> bool:
        """Return whether a turn must be taken before this part."""
        return bool(self._turns) and self._turns[0].part <= part

    def is_due(self, part: int, wake: waiting.Wake, *, is_alone: bool = False) -> bool:
        """Return whether the program may have this part now. If not, `wake` is called when it is worth asking again."""
        while self.is_held(part):
            turn = self._turns[0]
            turn.is_alone = is_alone and not self._schedule.has_other_processes()
            if not self._schedule.is_due(turn, wake):
                return False
            self._turns.popleft()
            self._clock.reach(min(turn.at_us, self._recorded[-1]), self._shift_us)
        return True

    def wait(self, part: int = END) -> None:
        """Block until the program may have this part."""
        try:
            while self.is_held(part):
                waiting.block_until(functools.partial(self.is_due, part, is_alone=not waiting.has_other_threads()))
        except BaseException:
            self.give_up()
            raise

    async def wait_async(self, part: int = END) -> None:
        """Suspend the task until the program may have this part."""
        try:
            is_alone = self.is_held(part) and not (waiting.has_other_threads() or waiting.has_other_tasks())
            while self.is_held(part):
                await waiting.suspend_until(functools.partial(self.is_due, part, is_alone=is_alone))
        except BaseException:
            self.give_up()
            raise

    def give_up(self) -> None:
        """Let no other answer wait for what is left of this one."""
        while self._turns:
            self._schedule.finish(self._turns.popleft())
