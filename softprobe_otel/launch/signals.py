"""Passes the supervisor's signals on to the program, so that it gets each one exactly once."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    import subprocess

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
RELAYED = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
_PROBE_WAIT_S = 0.05


class Relay:
    """Ctrl-C, or a kill of the process group, reaches the program by itself; passed on too, it would arrive twice.

    A signal does not say how it was addressed. So an idle shell stands in the same group: if it dies, all were hit.
    It listens from the moment it is made, and keeps what comes before the program has started.
    """

    def __init__(self) -> None:
        self.received: set[int] = set()
        self._program: int | None = None
        self._group_signal_probe: subprocess.Popen[bytes] | None = None
        self._early: list[int] = []
        heeded = [number for number in RELAYED if signal.getsignal(number) != signal.SIG_IGN]
        self._displaced = {number: signal.signal(number, self._relay) for number in heeded}

    def withdraw(self) -> None:
        """Restore the signal handlers that this process had before."""
        for number, handler in self._displaced.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def fork(self) -> int:
        """Fork. The child gets back the earlier handlers before any signal can reach it."""
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, RELAYED)
        try:
            if not (child := os.fork()):
                self.withdraw()
            return child
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    @contextlib.contextmanager
    def towards(self, program: int) -> Iterator[None]:
        """Pass signals on to this process while the block runs, beginning with those that came early."""
        self._start_probe()
        self._program = program
        for number in self._early:
            self._pass_on(number)
        try:
            yield
        finally:
            self._program = None  # the handlers stay, so that a second Ctrl-C cannot break off the sealing
            self._stop_probe()

    def _start_probe(self) -> None:
        import subprocess  # the program is starting up meanwhile

        if os.name == "posix":
            quiet = subprocess.DEVNULL
            with contextlib.suppress(OSError):
                command = ["/bin/sh", "-c", "ulimit -c 0; read _"]
                self._group_signal_probe = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet)

    def _stop_probe(self) -> None:
        probe, self._group_signal_probe = self._group_signal_probe, None
        if probe is not None:
            probe.communicate()

    def _relay(self, number: int, _: object) -> None:
        self.received.add(number)
        if self._program is None:
            self._early.append(number)
            return
        import subprocess

        with contextlib.suppress(subprocess.TimeoutExpired):
            if self._group_signal_probe is not None and self._group_signal_probe.wait(_PROBE_WAIT_S):
                self._stop_probe()
                self._start_probe()
                return
        self._pass_on(number)

    def _pass_on(self, number: int) -> None:
        if self._program is not None and os.name == "posix":
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._program, number)


def exit_as(status: int) -> NoReturn:
    """End this process as the program ended: with its exit code, or for a negative status by its signal."""
    sys.stderr.flush()
    if status < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the program has dumped its own core, if any
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status if status >= 0 else 128 - status)
