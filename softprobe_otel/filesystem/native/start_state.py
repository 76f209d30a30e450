"""The project as it was when a recording began. The kernel reports a write too late to save the earlier bytes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from softprobe_otel._util.real_os import os
from softprobe_otel.filesystem.native.scope import is_source, may_be_data
from softprobe_otel.filesystem.records import Kind, signature_of

MOST_COPIED_FILES, MOST_COPIED_BYTES = 2000, 256 << 20
_MOST_EXAMINED = 20_000
_BLOCK = 1 << 20
# When not all can be copied, these come first, with the files beside them.
_STORES = (".db", ".sqlite", ".sqlite3", ".duckdb", ".ddb", ".wal", ".faiss", ".index", ".bin", ".h5", ".hdf5", ".mdb")


class StartState:
    """Holds the names in the watched folders, and copies of the files that native code might rewrite."""

    def __init__(self, copies_path: str) -> None:
        self.listings: dict[str, dict[str, Kind]] = {}
        self.links: dict[str, tuple[str, str]] = {}  # each link's target, and where that really is
        self.by_inode: dict[int, str] = {}
        self._copies_path = copies_path
        self._copies: dict[str, tuple[int, os.stat_result]] = {}  # where each starts, and the file's status
        self._single_files: set[str] = set()
        self._began_ns = 0

    def list_folder(self, folder: str) -> dict[str, Kind]:
        """Note and return a folder's names. Raises OSError."""
        kinds: dict[str, Kind] = {}
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_file(follow_symlinks=False):
                    kinds[entry.name], self.by_inode[entry.inode()] = "file", entry.path
                elif entry.is_symlink():
                    kinds[entry.name] = "link"
                    self.links[entry.path] = os.readlink(entry.path), os.path.realpath(entry.path)
                else:
                    kinds[entry.name] = "dir" if entry.is_dir() else "other"
        self.listings[folder] = kinds
        return kinds

    def list_file(self, path: str) -> None:
        """Note one file of a folder that is not listed."""
        self._single_files.add(path)
        self.by_inode[os.lstat(path).st_ino] = path

    def kind_of(self, path: str) -> Kind:
        """Return what a path in the watched folders was."""
        if path in self._single_files:
            return "file"
        folder, name = os.path.split(path)
        return "dir" if path in self.listings else self.listings.get(folder, {}).get(name, "missing")

    def beneath(self, folder: str) -> Iterator[str]:
        """Yield all that was below a folder, parents first."""
        for name in self.listings.get(folder, ()):
            yield (path := os.path.join(folder, name))
            yield from self.beneath(path)

    def copy_files(self, paths: list[str]) -> None:
        """Copy as many of the files as the limits allow: likely stores first, and then the smallest."""
        paths = [path for path in paths if not is_source(path) and may_be_data(path)]
        stores = {os.path.dirname(path) for path in paths if path.endswith(_STORES)}

        def rank(path: str) -> int:
            return 0 if path.endswith(_STORES) else 1 if path.rpartition(os.sep)[0] in stores else 2

        found = []
        for path in sorted(paths, key=rank)[:_MOST_EXAMINED]:
            with contextlib.suppress(OSError):
                found.append((rank(path), os.lstat(path).st_size, path))
        copies, end, held = os.open(self._copies_path, os.O_WRONLY | os.O_CREAT, 0o600), 0, open_files()
        try:
            for _, size, path in sorted(found)[:MOST_COPIED_FILES]:
                if end + size <= MOST_COPIED_BYTES:
                    with contextlib.suppress(OSError), _reading(path, held) as source:  # such as a full disk
                        status, done = os.fstat(source), 0
                        os.lseek(copies, end, os.SEEK_SET)
                        while done < status.st_size and (sent := os.sendfile(copies, source, done, size - done)):
                            done += sent
                        if done == status.st_size:
                            self._copies[path], end = (end, status), end + done
            os.utime(copies)
            self._began_ns = os.fstat(copies).st_mtime_ns
        finally:
            os.close(copies)

    def is_unchanged(self, path: str, now_at: str = "") -> bool:
        """Return whether a file still holds what it did, judged by its status. It may have been moved to `now_at`."""
        try:
            now = os.lstat(now_at or path)
        except OSError:
            return False
        if path in self._copies:
            return signature_of(now) == signature_of(self._copies[path][1])
        # A time in the future is no write of this run's, unless the status has changed too.
        # File times move in ticks of milliseconds, so one that equals the start's may be later.
        return self.by_inode.get(now.st_ino) == path and min(now.st_mtime_ns, now.st_ctime_ns) < self._began_ns

    def content_of(self, path: str, now_at: str = "") -> tuple[os.stat_result, Iterator[bytes]] | None:
        """Return a file's status and content at the start, or None if it has changed and was not copied."""
        if path in self._copies:
            start, status = self._copies[path]
            return status, _blocks(self._copies_path, start, status.st_size)
        if not self.is_unchanged(path, now_at):
            return None
        status = os.lstat(now_at or path)
        return status, _blocks(now_at or path, 0, status.st_size)


def open_files() -> dict[str, int]:
    """Return a descriptor for each path that this process has open."""
    found = {}
    with contextlib.suppress(OSError):
        for number in os.listdir("/proc/self/fd"):
            with contextlib.suppress(OSError):
                found[os.readlink(f"/proc/self/fd/{number}")] = int(number)
    return found


@contextlib.contextmanager
def _reading(path: str, held: dict[str, int]) -> Iterator[int]:
    """Yield a descriptor for a file. Closing one of our own would release the POSIX locks of the program's database."""
    if path in held:
        yield held[path]
        return
    flags = os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW
    try:
        descriptor = os.open(path, flags | os.O_NOATIME)
    except PermissionError:  # only the owner may spare the access time
        descriptor = os.open(path, flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _blocks(path: str, start: int, size: int) -> Iterator[bytes]:
    with _reading(path, open_files()) as descriptor:
        for done in range(0, size, _BLOCK):
            yield os.pread(descriptor, min(_BLOCK, size - done), start + done)
