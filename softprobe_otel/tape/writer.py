"""Writes tapes: line by line to a journal during a run, then whole and sealed."""

import contextlib
import errno
from collections.abc import Iterator
from pathlib import Path

import msgspec

from softprobe_otel._util.real_os import is_open_on, os
from softprobe_otel.errors import RecordingError, TapeError
from softprobe_otel.tape.files import (
    SCRATCH_SUFFIX,
    SharedFile,
    append,
    earlier_path,
    finished_path,
    partial_path,
    remove_file,
    replace_file,
    store_path,
    unnamed_file,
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
from softprobe_otel.tape.reader import contents_of, read_tape_file, refuse_foreign
from softprobe_otel.tape.store import FolderStore
from softprobe_otel.tape.tape import Tape
from softprobe_otel.tape.work_folder import WorkFolder


class Journal:
    """One process's handle on a run's journal. Each line is one write, so processes need no lock."""

    def __init__(self, path: Path, *, create: bool = False) -> None:
        self._file = SharedFile(path, create=create)  # a late worker must not revive a sealed journal
        self._file.release(self._file.take())
        self._is_open = True
        self._lines = 1  # the first, and those that this process has finished writing

    @staticmethod
    def start(path: Path, setup: Setup) -> None:
        """Create a journal with its first line, in a folder that has none."""
        with contextlib.closing(Journal(path, create=True)) as journal:
            journal._append(journal_line(SetupLine(journal=SCHEMA, setup=setup)))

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
        return self._is_open and is_open_on(descriptor, self._file.identity)

    def _append(self, line: bytes) -> None:
        if not self._is_open:
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        descriptor = self._file.take()
        try:
            append(descriptor, line)
        finally:
            self._file.release(descriptor)

    def close(self) -> None:
        """Close the file. Later writes raise OSError."""
        self._is_open = False
        self._file.close()


@contextlib.contextmanager
def sole_writer(path: Path) -> Iterator[WorkFolder]:
    """Hold the right to write the tape at `path`, and yield its work folder. Nothing appears beside the tape.

    It refuses a second writer, a file that is not ours to replace, and a folder that cannot be written.
    """
    try:
        check_replaceable(path)
        _check_writable(path.parent)
    except OSError as error:
        raise RecordingError(f"{path} cannot be written: {error.strerror}") from None
    try:
        if not (work := WorkFolder(path)).acquire():
            raise RecordingError(f"{path} is being recorded by another run")
    except OSError as error:
        raise RecordingError(f"the working files for {path} cannot be written: {error}") from None
    try:
        yield work
    finally:
        work.release()


def check_replaceable(path: Path) -> None:
    """Raise TapeError if what is at `path` is not a tape, or its store is a link."""
    try:
        if os.path.exists(path) and (content := contents_of(path)).strip():
            refuse_foreign(path, content)
        FolderStore(store_path(path)).refuse_link()
    except TapeError as error:
        raise TapeError(f"{error}. It was left as it is; record under another name, or remove it") from None


def _check_writable(folder: Path) -> None:
    """Raise OSError now, and not after the run. The folder is not made yet, since the program would see it."""
    with unnamed_file(next(filter(os.path.lexists, (folder, *folder.parents)))) as file:
        file.write(b"?")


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
    replace_file(path, content, trailer, scratch_name=finished_path(path).name + SCRATCH_SUFFIX)


def remove_orphans(path: Path, *written: Tape) -> None:
    """Remove the unfinished recording that a successful one has outdated, and the payloads that no file needs now."""
    store, known = FolderStore(store_path(path)), {tape.path: tape for tape in written}
    files = (path, partial_path(path), earlier_path(path))
    # What a damaged tape needs cannot be told, so everything stays. The new tape is whole in any case.
    with contextlib.suppress(TapeError, OSError):
        if path in known and not known[path].setup.failed and not os.path.exists(partial_path(path)):
            remove_file(earlier_path(path))
        if os.path.isdir(store.folder):
            tapes = [known.get(file) or read_tape_file(file) for file in files if os.path.exists(file)]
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


def copy_payloads(tape: Tape, path: Path) -> FolderStore:
    """Make the folder of the tape at `path`, put all that `tape` needs in its store, and return that."""
    os.makedirs(path.parent, exist_ok=True)
    store = FolderStore(store_path(path))
    for name in tape.payload_names():
        store.copy_file(tape.store, name)
    return store


def save_tape(path: str | os.PathLike[str], tape: Tape) -> None:
    """Seal `tape` at `path`, with its large payloads in the `.cas` folder beside it."""
    target = Path(os.path.realpath(path))
    with sole_writer(finished_path(target)):
        try:
            copy_payloads(tape, target)
            seal_in_place(target, tape)
        except OSError as error:
            raise RecordingError(f"{path} cannot be written: {error.strerror}") from None
