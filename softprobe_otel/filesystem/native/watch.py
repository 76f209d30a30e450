"""Has Linux report which names are opened, made, moved and removed in some folders.

fanotify says which process it was. Where it is denied, as in Docker, inotify reports the same without that. The layouts
are those of <linux/fanotify.h> and <linux/inotify.h>, which give these events the same bits.
"""

from __future__ import annotations

import _thread
import contextlib
import functools
import struct
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from softprobe_otel._util.real_os import is_open_on, os, private_copy
from softprobe_otel.filesystem.places import is_within

OPENED, MOVED_FROM, MOVED_TO, CREATED, DELETED = 0x20, 0x40, 0x80, 0x100, 0x200
CLOSED_WRITER, OVERFLOWED, IS_FOLDER = 0x8, 0x4000, 0x40000000
RENAMING = MOVED_FROM | MOVED_TO | CREATED | DELETED  # all that changes a folder's names
CHANGING = 0x2 | 0x4 | 0x8 | 0x400 | 0x800  # a write, a new status, a close after writing; the folder is gone or moved

_FAN_FLAGS = 0x1 | 0x2 | 0xC00  # close on exec, never block, report the folder's handle and the name
_FAN_ADD, _FAN_ON_CHILD, _AT_CWD, _HANDLE_BYTES = 1, 0x08000000, -100, 128
_FAN_EVENT, _INOTIFY_EVENT = struct.Struct("=I4xQ4xi"), struct.Struct("=iI4xI")
_FAN_HANDLE_AT = _FAN_EVENT.size + 12  # after the header of the information, and the file system's id
_HIGH_DESCRIPTOR = 200  # so that the program's own files get the numbers that they would get anyway
_RawEvent = tuple[int | bytes, bytes, int, int | None]  # the watched folder's key, the name, the mask, the process


class Event(NamedTuple):
    """What happened to one path. `process` is 0 for some other process, and None if the kernel does not say."""

    path: str
    mask: int
    process: int | None


@functools.cache
def _libc() -> Any:
    import ctypes

    return ctypes.CDLL(None)


