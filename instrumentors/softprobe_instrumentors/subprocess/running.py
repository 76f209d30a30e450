"""The base class of recorded and replayed commands."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import contextlib
import contextvars
import os
import select
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from softprobe_instrumentors.subprocess.descriptors import Descriptor, Outlet, ready
from softprobe_instrumentors.subprocess.registry import Wait, by_pid, by_popen
from softprobe_instrumentors.subprocess.script import Output
from softprobe_otel._util import ForkSafeLock, LockRank, steady_ns
from softprobe_otel.errors import SoftprobeError
from softprobe_otel.instrumentor import Episode, unobserved


def now() -> float:
    """Return the real monotonic time in seconds."""
    return steady_ns() / 1e9


class RunningCommand:
    """A non-blocking state machine for one child process.

    Any thread may step it with `pump`; a background thread does when one of its descriptors is ready.
    """

    def __init__(self, episode: Episode, operation: str) -> None:
        self.episode = episode
        self.operation = operation
        self.outlets: dict[Output, Outlet] = {}
        self.lock = ForkSafeLock(LockRank.COMMAND)
        self.pid = self.group = 0
        self.error: SoftprobeError | None = None  # for the program's next read or wait
        self.has_thread = True
        self.is_reaped = False
        self.starter = threading.get_ident()
        self._older_threads = set(threading.enumerate())
        self._is_pumping = self._is_over = False
        self._wakeup_pipe: tuple[Descriptor, Descriptor] | None = None

    def work(self) -> None:
        """Do whatever can be done without blocking."""
        raise NotImplementedError

    def interest(self) -> tuple[dict[int, int], float | None] | None:
        """Return the descriptors to poll and the longest time to wait, or None if no work can follow."""
        raise NotImplementedError

    def close(self) -> None:
        """Close every descriptor that is held for the command."""
        raise NotImplementedError

    def polled(self, poll: Callable[[], int | None], wait: Callable[[], int]) -> int | None:
        """Return the result of the program's `Popen.poll`, given the real `poll` and `wait`."""
        raise NotImplementedError

    def signalled(self, number: int) -> bool:
        """Note a signal that the program sends, and return whether to deliver it."""
        raise NotImplementedError

    def gave_up(self, timeout: float | None = None) -> None:
        """Note that the program has stopped waiting for the command, which still runs."""
        raise NotImplementedError

    def poll_timed_out(self) -> None:
        """Note that a `select`, or a wait for a thread that may be reading the output, has timed out."""
        raise NotImplementedError

    def has_newer_threads(self) -> bool:
        """Return whether a thread is running that was started after the command."""
        return not self._older_threads.issuperset(threading.enumerate())

    def reaped(self, status: int) -> int:
        """Return the wait status for the program, once all that must come before it has happened."""
        raise NotImplementedError

    def timed(
        self, attempt: Callable[[float], Any], timeout: float | None, expired: type[Exception], reads: bool
    ) -> Any:
        """Wait as the program asked to. `attempt` waits for so many seconds, and then raises `expired`."""
        raise NotImplementedError

    @contextlib.contextmanager
    def awaited(self, wait: Wait) -> Iterator[None]:
        """Note, for the length of the block, that the program is waiting for the command."""
        yield

    def wind_up(self) -> None:
        """Finish with the command because the episode is ending."""
        raise NotImplementedError

    def is_over(self) -> bool:
        """Return whether no more work can follow."""
        return self._is_over

    def started(self, popen: Any) -> None:
        """Register the process that `popen` has started, and start the background thread."""
        self.pid = popen.pid
        with contextlib.suppress(OSError):
            self.group = group if (group := os.getpgid(self.pid)) != os.getpgrp() else 0
        by_pid[self.pid] = by_popen[popen] = self
        self.pump()
        if self._is_over:
            return
        self._wakeup_pipe = Descriptor.pipe()
        os.set_blocking(self._wakeup_pipe[1].number, False)
        try:
            # Not a threading.Thread, which the program would find in threading.enumerate() and might join.
            _thread.start_new_thread(contextvars.copy_context().run, (self._pump_in_background,))
        except RuntimeError:  # Python 3.12 starts none once the main thread has ended
            self.has_thread = False

    def pump(self, action: Callable[[], object] | None = None) -> None:
        """Do the pending work, then `action`, then the work that follows from it."""
        with self.lock:
            if self._is_pumping:  # a finalizer or a signal handler has come in between
                return
            self._pump_locked(action)
            if self._wakeup_pipe and self._wakeup_pipe[1]:
                with contextlib.suppress(BlockingIOError):
                    os.write(self._wakeup_pipe[1].number, b".")

    def _pump_locked(self, action: Callable[[], object] | None = None) -> None:
        self._is_pumping = True
        try:
            with unobserved():
                self.work()
                if action:
                    action()
                    self.work()
        except Exception as error:
            self.on_error(error)
        finally:
            self._is_pumping = False
        self._is_over = self.interest() is None
        if self._is_over and self.is_reaped and by_pid.get(self.pid) is self:
            del by_pid[self.pid]
        if self._is_over and not self.has_thread:
            self._close_wakeup_pipe()

    def on_error(self, error: Exception) -> None:
        """Fail the episode for an error in our own work, and close the command's streams."""
        if self.episode.is_open:
            self.episode.fail(f"{self.operation} could not be followed: {error!r}")
        self.close()

    def _pump_in_background(self) -> None:
        assert self._wakeup_pipe
        # They are for the program's threads. The public functions make an enum of each, at 200 microseconds in all.
        _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        while True:
            with self.lock:
                self._wakeup_pipe[0].read()
                self._pump_locked()
                # A library that asked for the current thread, as psutil does on import, has listed this one for good.
                threading._active.pop(threading.get_ident(), None)  # type: ignore[attr-defined]
                if (interest := self.interest()) is None:
                    self._close_wakeup_pipe()
                    return
            ready(interest[0] | {self._wakeup_pipe[0].number: select.POLLIN}, interest[1])

    def _close_wakeup_pipe(self) -> None:
        for end in self._wakeup_pipe or ():
            end.close()

    def deliver(self, outlets: Sequence[Outlet] | None = None, timeout: float | None = None) -> None:
        """Wait until the outlets' output is written. By default, those that the program does not read itself."""
        outlets = [outlet for outlet in self.outlets.values() if outlet.urgent] if outlets is None else outlets
        while not self.is_pumping_here() and (behind := [outlet for outlet in outlets if outlet.is_behind]):
            events = ready({number: e for outlet in behind for number, e in outlet.interest().items()}, timeout or 0.1)
            if timeout and not events:
                return
            self.pump()

    def is_pumping_here(self) -> bool:
        """Return whether this thread is inside `pump`, as a finalizer or a signal handler may be."""
        with self.lock:
            return self._is_pumping

    def outlet_interest(self) -> dict[int, int]:
        """Return the outlets' descriptors and the events to poll them for."""
        return {number: events for outlet in self.outlets.values() for number, events in outlet.interest().items()}
