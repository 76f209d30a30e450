"""The descriptors that we hold between a program and its command. Nothing here ever blocks."""

from __future__ import annotations

import array
import contextlib
import fcntl
import os
import select
import stat
import termios
from collections import deque
from collections.abc import Iterable, Iterator, Mapping

from softprobe_otel._util import renew_in_forked_children, steady_ns

CHUNK = 1 << 16
_GONE = select.POLLERR | select.POLLHUP | select.POLLNVAL


def ready(wanted: Mapping[int, int], seconds: float | None = 0) -> list[tuple[int, int]]:
    """Poll for the wanted events, and return the descriptors that have any. With `seconds` None, block."""
    poller = select.poll()
    for number, events in wanted.items():
        poller.register(number, events)
    return poller.poll(None if seconds is None else min(max(seconds, 0), 3600) * 1000)


class Descriptor:
    """A file descriptor that we own. It is false once closed.

    A `private` one shares its flags with no other, so it can be made non-blocking unnoticed.
    """

    def __init__(self, number: int, *, private: bool = True) -> None:
        self.number = number
        self.private = private
        self.is_for_child = False  # with a preexec_fn, the fork that starts the command runs the handlers too
        renew_in_forked_children(self)

    @classmethod
    def copy_of(cls, number: int, *, private: bool) -> Descriptor:
        """Return a close-on-exec duplicate of `number`, above the standard streams."""
        return cls(fcntl.fcntl(number, fcntl.F_DUPFD_CLOEXEC, 3), private=private)

    @classmethod
    def pipe(cls) -> tuple[Descriptor, Descriptor]:
        """Return the read and write ends of a new pipe."""
        return cls.pair(*os.pipe())

    @classmethod
    def pair(cls, *numbers: int) -> tuple[Descriptor, Descriptor]:
        """Take over two descriptors, moving them off 0, 1 and 2, which a program that closed those may reuse."""
        first, second = (cls(number) if number > 2 else cls.copy_of(number, private=True) for number in numbers)
        for number in numbers:
            if number <= 2:
                os.close(number)
        return first, second

    def __bool__(self) -> bool:
        return self.number >= 0

    def events(self, wanted: int) -> int:
        """Return the poll events that are pending now."""
        return next((events for _, events in ready({self.number: wanted})), 0) if self else select.POLLNVAL

    def read(self, most: int = CHUNK) -> bytes | None:
        """Return the bytes that have arrived: None if there are none yet, and empty at the end."""
        if not self.events(select.POLLIN):
            return None
        try:
            return os.read(self.number, most)
        except BlockingIOError:
            return None
        except OSError:  # how a terminal ends, and a socket that was reset
            return b""

    def unread(self) -> int:
        """Return how many bytes wait in the pipe, or 0 if the system does not tell."""
        count = array.array("i", [0])
        with contextlib.suppress(OSError, ValueError):
            fcntl.ioctl(self.number, termios.FIONREAD, count)
        return count[0]

    def close(self) -> None:
        """Close the descriptor if it is open."""
        number, self.number = self.number, -1
        if number >= 0:
            with contextlib.suppress(OSError):
                os.close(number)

    def renew_after_fork(self) -> None:
        """Close the copy in a forked child, which would keep the pipe's reader from seeing the end."""
        if not self.is_for_child:
            self.close()


class Outlet:
    """Writes to a descriptor as fast as it accepts, and keeps the rest.

    What is written to an `urgent` one (a file, a terminal, our own stdout) must be there when the command has ended.
    """

    def __init__(self, descriptor: Descriptor, *, inherited: bool = False) -> None:
        self.descriptor = descriptor
        self.abandoned = False  # by its reader
        self.active_at = 0.0  # when it was last written to or closed
        mode = os.fstat(descriptor.number).st_mode
        self.urgent = inherited or not (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode))
        self._most = 16 * CHUNK if descriptor.private or stat.S_ISREG(mode) else select.PIPE_BUF
        self._piece = memoryview(b"")
        self._backlog: deque[Iterator[bytes]] = deque()
        self._ending = False
        if descriptor.private:
            os.set_blocking(descriptor.number, False)

    @property
    def is_behind(self) -> bool:
        """Whether some output is still to be written."""
        return bool(self._piece)

    def unread(self) -> int:
        """Return how many bytes the reader has yet to take."""
        return 0 if self.urgent else len(self._piece) + self.descriptor.unread()

    def interest(self) -> dict[int, int]:
        """Return the descriptor and the events to poll it for."""
        return {self.descriptor.number: select.POLLOUT if self._piece else 0} if self.descriptor else {}

    def write(self, pieces: Iterable[bytes]) -> None:
        """Queue the pieces, and write as much as is accepted now."""
        self._backlog.append(iter(pieces))
        self.flush()

    def end(self) -> None:
        """Close it once all is written."""
        self._ending = True
        self.flush()

    def flush(self) -> None:
        """Write as much of the queue as is accepted without blocking."""
        while self.descriptor:
            while not self._piece and self._backlog:
                self._piece = memoryview(next(filter(None, self._backlog[0]), b""))
                if not self._piece:
                    self._backlog.popleft()
            events = self.descriptor.events(select.POLLOUT)
            if events & _GONE:
                self._abandon()
            elif not self._piece and self._ending:
                self.close()
            elif not self._piece or not events or not self._write_some():
                return
        self._backlog.clear()

    def _write_some(self) -> bool:
        try:
            self._piece = self._piece[os.write(self.descriptor.number, self._piece[: self._most]) :]
        except BlockingIOError:
            return False
        except OSError:
            self._abandon()
        self.active_at = steady_ns() / 1e9
        return True

    def _abandon(self) -> None:
        self.abandoned = True
        self.close()

    def close(self) -> None:
        """Close the descriptor and discard what is unwritten."""
        self._piece = memoryview(b"")
        self.descriptor.close()
        self.active_at = steady_ns() / 1e9