class _Queue:
    """One of the kernel's event queues. A process's watches share it, so many episodes take one descriptor."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor, self.process = descriptor, os.getpid()
        self.lock = _thread.RLock()
        self.watches: list[Inotify] = []
        with contextlib.suppress(OSError):
            fcntl = private_copy("fcntl")
            self.descriptor = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, _HIGH_DESCRIPTOR)
            os.close(descriptor)
        self._identity: os.stat_result | None = os.fstat(self.descriptor)
        self.ready = (select := private_copy("select")).poll()
        self.ready.register(self.descriptor, select.POLLIN)

    @property
    def is_open(self) -> bool:
        """Whether events still come. A program may close every descriptor."""
        return is_open_on(self.descriptor, self._identity)

    def join(self, watch: Inotify) -> bool:
        """Add a watch, and return whether the queue is still of use to this process."""
        if self.process != os.getpid():
            return False
        with self.lock:
            if usable := self.is_open:
                watch.hand_out(self)  # earlier events are not the new watch's
                self.watches.append(watch)
            return usable

    def leave(self, watch: Inotify) -> None:
        """Remove a watch, and close the queue after the last."""
        # In a forked child, the lock may belong to a thread that is gone.
        with self.lock if self.process == os.getpid() else contextlib.nullcontext():
            self.watches = [one for one in self.watches if one is not watch]
            if not self.watches:
                if self.is_open:
                    os.close(self.descriptor)
                self._identity = None


_queues: dict[tuple[type, int], _Queue] = {}


class Inotify:
    """Watches files and folders with inotify. Raises OSError if the system has none to give."""

    def __init__(self, mask: int = OPENED | RENAMING) -> None:
        self._mask = mask
        self._paths: dict[int | bytes, str] = {}
        self._events: list[Event] = []
        self._closed = False
        queue = _queues.get((type(self), mask))
        if queue is None or not queue.join(self):
            try:
                descriptor = self._open() if sys.platform == "linux" else -1
            except (ImportError, AttributeError) as error:
                raise OSError(str(error)) from None
            if descriptor < 0:
                raise OSError("the system cannot watch folders")
            queue = _Queue(descriptor)
            queue.watches.append(self)
            _queues[type(self), mask] = queue
        self._queue, self._descriptor = queue, queue.descriptor

    def _open(self) -> int:
        return int(_libc().inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))

    @property
    def is_open(self) -> bool:
        """Whether events still come."""
        return not self._closed and self._queue.is_open

    def add(self, path: str) -> bool:
        """Watch a file, or a folder and the names in it, and return whether that worked."""
        number = _libc().inotify_add_watch(self._descriptor, os.fsencode(path), self._mask)
        if number >= 0:
            self._paths[number] = path
        return bool(number >= 0)

    def forget(self, folder: str) -> None:
        """Drop the events from a folder that has moved away, or from those below it, until they are added."""
        self._paths = {key: path for key, path in self._paths.items() if not is_within(path, folder)}

    def read(self) -> list[Event]:
        """Return the events since the last call, without waiting."""
        if self._closed:
            return []
        with self._queue.lock:
            self.hand_out(self._queue)
            events, self._events = self._events, []
        return events

    def hand_out(self, queue: _Queue) -> None:
        """Give each waiting event to the watches that it concerns. Call it with the queue locked."""
        while queue.ready.poll(0) and queue.is_open:
            for key, raw_name, mask, process in self._decode(os.read(queue.descriptor, 1 << 14)):
                name = os.fsdecode(raw_name.partition(b"\0")[0])
                for watch in queue.watches:
                    if (path := watch._paths.get(key, "")) or mask & OVERFLOWED:
                        full = os.path.join(path, name) if path and name not in ("", ".") else path
                        watch._events.append(Event(full, mask, process))

    def _decode(self, data: bytes) -> Iterator[_RawEvent]:
        at = 0
        while at < len(data):
            number, mask, size = _INOTIFY_EVENT.unpack_from(data, at)
            at += _INOTIFY_EVENT.size + size
            if mask & (self._mask | OVERFLOWED):
                yield number, data[at - size : at], mask, None

    def close(self) -> None:
        """Stop watching."""
        if not self._closed:
            self._closed = True
            self._queue.leave(self)


class Fanotify(Inotify):
    """Watches folders with fanotify, which needs no privileges from Linux 5.13."""

    def _open(self) -> int:
        return int(_libc().fanotify_init(_FAN_FLAGS, os.O_RDONLY))

    def add(self, path: str) -> bool:
        """Watch a folder and the names in it, and return whether that worked."""
        import ctypes

        name, mask = os.fsencode(path), ctypes.c_uint64(self._mask | _FAN_ON_CHILD | IS_FOLDER)
        handle = ctypes.create_string_buffer(struct.pack("=I", _HANDLE_BYTES), 8 + _HANDLE_BYTES)
        if _libc().name_to_handle_at(_AT_CWD, name, handle, ctypes.byref(ctypes.c_int()), 0) < 0:
            return False
        self._paths[_handle_at(handle.raw, 0)] = path
        return bool(_libc().fanotify_mark(self._descriptor, _FAN_ADD, mask, _AT_CWD, name) == 0)

    def _decode(self, data: bytes) -> Iterator[_RawEvent]:
        at = 0
        while at < len(data):
            size, mask, process = _FAN_EVENT.unpack_from(data, at)
            handle = b"" if mask & OVERFLOWED else _handle_at(data, at + _FAN_HANDLE_AT)
            yield handle, data[at + _FAN_HANDLE_AT + len(handle) : at + size], mask, process
            at += size


def _handle_at(data: bytes, at: int) -> bytes:
    return data[at : at + 8 + struct.unpack_from("=I", data, at)[0]]


def watch_for(folders: list[str]) -> Inotify:
    """Return a watch on the folders: by fanotify, if it takes them all. Raises OSError if nothing can watch."""
    with contextlib.suppress(OSError):
        precise = Fanotify()
        if all(map(precise.add, folders)):
            return precise
        precise.close()
    watch = Inotify()
    for folder in folders:
        watch.add(folder)
    return watch
