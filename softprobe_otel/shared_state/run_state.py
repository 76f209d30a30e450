"""What the processes of one run share: which entries are used, what secrets are called, and what happened.

Each is an append-only file. The first record on a subject wins, so no process holds a lock that its death could leave.
"""

from __future__ import annotations

import contextlib
import functools
import struct
from collections.abc import Callable
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct

from softprobe_otel._util.forks import renew_in_forked_children
from softprobe_otel._util.locks import ForkSafeLock, LockRank
from softprobe_otel._util.real_os import os
from softprobe_otel.diagnostics import MissDiagnostic
from softprobe_otel.shared_state.closure import ClosureReport, Dependency, closure_of
from softprobe_otel.tape.files import SharedFile, append, create_private

if TYPE_CHECKING:
    from softprobe_otel.shared_state.plan import Plan
    from softprobe_otel.tape.tape import Tape


class Joined(Struct, tag=True):
    """An instrumented Python has started."""


class CleanExit(Struct, tag=True):
    """The program ended by its own choice."""


class Missed(Struct, tag=True):
    """A call that the tape had no answer for."""

    diagnostic: MissDiagnostic
    always_fails: bool = False  # even under `allow_misses`


class UntapedDependency(Struct, tag=True):
    """A dependency that is not on the tape."""

    dependency: Dependency


class Noted(Struct, tag=True):
    """A line for the summary."""

    text: str


class Failed(Struct, tag=True):
    """The recording is not whole, or a process could not join."""

    cause: str


class LateSecret(Struct, tag=True):
    """Enough to find a secret in the entries that ended before it was known, and too little to learn it from."""

    ending: bytes
    length: int
    digest: str
    placeholder: str
    known_from_us: int


Event = Joined | CleanExit | Missed | UntapedDependency | Noted | Failed | LateSecret

_CLAIM = struct.Struct("<II")  # entry index, process id
_NOBODY = 0
_HEALTHY = "healthy"


class SharedLog:
    """An append-only file of a run, and how far this process has read it."""

    def __init__(self, folder: str, name: str) -> None:
        self._file = SharedFile(os.path.join(folder, name))
        self._read_to = 0

    def add(self, record: bytes) -> None:
        """Append a record in one write."""
        descriptor = self._file.take()
        try:
            append(descriptor, record)
        finally:
            self._file.release(descriptor)

    def read_new(self) -> bytes:
        """Return what any process has added since the last call."""
        try:
            descriptor = self._file.take()
        except FileNotFoundError:  # the run's folder is gone, which `events` reports
            return b""
        try:
            size = os.lseek(descriptor, 0, os.SEEK_END) - self._read_to
            os.lseek(descriptor, self._read_to, os.SEEK_SET)
            data = os.read(descriptor, size)
        finally:
            self._file.release(descriptor)
        self._read_to += len(data)
        return data

    def add_and_catch_up(self, record: bytes) -> bytes | None:
        """Append a record, and return what is new, or None if this record is all of it."""
        descriptor = self._file.take()
        try:
            append(descriptor, record)
            end = os.lseek(descriptor, 0, os.SEEK_CUR)
        finally:
            self._file.release(descriptor)
        if end == self._read_to + len(record):
            self._read_to = end
            return None
        return self.read_new()

    def unread(self, size: int) -> None:
        """Step back, so that the next read returns the last `size` bytes again."""
        self._read_to -= size

    def new_lines(self) -> list[bytes]:
        """Return the complete lines that were added since the last call."""
        *lines, unfinished = self.read_new().split(b"\n")
        self.unread(len(unfinished))
        return lines

    def close(self) -> None:
        """Close the file. The next use opens it again."""
        self._file.close()


