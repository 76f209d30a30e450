"""Keeps a connected UDP socket from sending through `write`, which the filter cannot afford to stop.

The `connect` itself cannot be refused: the C library makes one to sort addresses, and sends nothing. So the socket is
corked. The kernel then queues whatever is written, and drops it when the socket closes. A copy shows if any was.
"""

from __future__ import annotations

import _socket
import contextlib
import fcntl
import os
import termios
from collections.abc import Callable

from softprobe_otel.guard.linux.kernel import system_call
from softprobe_otel.guard.linux.stopped_thread import StoppedThread

_PIDFD_OPEN, _PIDFD_GETFD = 434, 438
_UDP_CORK = 1
_MOST_WATCHED = 256


class CorkedSockets:
    """The sockets that may send nothing, each with the function that reports an attempt."""

    def __init__(self) -> None:
        self._corked: set[str] = set()
        self._watched: dict[str, tuple[_socket.socket, Callable[[], None]]] = {}

    def cork(self, caller: StoppedThread, report: Callable[[], None]) -> None:
        """Cork the socket of a stopped call. Does nothing where the kernel will not hand out a copy of it."""
        if (name := caller.socket()) not in self._corked and (copy := _copy_of_socket(caller)):
            copy.setsockopt(_socket.IPPROTO_UDP, _UDP_CORK, 1)
            self._corked.add(name)
            self._watched[name] = copy, report
            if len(self._watched) > _MOST_WATCHED:
                self._stop_watching(next(iter(self._watched)))

    def uncork(self, caller: StoppedThread) -> bool:
        """Let the socket of a stopped call send again. Returns False if it holds data that may not leave."""
        if (name := caller.socket()) in self._corked and (copy := _copy_of_socket(caller)):
            self._stop_watching(name)
            with contextlib.closing(copy):
                if _has_queued_data(copy):
                    return False
                copy.setsockopt(_socket.IPPROTO_UDP, _UDP_CORK, 0)
            self._corked.discard(name)
        return True

    def finish(self) -> None:
        """Report each socket that was written to."""
        for name in list(self._watched):
            self._stop_watching(name)

    def _stop_watching(self, name: str) -> None:
        if name in self._watched:
            copy, report = self._watched.pop(name)
            with contextlib.closing(copy):
                if _has_queued_data(copy):
                    report()


def _copy_of_socket(caller: StoppedThread) -> _socket.socket | None:
    if (process := system_call(_PIDFD_OPEN, caller.process, 0)) < 0:
        return None
    descriptor = system_call(_PIDFD_GETFD, process, caller.arguments[0] & 0xFFFFFFFF, 0)
    os.close(process)
    return _socket.socket(fileno=descriptor) if descriptor >= 0 else None


def _has_queued_data(sock: _socket.socket) -> bool:
    return any(fcntl.ioctl(sock.fileno(), termios.TIOCOUTQ, bytes(4)))
