"""Makes the order that a recording writes down the order that its program sees."""

from __future__ import annotations

import _thread
import contextlib
import itertools
import threading
from typing import Any

from softprobe_otel._util.forks import renew_in_forked_children
from softprobe_otel._util.waiting import real_thread_function, running_loop
from softprobe_otel.episodes.order.clock import RunClock

_HEAD_START_US, _LONGEST_QUEUE_S = 25_000, 0.1


class Overlaps:
    """Follows which real calls and timers overlap, and lets threads leave overlapping calls one at a time.

    Two threads whose calls end together would otherwise overtake each other after their ends were written down. The
    first has a head start, which ends as soon as it makes its next call, waits, or finishes its job.
    """

    def __init__(self, clock: RunClock) -> None:
        self._clock = clock
        self._counter = itertools.count(1)
        self.events = 0  # changes whenever a call begins or ends, or a timer expires
        self.renew_after_fork()
        renew_in_forked_children(self)

    def renew_after_fork(self) -> None:
        """Forget the parent's calls and threads."""
        self.open_calls: set[int] = set()
        self._queue = _thread.RLock()  # it is only ever waited for with a timeout, so it needs no rank
        self._leader: tuple[int, int, Any] | None = None  # a thread, when its call ended, and a lock that it holds

    def call_began(self) -> int:
        """Note a call's start, and return the ticket for `call_ended`."""
        self.end_head_start()
        self.events = ticket = next(self._counter)
        self.open_calls.add(ticket)
        return ticket

    def call_ended(self, ticket: int, began_us: int) -> bool:
        """Wait for the thread ahead, and return whether anything else happened during the call."""
        self.open_calls.discard(ticket)
        overlapped = self.events != ticket or bool(self.open_calls)
        self.take_lead(began_us)
        return overlapped

    def take_lead(self, began_us: int) -> None:
        """Wait for the head start of a thread that got an answer since `began_us`, and begin this thread's."""
        if threading.active_count() > 1 or self.open_calls:
            self.end_head_start()
            if self._queue.acquire(timeout=_LONGEST_QUEUE_S):
                try:
                    self._follow_leader(began_us)
                finally:
                    self._queue.release()
        self.events = next(self._counter)

    def _follow_leader(self, began_us: int) -> None:
        if (leader := self._leader) and leader[1] >= began_us:
            leader[2].acquire(timeout=max(leader[1] + _HEAD_START_US - self._clock.now_us(), 0) / 1e6)
        (lock := real_thread_function("allocate_lock")()).acquire()
        self._leader = _thread.get_native_id(), self._clock.now_us(), lock
        if loop := running_loop():
            loop.call_soon(_release, lock)

    def end_head_start(self) -> None:
        """Let the next thread leave its call, if it is waiting for this one."""
        if (leader := self._leader) and leader[0] == _thread.get_native_id():
            _release(leader[2])


def _release(lock: Any) -> None:
    with contextlib.suppress(RuntimeError):  # it was released already
        lock.release()
