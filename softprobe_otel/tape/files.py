"""Where a tape's files live, and how they reach the disk whole and private."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO

PARTIAL_SUFFIX = ".partial"
SCRATCH_PREFIX = ".writing-"
_EARLIER_SUFFIX = ".earlier" + PARTIAL_SUFFIX
# Added to a tape's name, these give all else that a recording may put beside it.
COMPANION_SUFFIXES = (PARTIAL_SUFFIX, _EARLIER_SUFFIX, ".cas", ".lock", ".writing")
_MOST_KEPT_OPEN = 64
_kept_open: dict["SharedFile", int] = {}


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


def open_for_appending(path: str | Path, *, create: bool = True) -> int:
    """Open a descriptor whose every write lands whole at the end of the file, whichever process makes it."""
    return os.open(path, os.O_RDWR | os.O_APPEND | (os.O_CREAT if create else 0) | getattr(os, "O_BINARY", 0), 0o600)


def create_private(path: str) -> int:
    """Create a file that only its owner can read, and return its descriptor.

    Raises FileExistsError, even for a link.
    """
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0), 0o600)


class _ForOneUse(int):
    """A descriptor that is not kept open."""


class SharedFile:
    """A file that a run's processes append to. Each `take` of its descriptor is followed by a `release`.

    A process keeps only so many open. Any further one is opened for each use, so that hundreds of concurrent episodes
    leave the program its descriptors.
    """

    def __init__(self, path: str | Path, *, create: bool = True) -> None:
        self._path, self._create = path, create

    @property
    def is_kept_open(self) -> bool:
        """Whether the descriptor stays open between uses."""
        return self in _kept_open

    def take(self) -> int:
        """Return a descriptor for the file, opening it if need be."""
        if (descriptor := _kept_open.get(self)) is None:
            descriptor = open_for_appending(self._path, create=self._create)
            if len(_kept_open) >= _MOST_KEPT_OPEN or _kept_open.setdefault(self, descriptor) != descriptor:
                return _ForOneUse(descriptor)
        return descriptor

    def release(self, descriptor: int) -> None:
        """Close a descriptor from `take`, unless it is kept open."""
        if type(descriptor) is _ForOneUse:
            os.close(descriptor)

    def close(self) -> None:
        """Close the descriptor that is kept open, if any."""
        if (descriptor := _kept_open.pop(self, None)) is not None:
            os.close(descriptor)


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
        Path(path).unlink(missing_ok=True)
    descriptor = create_private(path)
    try:
        with open(descriptor, "wb") as file:
            yield file, path
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)


def replace_file(path: Path, *pieces: bytes, scratch_name: str = "") -> None:
    """Give `path` this content in one step, so that a crash or a power cut leaves the old file or the new one."""
    # A tape is whole only with its payloads, and those of the old one are about to be removed.
    store = store_path(path)
    outdates_payloads = path == finished_path(path) and store.is_dir() and path.exists()
    if outdates_payloads:
        _sync(*store.iterdir(), store)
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
