"""Where a tape's files live, and how they reach the disk whole and private."""

import contextlib
import errno
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from softprobe_otel._util.real_os import is_open_on, is_private, open_file, os

PARTIAL_SUFFIX = ".partial"
SCRATCH_PREFIX = ".writing-"
_EARLIER_SUFFIX = ".earlier" + PARTIAL_SUFFIX
SCRATCH_SUFFIX = ".writing"
# Added to a tape's name, these give all else that a recording may put beside it.
COMPANION_SUFFIXES = (PARTIAL_SUFFIX, _EARLIER_SUFFIX, ".cas", SCRATCH_SUFFIX)
_MOST_KEPT_OPEN = 64
_kept_open: dict["SharedFile", tuple[int, os.stat_result]] = {}


def partial_path(tape: Path) -> Path:
    """Return the path of the tape's unfinished recording."""
    return tape.with_name(tape.name + PARTIAL_SUFFIX)


def earlier_path(tape: Path) -> Path:
    """Return where an unfinished recording is kept, from the start of the next until one succeeds."""
    return tape.with_name(tape.name + _EARLIER_SUFFIX)


def finished_path(file: Path) -> Path:
    """Return the tape that `file` is, or is an unfinished recording of."""
    suffix = _EARLIER_SUFFIX if file.name.endswith(_EARLIER_SUFFIX) else PARTIAL_SUFFIX
    return file.with_name(file.name.removesuffix(suffix) or file.name)


def store_path(tape: Path) -> Path:
    """Return the tape's payload folder, which its unfinished recordings share."""
    return tape.with_name(finished_path(tape).name + ".cas")


def private_root() -> str:
    """Return this user's folder for the working files of recordings, and make it if need be. Raises OSError.

    TMPDIR comes last: it may lie in the project, programs list and empty it, and a restart often clears it.
    """
    name = f"softprobe-otel-{os.getuid() if os.name == 'posix' else 'work'}"
    state = os.environ.get("XDG_STATE_HOME", "")
    for parent in filter(os.path.isabs, (state, "/var/tmp" if os.name == "posix" else "")):
        with contextlib.suppress(OSError):
            return _private_folder(os.path.join(parent, name))
    temporary = os.path.abspath(tempfile.gettempdir())
    named = ("/tmp", *(os.environ.get(variable) for variable in ("TMPDIR", "TEMP", "TMP")))
    # Python's last resort is the current folder, where the program would see, commit and delete our files.
    if temporary == os.getcwd() and temporary not in map(os.path.abspath, filter(None, named)):
        raise OSError("only the current folder can be written, and the program would see the working files there")
    return _private_folder(os.path.join(temporary, name))


def _private_folder(path: str) -> str:
    if not os.path.lexists(path):
        os.makedirs(path, 0o700, exist_ok=True)
    if not is_private(path) or not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, "it must be a writable folder that no other user can enter", path)
    return path


def unnamed_file(folder: str | Path) -> IO[bytes]:
    """Open a new file on the folder's disk that has no name, and so ends when it is closed."""
    with contextlib.suppress(OSError, AttributeError):  # few systems and file systems can
        return open_file(os.open(folder, os.O_RDWR | os.O_TMPFILE, 0o600), "w+b")
    path = os.path.join(folder, SCRATCH_PREFIX + os.urandom(8).hex())
    on_windows = getattr(os, "O_BINARY", 0) | getattr(os, "O_TEMPORARY", 0)
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | on_windows, 0o600)
    if not on_windows:
        os.unlink(path)
    return open_file(descriptor, "w+b")


def remove_file(path: str | Path) -> None:
    """Remove a file or a link, if there is one."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def open_for_appending(path: str | Path, *, create: bool = True) -> int:
    """Open a descriptor whose every write lands whole at the end of the file, whichever process makes it."""
    return os.open(path, os.O_RDWR | os.O_APPEND | (os.O_CREAT if create else 0) | getattr(os, "O_BINARY", 0), 0o600)


def create_private(path: str) -> int:
    """Create a file that only its owner can read, and return its descriptor.

    Raises FileExistsError, even for a link.
    """
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0), 0o600)


class SharedFile:
    """A file that a run's processes append to. Each `take` of its descriptor is followed by a `release`.

    A process keeps only so many open. Any further one is opened for each use, so that hundreds of concurrent episodes
    leave the program its descriptors.
    """

    def __init__(self, path: str | Path, *, create: bool = True) -> None:
        self._path, self._create = path, create
        self.identity: os.stat_result | None = None  # of the file, once it has been opened
        self._for_one_use: set[int] = set()

    def take(self) -> int:
        """Return a descriptor for the file. It is opened if need be, also after the program has closed ours."""
        if (kept := _kept_open.get(self)) is not None:
            if is_open_on(*kept):
                return kept[0]
            _kept_open.pop(self, None)
        descriptor = open_for_appending(self._path, create=self._create)
        opened = descriptor, os.fstat(descriptor)
        self.identity = self.identity or opened[1]
        if not os.path.samestat(opened[1], self.identity):  # a late write must not reach the next run's file
            os.close(descriptor)
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        if len(_kept_open) >= _MOST_KEPT_OPEN or _kept_open.setdefault(self, opened) is not opened:
            self._for_one_use.add(descriptor)
        return descriptor

    def release(self, descriptor: int) -> None:
        """Close a descriptor from `take`, unless it is kept open."""
        if descriptor in self._for_one_use:
            self._for_one_use.remove(descriptor)
            os.close(descriptor)

    def close(self) -> None:
        """Close the descriptor that is kept open, if any."""
        if (kept := _kept_open.pop(self, None)) is not None and is_open_on(*kept):
            os.close(kept[0])


def append(descriptor: int, data: bytes) -> None:
    """Write all of `data`, or raise OSError."""
    written = os.write(descriptor, data)
    while written < len(data):  # on a full disk, it is the next write that reports the cause
        written += os.write(descriptor, data[written:])


@contextlib.contextmanager
def scratch_file(folder: Path, name: str = "") -> Iterator[tuple[IO[bytes], str]]:
    """Yield a private temporary file and its path. It is removed unless the caller has renamed it.

    A sole writer gives it a `name`, and so replaces the one that a killed writer left.
    """
    path = os.path.join(folder, name or SCRATCH_PREFIX + os.urandom(8).hex())
    if name:
        remove_file(path)
    descriptor = create_private(path)
    try:
        with open_file(descriptor, "wb") as file:
            yield file, path
    finally:
        remove_file(path)


def replace_file(path: Path, *pieces: bytes, scratch_name: str = "") -> None:
    """Give `path` this content in one step, so that a crash or a power cut leaves the old file or the new one."""
    # A tape is whole only with its payloads, and those of the old one are about to be removed.
    store = store_path(path)
    outdates_payloads = path == finished_path(path) and os.path.isdir(store) and os.path.exists(path)
    if outdates_payloads:
        _sync(*(store / name for name in os.listdir(store)), store)
    with scratch_file(path.parent, scratch_name) as (file, scratch):
        file.writelines(pieces)
        file.flush()
        os.fsync(file.fileno())
        file.close()
        os.replace(scratch, path)
    if outdates_payloads:
        _sync(path.parent)


def _sync(*paths: Path) -> None:
    for path in paths:
        try:
            descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0))
        except OSError:  # not a file of ours, or a folder on Windows
            continue
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno != errno.EINVAL:  # by which a file system says that it cannot
                raise
        finally:
            os.close(descriptor)
