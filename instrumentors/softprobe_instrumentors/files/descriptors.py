"""Lists the regular files that this process has open for writing."""

from __future__ import annotations

import contextlib
import stat
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from softprobe_otel._util import private_copy

if TYPE_CHECKING:
    import os
else:
    os = private_copy("os")

Signature = tuple[int, int]

_SQLITE_MAGIC = b"SQLite format 3\0"


class OpenFile:
    """A regular file that is open for writing under one descriptor."""

    def __init__(self, number: int, path: str, status: os.stat_result, *, appends: bool) -> None:
        self.number = number
        self.path = path
        self.identity = status.st_dev, status.st_ino
        self.appends = appends
        self.objects: list[Callable[[], Any]] = []  # weak references to its guarded file objects
        self.allowed_writes = 0  # how many came through `os.write` and its relatives

    def signature(self) -> Signature | None:
        """Return the file's size and modification time, or None if the descriptor is no longer this file's."""
        with contextlib.suppress(OSError):
            status = os.fstat(self.number)
            if (status.st_dev, status.st_ino) == self.identity:
                return status.st_size, status.st_mtime_ns
        return None

    def has_changed(self, before: Signature | None) -> bool:
        """Return whether the content may have changed since `signature`. A lock file is touched, but stays empty."""
        now = self.signature()
        return now is not None and before is not None and now != before and bool(now[0] or before[0])

    def is_database(self) -> bool:
        """Return whether the file is an SQLite database, or the write-ahead log of one."""
        with contextlib.suppress(OSError):  # opening it again and closing that would release SQLite's locks
            return self.path.endswith("-wal") or os.pread(self.number, len(_SQLITE_MAGIC), 0) == _SQLITE_MAGIC
        return False

    def is_standard_output(self) -> bool:
        """Return whether `sys.stdout` or `sys.stderr` writes to the descriptor."""
        return self.number in _numbers([sys.stdout, sys.stderr])

    def has_lost_objects(self) -> bool:
        """Return whether a file object has been closed or freed, so that the descriptor may now be another's."""
        return any((one := reference()) is None or not _numbers([one]) for reference in self.objects)

    def live_objects(self, kinds: tuple[type, ...]) -> list[Any]:
        """Return the file objects of these classes that still exist, in the order of the classes."""
        objects = [reference() for reference in self.objects]
        return [one for kind in kinds for one in objects if isinstance(one, kind)]


def open_for_writing() -> Iterator[OpenFile]:
    """Yield the files that have a name and are open for writing, except logs and where the program's output goes."""
    try:
        fcntl, numbers = private_copy("fcntl"), [*map(int, os.listdir("/dev/fd"))]
    except (ImportError, OSError):
        return
    logs = _log_identities()
    for number in numbers:
        with contextlib.suppress(OSError):  # closed meanwhile
            status = os.fstat(number)
            if not stat.S_ISREG(status.st_mode) or not status.st_nlink or (status.st_dev, status.st_ino) in logs:
                continue
            flags = fcntl.fcntl(number, fcntl.F_GETFL)
            if flags & (os.O_WRONLY | os.O_RDWR) and not _is_log_or_journal(path := path_of(number)):
                yield OpenFile(number, path, status, appends=bool(flags & os.O_APPEND))


def path_of(number: int) -> str:
    """Return the path of an open file or folder. Raises OSError."""
    if sys.platform == "darwin":
        fcntl = private_copy("fcntl")
        return os.fsdecode(fcntl.fcntl(number, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return os.readlink(f"/dev/fd/{number}")


def _is_log_or_journal(path: str) -> bool:
    return "log" in os.path.basename(path).lower().split(".")[1:] or path.endswith(("-shm", "-journal"))


def _log_identities() -> set[tuple[int, int]]:
    handlers = [reference() for reference in getattr(sys.modules.get("logging"), "_handlerList", ())]
    streams = [sys.stdout, sys.stderr, *(getattr(handler, "stream", None) for handler in handlers)]
    identities = set()
    for number in {1, 2, *_numbers(streams)}:
        with contextlib.suppress(OSError):
            status = os.fstat(number)
            identities.add((status.st_dev, status.st_ino))
    return identities


def _numbers(streams: list[Any]) -> list[int]:
    numbers = []
    for stream in streams:
        with contextlib.suppress(Exception):  # a stream may be any object of the program's
            numbers.append(int(stream.fileno()))
    return numbers
