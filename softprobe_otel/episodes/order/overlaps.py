"""Makes the order that a recording writes down the order that its program sees."""

from __future__ import annotations

import _thread
import itertools
from collections import deque
from collections.abc import Callable
from typing import Any

from softprobe_otel._util import idle
from softprobe_otel._util.clock import real_time
from softprobe_otel._util.forks import renew_in_forked_children
from softprobe_otel._util.unobserved import unobserved
from softprobe_otel._util.waiting import running_loop
from softprobe_otel.episodes.order.clock import RunClock

_HEAD_START_US, _LONGEST_WAIT_US = 200_000, 100_000
_RETRY_S, _LONGEST_WRITE_S = 0.0002, 2.0
_MOST_ROUNDS = 200  # of an event loop that never rests


class Overlaps:
    """Follows which real calls and timers overlap, and lets the program see their ends one at a time.

    Two that end together would otherwise overtake each other after their ends were written down. So the second waits
    until the program has done what it can with the first, as on replay. It waits only while other work is running.
    """

    def __init__(self, clock: RunClock) -> None:
        self._clock = clock
        self._counter = itertools.count(1)
        self.events = 0  # changes whenever a call begins or ends, or a timer expires
        self._last_end_us = -_HEAD_START_US
        self._last_strand: str | None = None
        self.renew_after_fork()
        renew_in_forked_children(self)

    def renew_after_fork(self) -> None:
        """Forget the parent's calls and threads."""
        self.open_calls: set[int] = set()
        self._queue = _thread.RLock()  # it is only ever waited for with a timeout, so it needs no rank
        self._in_loop: dict[Any, deque[Callable[[], object]]] = {}

    def call_began(self) -> int:
        """Note a call's start, and return the ticket for `call_ended`."""
        self.events = ticket = next(self._counter)
        self.open_calls.add(ticket)
        return ticket

    def call_ended(self, ticket: int) -> bool:
        """Note that a call is about to end, and return whether anything else happened during it."""
        self.open_calls.discard(ticket)
        return self.events != ticket or bool(self.open_calls)

    def _follows_another(self, strand: str) -> bool:
        return strand != self._last_strand and self._last_end_us > self._clock.now_us() - _HEAD_START_US

    def is_turn(self, strand: str, ready_us: int) -> bool:
        """Return whether other threads have rested from the last end, or `strand` has waited long enough for that."""
        is_patient = self._follows_another(strand) and self._clock.now_us() < ready_us + _LONGEST_WAIT_US
        return not (is_patient and _is_busy())

    def note_end(self, strand: str) -> None:
        """Note that a call or timer of `strand` ends now."""
        self._last_end_us, self._last_strand = self._clock.now_us(), strand
        self.events = next(self._counter)

    def end_in_turn(self, strand: str, write: Callable[[], object]) -> None:
        """Wait for the turn of a call or sleep to end, and then `write` it down before any other thread's can end."""
        ready_us = self._clock.now_us()
        is_queued = self._queue.acquire(timeout=_LONGEST_WRITE_S)
        try:
            while _thread._count() and not running_loop() and not self.is_turn(strand, ready_us):
                real_time.sleep(_RETRY_S)
            self.note_end(strand)
            write()
            self._last_end_us = self._clock.now_us()
        finally:
            if is_queued:
                self._queue.release()

    def is_turn_in_loop(self, strand: str, wake: Callable[[], object]) -> bool:
        """Return whether an asyncio loop has rested from the last end. If not, it calls `wake` when it has."""
        loop = running_loop()
        if not (hasattr(loop, "_ready") and (loop in self._in_loop or self._follows_another(strand))):
            return True
        if loop not in self._in_loop:
            self._in_loop[loop] = deque()
            loop.call_soon(self._wake_next, loop)
        self._in_loop[loop].append(wake)
        return False

    def _wake_next(self, loop: Any, rounds: int = 0, was_resting: bool = False) -> None:
        waiting = self._in_loop[loop]
        awaits_thread = not loop._ready and self._clock.now_us() < self._last_end_us + _LONGEST_WAIT_US and _is_busy()
        is_resting = not (awaits_thread or loop._ready)
        rounds += not awaits_thread
        # Twice, since the loop learns only in its next round of what a thread has written to a pipe.
        if (was_resting and is_resting) or rounds > _MOST_ROUNDS:
            waiting.popleft()()
            self._last_end_us, self._last_strand = self._clock.now_us(), None
            rounds, is_resting = 0, False
        if waiting:
            loop.call_soon(self._wake_next, loop, rounds, is_resting)
        else:
            del self._in_loop[loop]


def _is_busy() -> bool:
    with unobserved():
        return bool(_thread._count()) and not idle.others_are_blocked()
