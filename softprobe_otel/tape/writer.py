"""Writes tapes: line by line to a journal during a run, then whole and sealed."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec

from softprobe_otel.errors import RecordingError, TapeError
from softprobe_otel.tape.files import (
    SharedFile,
    append,
    earlier_path,
    finished_path,
    partial_path,
    replace_file,
    store_path,
)
from softprobe_otel.tape.format import (
    LARGEST_FILE,
    SCHEMA,
    Entry,
    Setup,
    SetupLine,
    check_of,
    digest_of,
    journal_line,
    sealed_content,
    sealed_trailer,
)
from softprobe_otel.tape.limits import check_limits
from softprobe_otel.tape.reader import contents_of, read_tape, refuse_foreign
from softprobe_otel.tape.store import FolderStore
from softprobe_otel.tape.tape import Tape


class Journal:
    """One process's handle on `NAME.tape.partial`. Each line is one write, so processes need no lock."""

    def __init__(self, path: Path, *, create: bool = False) -> None:
        self._file = SharedFile(path, create=create)  # a late worker must not revive a sealed journal
        descriptor = self._file.take()
        self._identity: os.stat_result | None = os.fstat(descriptor)
        self._kept = descriptor if self._file.is_kept_open else None
        self._file.release(descriptor)
        self._lines = 1  # the first, and those that this process has finished writing

    @staticmethod
    def start(path: Path, setup: Setup) -> None:
        """Create a journal with its first line. The file is new, since an earlier run may still hold the old one."""
        _set_aside(path)
        try:
            with contextlib.closing(Journal(path, create=True)) as journal:
                journal._append(journal_line(SetupLine(journal=SCHEMA, setup=setup)))
        except OSError:
            with contextlib.suppress(OSError):
                path.unlink()
            raise

    def add(self, entry: Entry) -> None:
        """Append an entry."""
        self._append(journal_line(entry, self._lines))
        self._lines += 1

    def add_setup(self, more: Setup) -> None:
        """Append a line that adds to the setup."""
        self._append(journal_line(SetupLine(setup=more)))
        self._lines += 1

    def is_in(self, descriptor: int) -> bool:
        """Return whether the descriptor is open on this journal's file."""
        return self._identity is not None and os.path.samestat(os.fstat(descriptor), self._identity)

    def _append(self, line: bytes) -> None:
        """Append a line. A write after the run's end must fail, and not reach the next recording's journal."""
        if (kept := self._kept) is not None:
            append(kept, line)
            return
        if self._identity is None:
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        descriptor = self._file.take()
        try:
            if not self.is_in(descriptor):
                raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
            append(descriptor, line)
        finally:
            self._file.release(descriptor)

    def close(self) -> None:
        """Close the file. Later writes raise OSError."""
        self._identity = self._kept = None
        self._file.close()


def _set_aside(partial: Path) -> None:
    """Keep the last unfinished recording as `.earlier.partial`, unless the one there is longer."""
    earlier = earlier_path(finished_path(partial))
    if not os.path.lexists(partial):
        return
    if partial.is_symlink() or (earlier.is_file() and earlier.stat().st_size > partial.stat().st_size):
        partial.unlink()
    else:
        partial.replace(earlier)


def _bring_back(tape: Path) -> None:
    """Rename `.earlier.partial` back, if this run left no unfinished recording of its own."""
    with contextlib.suppress(OSError):
        if not os.path.lexists(partial_path(tape)):
            earlier_path(tape).replace(partial_path(tape))


@contextlib.contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    """Hold the right to write the tape at `path`. Refuses a second writer, and a file that is not ours to replace."""
    import filelock

    lock_path = path.with_name(path.name + ".lock")
    lock = filelock.FileLock(lock_path, blocking=False, thread_local=False)
    try:
        if path.exists() and (content := contents_of(path)).strip():
            refuse_foreign(path, content)
        FolderStore(store_path(path)).refuse_link()
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except TapeError as error:
        raise TapeError(f"{error}. It was left as it is; record under another name, or remove it") from None
    except filelock.Timeout:
        raise RecordingError(f"{path} is being recorded by another run") from None
    except OSError as error:
        raise RecordingError(f"{path} cannot be written: {error.strerror}") from None
    owner = os.getpid()
    try:
        yield
    finally:
        if os.getpid() == owner:  # a forked child gets here when it collects its copy of this generator
            _bring_back(path)
            with contextlib.suppress(OSError):
                lock_path.unlink()
            lock.release()


def write_sealed(path: Path, tape: Tape) -> None:
    """Write the tape's own file. Its payloads must be in the store already. One that could not be read again raises."""
    check_limits(tape)
    entries = tape.entries
    content = sealed_content(tape.setup, entries)
    trailer = sealed_trailer(len(entries), digest_of(content))
    if len(content) + len(trailer) > LARGEST_FILE:
        raise TapeError(
            f"{path} would be over {LARGEST_FILE >> 30} GiB, which is the most that a tape's own file holds"
        )
    replace_file(path, content, trailer, scratch_name=finished_path(path).name + ".writing")


def remove_orphans(path: Path, *written: Tape) -> None:
    """Remove the unfinished recording that a successful one has outdated, and the payloads that no file needs now."""
    store, known = FolderStore(store_path(path)), {tape.path: tape for tape in written}
    files = (path, partial_path(path), earlier_path(path))
    # What a damaged tape needs cannot be told, so everything stays. The new tape is whole in any case.
    with contextlib.suppress(TapeError, OSError):
        if path in known and not known[path].setup.failed and not partial_path(path).exists():
            earlier_path(path).unlink(missing_ok=True)
        if store.folder.is_dir():
            tapes = [known.get(file) or read_tape(file) for file in files if file.exists()]
            # Finding the bases of deltas means reading every one, and mostly the entries name them all anyway.
            if not store.holds_just(one for tape in tapes for entry in tape.entries for one in entry.payloads()):
                store.keep_only(set().union(*(tape.payload_names() for tape in tapes)))


def seal_in_place(path: Path, tape: Tape) -> None:
    """Renumber, check and write the entries. The caller is the sole writer, and has stored their payloads."""
    entries = [
        msgspec.structs.replace(entry, sequence=position, check=check_of(entry))
        for position, entry in enumerate(tape.entries, 1)
    ]
    sealed = Tape(tape.setup, entries, FolderStore(store_path(path)), path)
    write_sealed(path, sealed)
    remove_orphans(finished_path(path), sealed)


def save_tape(path: str | os.PathLike[str], tape: Tape) -> None:
    """Seal `tape` at `path`, with its large payloads in the `.cas` folder beside it."""
    target = Path(os.path.realpath(path))
    with sole_writer(finished_path(target)):
        store = FolderStore(store_path(target))
        try:
            for name in tape.payload_names():
                store.write_file(tape.store.file_blocks(name))
            seal_in_place(target, tape)
        except OSError as error:
            raise RecordingError(f"{path} cannot be written: {error.strerror}") from None