class SharedRunState:
    """One process's view of the claims, secret numbers and events of its run."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._logs = self._claims, self._names, self._events = [
            SharedLog(folder, n) for n in ("claims", "names", "events")
        ]
        self._lock = ForkSafeLock(LockRank.RUN_STATE)
        self._owners: dict[int, int] = {}
        self._given_back: set[int] = set()
        self._first_unused = 0
        self._numbers: dict[bytes, tuple[int, str]] = {}
        self._seen: list[Event] = []
        self._pid = os.getpid()
        renew_in_forked_children(self)

    @classmethod
    def create(cls, folder: str) -> SharedRunState:
        """Start the shared state of a new run in its empty folder."""
        os.close(create_private(os.path.join(folder, _HEALTHY)))
        return cls(folder)

    def renew_after_fork(self) -> None:
        """Take the child's process id, and drop the descriptors that it inherited."""
        self._pid = os.getpid()
        self.close()  # an inherited descriptor shares its position with the parent's

    def log(self, name: str) -> SharedLog:
        """Return a further shared log with this name. The caller keeps its own threads apart."""
        self._logs.append(log := SharedLog(self._folder, name))
        return log

    def is_held(self, index: int) -> bool:
        """Return whether some process has taken the entry and not given it back."""
        with self._lock:
            if index not in self._owners:
                self._catch_up()
            return index in self._owners

    def claim(self, index: int) -> bool:
        """Take an entry. Of all the threads and processes that try, one succeeds."""
        with self._lock:
            if index in self._owners:
                return False
            news = self._claims.add_and_catch_up(_CLAIM.pack(index, self._pid))
            if news is not None:
                self._take_claims(news)
            return self._owners.setdefault(index, self._pid) == self._pid

    def used(self) -> set[int]:
        """Return the indexes of the entries that any process has taken."""
        with self._lock:
            self._catch_up()
            return self._owners.keys() | self._given_back

    def held(self) -> set[int]:
        """Return the indexes of the entries that were taken and not given back."""
        with self._lock:
            self._catch_up()
            return set(self._owners)

    def give_back(self, indexes: set[int]) -> None:
        """Let entries be taken again."""
        with self._lock:
            self._claims.add(b"".join(_CLAIM.pack(index, _NOBODY) for index in indexes))
            self._catch_up()

    def first_unused(self) -> int:
        """Return the lowest index that no process has taken."""
        with self._lock:
            self._catch_up()
            while self._first_unused in self._owners:
                self._first_unused += 1
            return self._first_unused

    def _catch_up(self) -> None:
        self._take_claims(self._claims.read_new())

    def _take_claims(self, news: bytes) -> None:
        unfinished = len(news) % _CLAIM.size
        self._claims.unread(unfinished)
        for index, pid in _CLAIM.iter_unpack(news[: len(news) - unfinished]):
            if pid != _NOBODY:
                self._owners.setdefault(index, pid)
            elif self._owners.pop(index, None):
                self._given_back.add(index)
                self._first_unused = min(self._first_unused, index)

    def number(self, subject: bytes, label: str | None) -> tuple[int, str] | None:
        """Return a subject's number and label, the same in every process. With no label, only look it up."""
        with self._lock:
            if label is not None and subject not in self._numbers:
                self._names.add(b"%b %b\n" % (subject, label.encode()))
            for line in self._names.new_lines():
                known, _, known_label = line.partition(b" ")
                self._numbers.setdefault(known, (len(self._numbers) + 1, known_label.decode()))
            return self._numbers.get(subject)

    def post(self, event: Event) -> None:
        """Add an event for the run's owner. If it cannot be written, the run fails."""
        with self._lock:
            try:
                self._events.add(msgspec.json.encode(event) + b"\n")
            except OSError:
                # Removing a file needs no space, so even a full disk cannot hide a failure.
                with contextlib.suppress(OSError):
                    os.unlink(os.path.join(self._folder, _HEALTHY))

    def events(self) -> list[Event]:
        """Return the events that all processes have posted so far."""
        with self._lock:
            if not os.path.exists(os.path.join(self._folder, _HEALTHY)):
                return [Joined(), Failed(f"the run's notes in {self._folder} were lost; is that disk full?")]
            self._seen += [msgspec.json.decode(line, type=Event) for line in self._events.new_lines()]
            return list(self._seen)

    def closure(self, plan: Plan, tape: Tape) -> Callable[[], ClosureReport]:
        """Return a function that builds the closure report as of now. Many runs never call it."""
        entries = tape.entries[:]
        if plan.mode == "replay":
            entries = [entries[index] for index in sorted(self.used())]
        others = dict.fromkeys(event.dependency for event in self.events() if isinstance(event, UntapedDependency))
        return functools.partial(closure_of, plan.episode_id, entries, others)

    def close(self) -> None:
        """Close every log."""
        for log in self._logs:
            log.close()
