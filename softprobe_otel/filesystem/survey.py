"""Finds what has changed in a tree while a command ran. In a large one, only where inotify has reported."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, NamedTuple

from softprobe_otel._util.forks import renew_in_forked_children
from softprobe_otel._util.real_os import open_file, os
from softprobe_otel.filesystem.native.watch import CHANGING, OVERFLOWED, RENAMING, Inotify
from softprobe_otel.filesystem.places import is_within
from softprobe_otel.filesystem.records import unpatched

# Tools fill these with thousands of files. One that the program does read is taped then, as any other.
_BULKY = frozenset({"node_modules", "__pycache__", ".tox", ".nox", ".mypy_cache", ".pytest_cache", ".ruff_cache"})
_MOST_FILES = 200_000
_WORTH_WATCHING = 400  # names; fewer are looked at sooner than the kernel can drop a watch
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


_Tree = dict[str, _Folder]


class Listings:
    """Carries folders' listings from one survey to the next, and has the kernel say which paths change meanwhile."""

    def __init__(self) -> None:
        self.folders: _Tree = {}
        self.trees: dict[object, tuple[_Tree, int]] = {}  # those that are watched, each with the `now` it is true for
        self._watch: Inotify | None = None
        self._log: list[str] = []
        self._lost_at = -1
        renew_in_forked_children(self)

    def renew_after_fork(self) -> None:
        """Leave the kernel's reports to the parent."""
        self.close()

    def watch(self, folder: str) -> None:
        """Have changes in a folder reported from now on."""
        with contextlib.suppress(OSError):
            self._watch = self._watch or Inotify(RENAMING | CHANGING)
            if self._watch.add(folder):
                return
        self._lose_track()

    def _lose_track(self) -> None:
        self._lost_at = len(self._log)
        self._log.append("")

    def now(self) -> int:
        """Return a position in the kernel's reports, for `touched_since`."""
        events = self._watch.read() if self._watch else []
        self._log += {event.path for event in events}
        if not self._watch or not self._watch.is_open or any(event.mask & OVERFLOWED for event in events):
            self._lose_track()
        return len(self._log)

    def touched_since(self, position: int) -> set[str] | None:
        """Return the watched paths that may have changed, or None if any may have."""
        self.now()
        return None if self._lost_at >= position else set(self._log[position:])

    def close(self) -> None:
        """Stop watching."""
        watch, self._watch = self._watch, None
        self._lose_track()
        if watch:
            watch.close()


