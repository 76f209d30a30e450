"""Holds each answer of a replay until its turn.

An answer is released when all that ended during its call in the recording has ended here too, and the program has done
all that it can with that: every thread is blocked. So no recorded time is slept away, and a program that races two
calls sees the same one win.
"""

from __future__ import annotations

import _queue
import _thread
import bisect
import contextlib
import heapq
import itertools
import os
import signal
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence

from softprobe_otel._util import idle
from softprobe_otel._util.clock import real_time, steady_ns
from softprobe_otel._util.forks import renew_in_forked_children
from softprobe_otel._util.unobserved import unobserved
from softprobe_otel._util.waiting import Wake, real_thread_function
from softprobe_otel.episodes.order.timeline import Times, Turn, turns_of_overlapping
from softprobe_otel.episodes.run_report import RunReport
from softprobe_otel.shared_state.run_state import Joined, SharedRunState
from softprobe_otel.tape.format import Entry

# For a call that is not made: as long as the recording took to make it, up to LAG, and GRACE more.
GRACE_S, _LONGEST_LAG_S = 1.0, 2.0
_LONGEST_BUSY_S = 10.0  # a program that is still at work, as on an import, is given this long
_SLACK_S = 0.4  # above the recorded time, for the work that follows an answer, such as a garbage collection
_POLL_S, _RETRY_S, _LINGER_S = 0.003, 0.0002, 0.02


def steady_s() -> float:
    """Return the real monotonic time in seconds, which all processes share."""
    return steady_ns() / 1e9


