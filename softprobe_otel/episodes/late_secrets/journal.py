"""Takes a secret out of the journal as soon as it is known to be one, since a killed run is never sealed.

Other threads and processes go on appending meanwhile. So a line is added again without the secret, and then blanked.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import msgspec

from softprobe_otel._util.clock import steady_ns
from softprobe_otel._util.real_os import open_file, os, private_copy
from softprobe_otel._util.unobserved import unobserved
from softprobe_otel.episodes.late_secrets.digests import digests_of
from softprobe_otel.episodes.late_secrets.entries import Rewriter
from softprobe_otel.errors import TapeError
from softprobe_otel.shared_state.plan import Plan
from softprobe_otel.shared_state.run_state import Joined, LateSecret, SharedRunState
from softprobe_otel.tape.files import store_path
from softprobe_otel.tape.format import Entry, Setup, SetupLine, journal_line
from softprobe_otel.tape.reader import read_record
from softprobe_otel.tape.store import FolderStore
from softprobe_otel.tape.tape import Tape
from softprobe_otel.tape.writer import Journal

_BLANK = journal_line(SetupLine(setup=Setup())).rstrip()
_WITHDRAWN = "withdrawn"
# Each search reads the whole journal, and a program may sign a new token for every call.
_FREE_NS = 1_000_000_000
_SHARE_OF_RUN = 0.05

Line = tuple[int, int, Entry | SetupLine]  # offset, length, record


class JournalScrubber:
    """Removes newly learnt secrets from a journal that is still being written."""

    def __init__(self, plan: Plan, path: Path, journal: Journal, run_state: SharedRunState) -> None:
        self._plan, self._path, self._journal, self._run_state = plan, path, journal, run_state
        self._due: list[LateSecret] = []
        self._spent_ns = 0

    def learnt(self, value: str, placeholder: str) -> bool:
        """Remove a secret, and return whether lines were replaced.

        If so, no payload that was stored until now may be a delta's base.
        """
        began = steady_ns()
        elapsed = began - self._plan.started_ns
        for digest in digests_of(value, placeholder, elapsed // 1000):
            self._run_state.post(digest)
            self._due.append(digest)
        if self._spent_ns > _FREE_NS + elapsed * _SHARE_OF_RUN:
            return False
        due, self._due = self._due, []
        try:
            with unobserved(), _locked(self._path) as file:
                return self._scrub(file, due)
        except (OSError, ImportError, TapeError):  # sealing does it all again, and reports what fails
            return False
        finally:
            self._spent_ns += steady_ns() - began

    def _scrub(self, file: IO[bytes], secrets: list[LateSecret]) -> bool:
        header = file.readline()
        if not self._journal.is_in(file.fileno()):  # this process has outlived its run
            return False
        first, lines = msgspec.json.decode(header, type=SetupLine).setup, list(_lines(file, len(header)))
        store = FolderStore(store_path(self._path))
        tape = Tape(Setup(ignore=first.ignore), [record for *_, record in lines if isinstance(record, Entry)], store)
        rewriter = Rewriter(tape, secrets, FolderStore(store.folder))
        dirty = {id(entry): entry for entry in tape.entries if rewriter.holds_secret(entry)}
        files = _files_of(dirty.values(), store)
        changed = []
        for line in lines:
            record = line[2]
            if isinstance(record, SetupLine):
                given, record.setup.input = record.setup.input, rewriter.value(record.setup.input)
                changed += [line] if record.setup.input is not given else []
            elif id(record) in dirty or (files and files & _files_of([record], store)):  # or is a delta on one
                rewriter.rewrite(record)
                record.sequence = 0
                changed.append(line)
        if tape.setup.credentials:
            self._journal.add_setup(Setup(credentials=tape.setup.credentials))
        for offset, length, record in changed:
            record.check = ""
            self._journal.add(record) if isinstance(record, Entry) else self._journal.add_setup(record.setup)
            file.seek(offset)
            file.write(_BLANK.ljust(length))
            file.flush()
        if files and self._run_state.events().count(Joined()) <= 1:  # another process might build a delta on one
            self._withdraw(files - tape.payload_names(), store)
        return bool(changed)

    def _withdraw(self, files: set[str], store: FolderStore) -> None:
        """Keep payload files out of a killed run's `.partial`. They stay, since a thread's next entry may need one."""
        os.makedirs(folder := store.folder / _WITHDRAWN, exist_ok=True)
        for name in files:
            os.replace(store.folder / name, folder / name)


def put_back(journal: Tape) -> None:
    """Restore the withdrawn payloads before sealing, if an entry needs one after all."""
    if os.path.isdir(folder := store_path(journal.path or Path()) / _WITHDRAWN):
        try:
            journal.payload_names(verify=True)
        except TapeError:
            for name in os.listdir(folder):
                os.replace(folder / name, folder.parent / name)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[IO[bytes]]:
    """Open the journal under a lock, since two processes that replaced one line would each add it."""
    fcntl = private_copy("fcntl")
    with open_file(path, "r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield file
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # a child that was forked meanwhile keeps the file open


def _lines(file: IO[bytes], offset: int) -> Iterator[Line]:
    for line in file.read().split(b"\n")[:-1]:
        with contextlib.suppress(ValueError, RecursionError):  # a write that a crash has torn
            yield offset, len(line), read_record(line)
        offset += len(line) + 1


def _files_of(entries: Iterable[Entry], store: FolderStore) -> set[str]:
    return Tape(Setup(), list(entries), store).payload_names()