def _list(path: str, newer_than: int | None = None, among: set[str] | None = None) -> tuple[_Folder, list[str]]:
    """Return a folder's listing, and its files that changed since `newer_than`, of those `among` some names.

    It works through a descriptor, so that no status has to resolve the whole path again.
    """
    place: Any = path if os.name == "nt" else unpatched.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        found, entries = unpatched.stat(place), list(unpatched.scandir(place))
        folders = [entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
        suspects = entries if among is None else [entry for entry in entries if entry.name in among]
        newer = [] if newer_than is None else [entry.name for entry in suspects if _is_newer(entry, newer_than)]
        return _Folder(found.st_ino, found.st_ctime_ns, {entry.name for entry in entries}, folders), newer
    finally:
        if place is not path:
            os.close(place)


class Survey:
    """Lists some folders now, and later reports what has changed in them.

    `roots` says of each folder whether all of it matters. `skips` is asked about folders and changed files. With
    `kept`, the next survey need not list again a folder that has not changed since.
    """

    def __init__(
        self, roots: Mapping[str, bool], skips: Callable[[str], bool], run_folder: str, kept: Listings | None = None
    ) -> None:
        self._skips = skips
        self._kept, self._is_kept = kept or Listings(), kept is not None
        self._before: _Tree = {}
        self._roots: dict[str, bool] = {}
        self._watched_since: dict[str, int] = {}
        self.too_large: list[str] = []
        self.include(roots)
        self.since = next_tick(run_folder)

    def include(self, roots: Mapping[str, bool]) -> None:
        """List more folders, unless they are covered already or too large."""
        for root, whole in sorted(roots.items()):
            if not any(is_within(root, other) and self._roots[other] >= whole for other in self._roots):
                self._roots[root] = whole
                if (tree := self._tree_now(root)) is None:
                    self.too_large.append(root)
                    del self._roots[root]
                else:
                    self._before |= tree

    def _tree_now(self, root: str) -> _Tree | None:
        """Return the listings below a root, or None if there are too many."""
        kept, key = self._kept, (root, self._roots[root], *(one for one in self._roots if is_within(one, root)))
        tree, position = kept.trees.pop(key, ({}, None))
        if position is None:
            count = 0
            for path, folder, _ in self._walk(root, None, self._recall):
                tree[path] = folder
                if (count := count + len(folder.names)) > _MOST_FILES and not self._roots[root]:
                    return None
            if count < _WORTH_WATCHING or not self._is_kept:
                return tree
            kept.watch(root)
        now, touched = kept.now(), kept.touched_since(position) if position is not None and tree else None
        if touched is None or root in touched:
            tree, touched = {}, None
        for path in [one for one in touched or () if one in tree]:
            _forget(tree, path)
        tree |= {path: folder for path, folder, _ in self._walk(root, touched, self._watch_and_recall, tree)}
        kept.trees[key] = tree, now
        self._watched_since[root] = now
        return tree

    def _watch_and_recall(self, path: str, _: object) -> tuple[_Folder, list[str]]:
        self._kept.watch(path)
        return self._recall(path, None)

    def _recall(self, path: str, _: object) -> tuple[_Folder, list[str]]:
        if (kept := self._kept.folders.get(path)) is not None:
            found = unpatched.stat(path)
            if (found.st_ino, found.st_ctime_ns) == (kept.inode, kept.changed_ns):
                return kept, []
        return _list(path)

    def _walk(
        self,
        root: str,
        touched: set[str] | None,
        look: Callable[[str, set[str] | None], tuple[_Folder, list[str]]],
        known: Container[str] = (),
    ) -> Iterator[tuple[str, _Folder, list[str]]]:
        """Look at every folder; or only at the `known` ones that hold a touched path, and at all below such a path."""
        left_out = {"__pycache__"} if self._roots[root] else _BULKY
        names_in: dict[str, set[str]] = {}
        for path in touched or ():
            parent, name = os.path.split(path)
            if parent in known and is_within(parent, root):
                names_in.setdefault(parent, set()).add(name)
        visits: list[tuple[str, set[str] | None]] = [(root, None)] if touched is None else [*sorted(names_in.items())]
        for path, among in visits:
            try:
                folder, newer = look(path, among)
            except OSError:
                continue
            yield path, folder, newer
            for name in folder.folders:
                if name not in left_out and (among is None or name in among):
                    inner = os.path.join(path, name)
                    if inner not in self._roots and (inner in self._kept.folders or not self._skips(inner)):
                        visits.append((inner, None))

    def changes(self) -> dict[str, bool]:
        """Return each path that was made, changed or removed, folders first, with True for a new folder."""
        changed: dict[str, bool] = {}
        for root in self._roots:
            if root in self._before and not os.path.lexists(root):
                changed[root] = False
            touched = self._kept.touched_since(self._watched_since[root]) if root in self._watched_since else None
            touched = None if touched is None or root in touched else touched
            walk = self._walk(root, touched, lambda path, among: _list(path, self.since, among), self._before)
            for path, now, newer in walk:
                if now.changed_ns < self.since:  # or it could change again within the same tick, unnoticed
                    self._kept.folders[path] = now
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


def _forget(tree: _Tree, path: str) -> None:
    for name in folder.folders if (folder := tree.pop(path, None)) else ():
        _forget(tree, os.path.join(path, name))


def _is_newer(entry: os.DirEntry[str], since: int) -> bool:
    try:
        return entry.stat(follow_symlinks=False).st_ctime_ns >= since and not entry.is_dir(follow_symlinks=False)
    except OSError:
        return True
