"""Finds what has changed in a tree while a command ran. Before it only names are read, and each status once after."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from softprobe_otel._util.real_os import open_file, os
from softprobe_otel.filesystem.places import is_within
from softprobe_otel.filesystem.records import unpatched

# Tools fill these with thousands of files. One that the program does read is taped then, as any other.
_BULKY = frozenset(
    {".git", ".hg", "node_modules", "__pycache__", ".tox", ".nox", ".mypy_cache", ".pytest_cache", ".ruff_cache"}
)
_MOST_FILES = 200_000
_TICK_POLLS = 60


def next_tick(folder: str) -> int:
    """Wait for the file clock's next step, and return its time. Earlier changes then have earlier times."""
    marker = os.path.join(folder, "tick")
    open_file(marker, "ab").close()
    os.utime(marker)
    before = os.stat(marker).st_ctime_ns
    for _ in range(_TICK_POLLS):
        os.utime(marker)
        if (now := os.stat(marker).st_ctime_ns) > before:
            return now
        time.sleep(0.0005)
    return before


class _Folder(NamedTuple):
    inode: int
    changed_ns: int
    names: set[str]
    folders: list[str]


Listings = dict[str, _Folder]


def _list(path: str, newer_than: int | None = None) -> tuple[_Folder, list[str]]:
    """Return a folder's listing, and its files that changed since `newer_than`.

    It works through a descriptor, so that no status has to resolve the whole path again.
    """
    place: Any = path if os.name == "nt" else unpatched.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        found, entries = unpatched.stat(place), list(unpatched.scandir(place))
        folders = [entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
        newer = [] if newer_than is None else [entry.name for entry in entries if _is_newer(entry, newer_than)]
        return _Folder(found.st_ino, found.st_ctime_ns, {entry.name for entry in entries}, folders), newer
    finally:
        if place is not path:
            os.close(place)


class Survey:
    """Lists some folders now, and later reports what has changed in them.

    `roots` says of each folder whether all of it matters. `skips` is asked about folders and changed files. `kept`
    carries listings to the next survey, which need not list again a folder that has not changed since.
    """

    def __init__(
        self, roots: Mapping[str, bool], skips: Callable[[str], bool], run_folder: str, kept: Listings | None = None
    ) -> None:
        self._skips = skips
        self._kept = {} if kept is None else kept
        self._before: Listings = {}
        self._roots: dict[str, bool] = {}
        self.too_large: list[str] = []
        self.include(roots)
        self.since = next_tick(run_folder)

    def include(self, roots: Mapping[str, bool]) -> None:
        """List more folders, unless they are covered already or too large."""
        for root, whole in sorted(roots.items()):
            if not any(is_within(root, other) and self._roots[other] >= whole for other in self._roots):
                self._roots[root] = whole
                count = 0
                for path, folder, _ in self._walk(root, self._recall):
                    self._before[path] = folder
                    if (count := count + len(folder.names)) > _MOST_FILES and not whole:
                        self.too_large.append(root)
                        del self._roots[root]
                        break

    def _recall(self, path: str) -> tuple[_Folder, list[str]]:
        if (kept := self._kept.get(path)) is not None:
            found = unpatched.stat(path)
            if (found.st_ino, found.st_ctime_ns) == (kept.inode, kept.changed_ns):
                return kept, []
        return _list(path)

    def _walk(
        self, root: str, look: Callable[[str], tuple[_Folder, list[str]]]
    ) -> Iterator[tuple[str, _Folder, list[str]]]:
        paths, left_out = [root], {"__pycache__"} if self._roots[root] else _BULKY
        for path in paths:
            try:
                folder, newer = look(path)
            except OSError:
                continue
            yield path, folder, newer
            for inner in [os.path.join(path, name) for name in folder.folders if name not in left_out]:
                if inner not in self._roots and (inner in self._kept or not self._skips(inner)):
                    paths.append(inner)

    def changes(self) -> dict[str, bool]:
        """Return each path that was made, changed or removed, folders first, with True for a new folder."""
        changed: dict[str, bool] = {}
        for root in self._roots:
            if root in self._before and not os.path.lexists(root):
                changed[root] = False
            for path, now, newer in self._walk(root, functools.partial(_list, newer_than=self.since)):
                if now.changed_ns < self.since:  # or it could change again within the same tick, unnoticed
                    self._kept[path] = now
                before = self._before.get(path)
                gone = before.names - now.names if before else ()
                if before is None or before.inode != now.inode:  # what was moved here has kept its times
                    changed[path], names = True, now.names
                else:
                    names = (now.names - before.names).union(newer)
                for name in [*sorted(gone), *sorted(names)]:
                    if name != "__pycache__" and not self._skips(inner := os.path.join(path, name)):
                        changed.setdefault(inner, False)
        return changed


def _is_newer(entry: os.DirEntry[str], since: int) -> bool:
    try:
        return entry.stat(follow_symlinks=False).st_ctime_ns >= since and not entry.is_dir(follow_symlinks=False)
    except OSError:
        return True