class Schedule:
    """One process's view of the turns of a replay. A background thread releases them while any is waiting."""

    def __init__(
        self,
        calls: Sequence[Entry],
        timers: Mapping[Hashable, Times],
        run_state: SharedRunState,
        report: RunReport,
        owner: int,
    ) -> None:
        self._turns, self.turns_by_key = turns_of_overlapping(calls, timers)
        self._times = [turn.at_us for turn in self._turns]
        self._next_open = list(range(len(self._turns) + 1))  # leads past the turns that are over
        self._run_state, self._report = run_state, report
        self._log = run_state.log("turns")
        self._owner = owner
        self._first_process = os.getpid()
        self._has_company = False
        self._patience = 1.0  # halved whenever it runs out, so that all waits together are bounded too
        self._slack_s = _SLACK_S  # likewise
        self._passed_over: set[Turn] = set()
        self._last_us = 0
        self._is_closed = False
        self.also_waits: Callable[[Turn], bool] = lambda _: False
        self.renew_after_fork()
        renew_in_forked_children(self)

    def renew_after_fork(self) -> None:
        """Forget the parent's waiting threads and its background thread."""
        self._lock = _thread.RLock()  # the last in the lock order; gevent would replace the one in `threading`
        self._news: _queue.SimpleQueue[None] = _queue.SimpleQueue()
        self._waiting: list[tuple[int, int, Turn]] = []
        self._arrivals = itertools.count()
        self._running_timers: list[int] = []  # a heap of their turns' numbers
        self._has_thread = False
        self._progress = 0

    def has_other_processes(self) -> bool:
        """Return whether another process may be making this run's calls."""
        processes = sys.modules.get("multiprocessing.process")
        has_relatives = bool(processes and (processes._children or processes._parent_process))
        return self._has_company or has_relatives or self._first_process != os.getpid()

    def look_for_other_processes(self) -> None:
        """Find out whether another Python has joined the run."""
        with unobserved():
            self._has_company = self._has_company or self._run_state.events().count(Joined()) > 1

    def is_due(self, turn: Turn, wake: Wake) -> bool:
        """Take a turn and return True, or return False and call `wake` from another thread once it is taken."""
        if not isinstance(self._lock, _thread.RLock):  # eventlet has swapped in a green one, which no thread may share
            self._lock = _thread.RLock()
        with self._lock:
            if turn in self._passed_over:
                self._passed_over.discard(turn)
                self._report.note("some calls that overlapped ended in another order than when they were recorded")
            if turn.is_over or self._is_closed:
                return True
            is_new, turn.wake = turn.wake is None, wake
            if not is_new:
                return False
            if turn.is_alone and not self._waiting and not self._first_missing(turn) and not self.also_waits(turn):
                self.finish(turn)
                return True
            heapq.heappush(self._waiting, (turn.at_us, next(self._arrivals), turn))
            if self._has_thread:
                self._news.put(None)
                return False
            try:  # not a threading.Thread, which the program would see
                with unobserved():
                    real_thread_function("start_new_thread")(self._run, ())
            except RuntimeError:  # Python is shutting down
                self.finish(turn)
                return True
            self._has_thread = True
            return False

    def finish(self, turn: Turn) -> None:
        """Mark a turn as over: it was taken, or will not be."""
        with self._lock:
            if not turn.is_over:
                self._mark(turn)
                self._share(turn, 0)

    def timer_started(self, turn: Turn, seconds: float, gone: Callable[[], bool] | None) -> None:
        """Have later turns wait for a timer that is running, however long it takes."""
        with self._lock:
            turn.runs_until_s, turn.gone = steady_s() + seconds, gone
            if not turn.is_over:
                heapq.heappush(self._running_timers, turn.number)
            self._share(turn, turn.runs_until_s)

    def close(self) -> None:
        """Release all that waits, and hold nothing from now on."""
        with self._lock:
            self._is_closed = True
            self._news.put(None)

    def _mark(self, turn: Turn) -> None:
        turn.is_over, turn.wake = True, None
        if turn.number >= 0:
            self._next_open[turn.number] = turn.number + 1
            self._last_us = turn.at_us
        self._progress += 1
        if self._has_thread:
            self._news.put(None)

    def _share(self, turn: Turn, runs_until_s: float) -> None:
        if turn.number >= 0 and not self._is_closed:
            with contextlib.suppress(OSError), unobserved():  # the run has ended
                self._log.add(b"%d %f\n" % (turn.number, runs_until_s))

    def _catch_up(self) -> None:
        """Learn what the other processes have done."""
        with contextlib.suppress(OSError):
            for number, runs_until_s in map(bytes.split, self._log.new_lines()):
                turn = self._turns[int(number)]
                if float(runs_until_s):
                    turn.runs_until_s = float(runs_until_s)
                elif not turn.is_over and turn.wake is None:
                    self._mark(turn)

    def _first_missing(self, turn: Turn) -> Turn | None:
        """A turn that is not over, and that came during this one's call or is an earlier timer's."""
        while self._running_timers and self._turns[self._running_timers[0]].is_over:
            heapq.heappop(self._running_timers)
        if self._running_timers and self._running_timers[0] < turn.number:
            return self._turns[self._running_timers[0]]
        number, following = bisect.bisect(self._times, turn.since_us), self._next_open
        while following[number] != number:
            following[number] = number = following[following[number]]
        return self._turns[number] if number < turn.number else None

    def _run(self) -> None:
        with unobserved():
            try:
                if hasattr(signal, "pthread_sigmask"):  # signals are for the program's threads
                    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
                while turn := self._next_waiting():
                    if self._wait_until_due(turn):
                        self._release(turn)
            except Exception as error:  # the program must not hang
                self._report.fail(f"the recorded order could not be kept: {error!r}")
                self.close()
                while turn := self._next_waiting():
                    self._release(turn)

    def _first_waiting(self) -> Turn | None:
        with self._lock:
            while self._waiting and self._waiting[0][2].is_over:
                heapq.heappop(self._waiting)
            return self._waiting[0][2] if self._waiting else None

    def _next_waiting(self) -> Turn | None:
        """None ends the thread, so that a program which forks later has none of ours."""
        while self._first_waiting() is None and self._pause(_LINGER_S):
            pass
        with self._lock:
            turn = self._first_waiting()
            self._has_thread = turn is not None
            return turn

    def _pause(self, seconds: float) -> bool:
        """Returns whether there was news."""
        try:
            self._news.get(timeout=seconds)
        except _queue.Empty:
            return False
        while not self._news.empty():
            self._news.get()
        return True

    def _release(self, turn: Turn) -> None:
        with self._lock:
            wake = turn.wake
            if turn.is_over or wake is None:
                return
            self._mark(turn)
        with contextlib.suppress(Exception):  # its event loop has ended
            wake()
        with self._lock:  # last, so that another process finds this one at work
            self._share(turn, 0)

    def _wait_until_due(self, turn: Turn) -> bool:
        """Returns False if something has happened that calls for a fresh look."""
        progress, began, cpu = self._progress, steady_s(), idle.cpu_of_other_threads_s()
        gap_s = max(turn.at_us - max(turn.since_us, self._last_us), 0) / 1e6
        budget_s = gap_s + (self._slack_s if turn.number >= 0 else 0)
        while not self._is_closed:
            with self._lock:
                self._catch_up()
                if self._progress != progress or self._first_waiting() is not turn:
                    return False
                missing = self._first_missing(turn)
            waited_s = steady_s() - began
            if missing is not None:
                if missing.gone and missing.gone():
                    self.finish(missing)
                elif self._is_worth_waiting(turn, missing, waited_s):
                    self._pause(_POLL_S)
                else:
                    self._pass_over(turn, missing)
            elif self.also_waits(turn):
                self._pause(_POLL_S)
            else:
                # A program that never rests gets as much time for its work as it had in the recording.
                has_worked = idle.cpu_of_other_threads_s() - cpu > budget_s or waited_s > _LONGEST_BUSY_S
                if has_worked or self._is_idle(processes=waited_s < budget_s):
                    self._slack_s /= 2 if waited_s > budget_s and turn.number >= 0 else 1
                    with self._lock:
                        self._catch_up()
                        is_first = self._progress == progress and self._first_waiting() is turn
                        return is_first and not self._first_missing(turn) and not self.also_waits(turn)
                real_time.sleep(max(_RETRY_S, waited_s / 20))
        return True

    def _is_idle(self, *, processes: bool) -> bool:
        # The owner counts too: under the kernel's guard, a thread that sends sleeps until the supervisor has answered.
        return idle.others_are_blocked(self._owner if processes else None)

    def _is_worth_waiting(self, turn: Turn, missing: Turn, waited_s: float) -> bool:
        if missing.runs_until_s and steady_s() < missing.runs_until_s + GRACE_S:
            return True
        lag_s = min(max(missing.since_us - self._last_us, 0) / 1e6, _LONGEST_LAG_S)
        # A timer that an idle program has not started was that of a server in this process, which now gets no request.
        if not (turn.is_alone or missing.is_timer) and waited_s < (lag_s + GRACE_S) * self._patience:
            return True
        return waited_s < _LONGEST_BUSY_S * self._patience and not self._is_idle(processes=True)

    def _pass_over(self, turn: Turn, first: Turn) -> None:
        """The program has changed, and does not make these calls now."""
        with self._lock:
            if first.is_timer and first.wake is None:
                self.finish(first)
                return
            while (missing := self._first_missing(turn)) and missing.wake is None:
                if missing.runs_until_s > steady_s():
                    break
                self.finish(missing)
                if not turn.is_alone:
                    self._passed_over.add(missing)
            self._patience /= 1 if turn.is_alone else 2
