"""Keeps a tape's journal, new payloads and lock out of the program's sight while the tape is being written.

Beside the tape, the program and its commands would list, commit, stash and delete them. So they lie under
`private_root()`, named by a digest of the tape's path, and whoever takes the lock next finds what a killed run left.
"""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterator
from pathlib import Path

from softprobe_otel._util.file_locks import FileLock
from softprobe_otel._util.real_os import os, read_file, remove_tree
from softprobe_otel.errors import TapeError
from softprobe_otel.tape.files import (
    SCRATCH_SUFFIX,
    earlier_path,
    finished_path,
    partial_path,
    private_root,
    remove_file,
    replace_file,
    store_path,
)
from softprobe_otel.tape.format import with_line_count
from softprobe_otel.tape.store import FolderStore

_LOCK_SUFFIX = ".lock"


class WorkFolder:
    """The working files of the one run that may write a tape."""

    def __init__(self, tape: Path, root: str | None = None) -> None:
        self.tape, self.root = tape, root or private_root()
        self._folder = os.path.join(self.root, hashlib.sha256(os.fsencode(tape)).hexdigest()[:32])
        self._lock = FileLock(self._folder + _LOCK_SUFFIX)
        self._holder = 0
        self.journal = Path(self._folder, "journal.partial")

    @property
    def is_in_use(self) -> bool:
        """Whether a run has taken the folder and not given it up. That run may be dead."""
        return os.path.exists(self._lock.path)

    def acquire(self) -> bool:
        """Take the folder, unless a live run has it. What a killed run left there becomes the tape's `.partial`."""
        # Held while a killed run is recovered, so that nobody takes whoever does that for a second recorder.
        with FileLock(os.path.join(self.root, "recovery")):
            if not self._lock.acquire(wait=False):
                return False
            try:
                self._hand_over()
                self._lock.write(b"%d %b" % (os.getpid(), os.fsencode(self.tape)))
                os.mkdir(self._folder, 0o700)
            except BaseException:
                self._lock.release(remove=not os.path.exists(self.journal))
                raise
        self._holder = os.getpid()
        return True

    def release(self) -> None:
        """Give the folder up. A journal that is still there becomes the `.partial`, or else waits for a later try."""
        if self._holder == os.getpid():  # and not a forked child
            self._holder = 0
            try:
                with contextlib.suppress(OSError, TapeError):
                    self._hand_over()
            finally:
                self._lock.release(remove=not os.path.exists(self.journal))

    def recover(self) -> None:
        """Turn what a killed run left into the tape's `.partial`. It does nothing to a live run, and never raises."""
        with contextlib.suppress(OSError), FileLock(os.path.join(self.root, "recovery")):
            if self._lock.acquire(wait=False):
                self._holder = os.getpid()
                self.release()

    def _hand_over(self) -> None:
        """Copy the journal and its payloads to their places beside the tape, and then remove the folder."""
        if os.path.exists(self.journal) and b"\n" in (lines := read_file(self.journal)):
            os.makedirs(self.tape.parent, exist_ok=True)
            payloads, store = FolderStore(store_path(self.journal)), FolderStore(store_path(self.tape))
            store.refuse_link()
            for name in payloads.names():  # listed after the lines were read, so that none of theirs is missing
                with contextlib.suppress(TapeError):  # one that was still being written is on no line
                    store.write_file(payloads.file_blocks(name))
            with replacing_partial(self.tape) as partial:
                replace_file(partial, with_line_count(lines), scratch_name=self.tape.name + SCRATCH_SUFFIX)
        remove_file(self.journal)  # first, or a kill could leave it without its payloads
        if os.path.isdir(self._folder):
            remove_tree(self._folder)


@contextlib.contextmanager
def replacing_partial(tape: Path) -> Iterator[Path]:
    """Yield the path for a new `.partial`. The last one is kept as `.earlier.partial`, unless that one is longer."""
    partial, earlier = partial_path(tape), earlier_path(tape)
    is_worth_keeping = os.path.isfile(partial) and not os.path.islink(partial)
    if is_worth_keeping and not (os.path.isfile(earlier) and os.path.getsize(earlier) > os.path.getsize(partial)):
        os.replace(partial, earlier)
    try:
        yield partial
    finally:
        if is_worth_keeping and not os.path.lexists(partial):
            os.replace(earlier, partial)


def unfinished_recording(file: Path) -> Path:
    """Return the file that holds the newest unfinished recording of a tape, after recovering a killed run's.

    That is the journal of a run in progress, and otherwise the `.partial` file, which may not exist.
    """
    with contextlib.suppress(OSError):
        work = WorkFolder(finished_path(Path(os.path.realpath(file))))
        if work.is_in_use:
            work.recover()
            if os.path.exists(work.journal):
                return work.journal
    return partial_path(finished_path(file))


def recover_runs_of(process: int, root: str) -> bool:
    """Give each tape that a process was writing its `.partial`. While that process lives, only return False."""
    with contextlib.suppress(ProcessLookupError):
        os.kill(process, 0)
        if not _is_zombie(process):
            return False
    for name in os.listdir(root):
        with contextlib.suppress(OSError):
            if name.endswith(_LOCK_SUFFIX):
                owner, _, tape = read_file(os.path.join(root, name)).partition(b" ")
                if owner == b"%d" % process:
                    WorkFolder(Path(os.fsdecode(tape)), root).recover()
    return True


def _is_zombie(process: int) -> bool:
    try:
        return read_file(f"/proc/{process}/stat").rpartition(b")")[2].split()[0] in (b"Z", b"X")
    except OSError:
        return False
