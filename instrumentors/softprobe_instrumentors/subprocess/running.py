"""A command that has started, for real or from the tape, and how the program's waits and signals find it."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import contextlib
import contextvars
import os
import select
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from softprobe_instrumentors.subprocess.descriptors import Descriptor, Outlet, ready
from softprobe_instrumentors.subprocess.hooks import Wait, by_pid, by_popen
from softprobe_instrumentors.subprocess.script import Output
from softprobe_otel._util import ForkSafeLock, LockRank, steady_ns
from softprobe_otel.errors import SoftprobeError
from softprobe_otel.instrumentor import Episode, unobserved


def now() -> float:
    return steady_ns() / 1e9


class Running:
    """Work is done in turns, none of which blocks. Any thread may take one, and ours does when a descriptor stirs."""

    def __init__(self, episode: Episode, operation: str) -> None:
        self.episode = episode
        self.operation = operation
        self.outlets: dict[Output, Outlet] = {}
        self.lock = ForkSafeLock(LockRank.COMMAND)
        self.pid = self.group = 0
        self.error: SoftprobeError | None = None  # for the program's next read or wait
        self.has_thread = True
        self.is_reaped = False
        self._in_turn = self._is_over = False
        self._alarm: tuple[Descriptor, Descriptor] | None = None

    def work(self) -> None:
        raise NotImplementedError

    def interest(self) -> tuple[dict[int, int], float | None] | None:
        """The descriptors and the time after which there may be more work. None when there never will be."""
        raise NotImplementedError

    def drop(self) -> None:
        """Close everything."""
        raise NotImplementedError

    def polled(self, poll: Callable[[], int | None], wait: Callable[[], int]) -> int | None:
        raise NotImplementedError

    def signalled(self, number: int) -> bool:
        """Returns whether the signal is to be sent."""
        raise NotImplementedError

    def gave_up(self, timeout: float | None = None) -> None:
        """The program has stopped waiting for the command, which still runs."""
        raise NotImplementedError

    def reaped(self, status: int) -> int:
        """Returns the status for the program, once all that must come before it has happened."""
        raise NotImplementedError

    def timed(
        self, attempt: Callable[[float], Any], timeout: float | None, expired: type[Exception], reads: bool
    ) -> Any:
        """Wait as the program asked to. `attempt` waits for so many seconds, and then raises `expired`."""
        raise NotImplementedError

    @contextlib.contextmanager
    def awaited(self, wait: Wait) -> Iterator[None]:
        """While the program waits for the command."""
        yield

    def wind_up(self) -> None:
        """The episode is ending."""
        raise NotImplementedError

    def is_over(self) -> bool:
        return self._is_over

    def started(self, popen: Any) -> None:
        self.pid = popen.pid
        with contextlib.suppress(OSError):
            self.group = group if (group := os.getpgid(self.pid)) != os.getpgrp() else 0
        by_pid[self.pid] = by_popen[popen] = self
        self.turn()
        if self._is_over:
            return
        self._alarm = Descriptor.pipe()
        os.set_blocking(self._alarm[1].number, False)
        try:
            # Not a threading.Thread, which the program would find in threading.enumerate() and might join.
            _thread.start_new_thread(contextvars.copy_context().run, (self._serve,))
        except RuntimeError:  # Python 3.12 starts none once the main thread has ended
            self.has_thread = False

    def turn(self, action: Callable[[], object] | None = None) -> None:
        """Catch up, do `action`, and go on from there."""
        with self.lock:
            if self._in_turn:  # a finalizer or a signal handler has come in between
                return
            self._take_turn(action)
            if self._alarm and self._alarm[1]:
                with contextlib.suppress(BlockingIOError):
                    os.write(self._alarm[1].number, b".")

    def _take_turn(self, action: Callable[[], object] | None = None) -> None:
        self._in_turn = True
        try:
            with unobserved():
                self.work()
                if action:
                    action()
                    self.work()
        except Exception as error:
            self.broke(error)
        finally:
            self._in_turn = False
        self._is_over = self.interest() is None
        if self._is_over and self.is_reaped and by_pid.get(self.pid) is self:
            del by_pid[self.pid]
        if self._is_over and not self.has_thread:
            self._close_alarm()

    def broke(self, error: Exception) -> None:
        if self.episode.is_open:
            self.episode.fail(f"{self.operation} could not be followed: {error!r}")
        self.drop()

    def _serve(self) -> None:
        assert self._alarm
        # They are for the program's threads. The public functions make an enum of each, at 200 microseconds in all.
        _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        while True:
            with self.lock:
                self._alarm[0].read()
                self._take_turn()
                if (interest := self.interest()) is None:
                    self._close_alarm()
                    return
            ready(interest[0] | {self._alarm[0].number: select.POLLIN}, interest[1])

    def _close_alarm(self) -> None:
        for end in self._alarm or ():
            end.close()

    def deliver(self, outlets: Sequence[Outlet] | None = None, patience: float | None = None) -> None:
        """Wait until the output is where it was sent: by default, wherever nobody is still to read it."""
        outlets = [outlet for outlet in self.outlets.values() if outlet.urgent] if outlets is None else outlets
        while not self.in_own_turn() and (behind := [outlet for outlet in outlets if outlet.is_behind]):
            stirred = ready(
                {number: e for outlet in behind for number, e in outlet.interest().items()}, patience or 0.1
            )
            if patience and not stirred:
                return
            self.turn()

    def in_own_turn(self) -> bool:
        with self.lock:
            return self._in_turn

    def outlet_interest(self) -> dict[int, int]:
        return {number: events for outlet in self.outlets.values() for number, events in outlet.interest().items()}
