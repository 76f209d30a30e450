"""States of one folder to go back to. Taking or restoring one reads each status, and copies what changed."""

from __future__ import annotations

import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from softprobe_otel._util.fs import remove
from softprobe_otel.errors import UsageError
from softprobe_otel.filesystem.records import Kind, kind_of
from softprobe_otel.filesystem.survey import next_tick

Stamp = tuple[int, int, int, int]


class Item(NamedTuple):
    """One file, folder or link of a snapshot."""

    kind: Kind
    mode: int
    source: str = ""  # a link's target, or where a file's content is kept
    mtime_ns: int = 0
    source_stamp: Stamp | None = None  # for a source that others can change


State = Mapping[str, Item]  # by relative path, folders before what is in them


def stamp_of(found: os.stat_result) -> Stamp:
    """Return the fields of a status that change whenever the file does."""
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def scan(root: str, skips: Callable[[str], bool] | None = None) -> Iterator[tuple[str, os.stat_result]]:
    """Yield each relative path below `root` with its status. No link is followed, and the caller may remove paths."""
    folders = [""]
    for folder in folders:
        with os.scandir(os.path.join(root, folder)) as listing:
            entries = list(listing)
        for entry in entries:
            if skips is None or not skips(entry.path):
                found = entry.stat(follow_symlinks=False)
                yield folder + entry.name, found
                if stat.S_ISDIR(found.st_mode) and os.path.isdir(entry.path):
                    folders.append(folder + entry.name + os.sep)


class Snapshots:
    """Takes and restores snapshots of `root`, keeping file contents in `store`."""

    def __init__(self, root: str, store: str) -> None:
        self._root = root
        self._store = store
        self._on_disk: dict[str, tuple[Stamp, Item]] = {}

    def take(self) -> State:
        """Return the present state, copying only the files that changed since the last snapshot."""
        state = {}
        for name, found in scan(self._root):
            path, kind = os.path.join(self._root, name), kind_of(found)
            stamp, item = self._on_disk.get(name, (None, None))
            if item is None or stamp != stamp_of(found):
                source = os.readlink(path) if kind == "link" else ""
                if kind == "file":
                    descriptor, source = tempfile.mkstemp(dir=self._store)
                    os.close(descriptor)
                    shutil.copyfile(path, source)
                item = Item(kind, stat.S_IMODE(found.st_mode), source, found.st_mtime_ns)
                self._on_disk[name] = stamp_of(found), item
            state[name] = item
        next_tick(self._store)  # so that a change from now on shows in its file's status
        return state

    def restore(self, state: State) -> None:
        """Make the folder equal to `state`. Raises UsageError first if a needed seed file has changed."""
        intact, to_remove, modes = set(), [], {}
        for name, found in scan(self._root):
            wanted = state.get(name)
            if wanted is not None and wanted.kind == "dir" and stat.S_ISDIR(found.st_mode):
                intact.add(name)
                if (mode := stat.S_IMODE(found.st_mode)) != wanted.mode or mode & 0o700 != 0o700:
                    modes[name] = wanted.mode
                    os.chmod(os.path.join(self._root, name), 0o700)
            elif wanted is not None and self._on_disk.get(name) == (stamp_of(found), wanted):
                intact.add(name)
            else:
                to_remove.append(name)
                if stat.S_ISDIR(found.st_mode):
                    os.chmod(os.path.join(self._root, name), 0o700)
        missing = [(name, item) for name, item in state.items() if name not in intact]
        for _, item in missing:
            _check_source(item)
        for name in to_remove:  # a file is never written in place: it may be a hard link to one elsewhere
            remove(os.path.join(self._root, name))
        for name, item in missing:
            self._make(name, item)
            modes |= {name: item.mode} if item.kind == "dir" else {}
        for name, mode in modes.items():
            os.chmod(os.path.join(self._root, name), mode)
        next_tick(self._store)

    def changes(self, state: State) -> Iterator[tuple[str, bool]]:
        """Yield the files that differ from `state`, each with whether it is still there."""
        gone = {name for name, item in state.items() if item.kind == "file"}
        for name, found in scan(self._root):
            gone.discard(name)
            if stat.S_ISREG(found.st_mode) and "__pycache__" not in name.split(os.sep):
                stamp, item = self._on_disk.get(name, (None, None))
                if (stamp, item) != (stamp_of(found), state.get(name)):
                    yield name, True
        yield from ((name, False) for name in gone)

    def differences(self, state: State) -> Iterator[tuple[str, Item | None]]:
        """Yield each path that may differ from `state`, with what is there now. A file's source is the file itself."""
        gone = set(state)
        for name, found in scan(self._root):
            gone.discard(name)
            if self._on_disk.get(name) != (stamp_of(found), state.get(name)):
                path, kind = os.path.join(self._root, name), kind_of(found)
                source = os.readlink(path) if kind == "link" else path if kind == "file" else ""
                yield name, Item(kind, stat.S_IMODE(found.st_mode), source)
        yield from ((name, None) for name in gone)

    def _make(self, name: str, item: Item) -> None:
        path = os.path.join(self._root, name)
        if item.kind == "dir":
            os.mkdir(path)
        elif item.kind == "link":
            os.symlink(item.source, path)
        elif item.kind == "file":
            shutil.copyfile(item.source, path)
            os.chmod(path, item.mode)
            os.utime(path, ns=(item.mtime_ns, item.mtime_ns))
        else:
            return
        self._on_disk[name] = stamp_of(os.lstat(path)), item


def _check_source(item: Item) -> None:
    if item.source_stamp is not None:
        try:
            unchanged = stamp_of(os.lstat(item.source))[:3] == item.source_stamp[:3]
        except OSError:
            unchanged = False
        if not unchanged:
            raise UsageError(f"{item.source} has changed since the workspace was made from it; create a new workspace")
