"""Picks out native code's part from all that the kernel reports about a recording's folders."""

from __future__ import annotations

import _thread
import contextlib
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING
from urllib.parse import unquote

from softprobe_otel._util.real_os import os
from softprobe_otel.filesystem.native import python_calls
from softprobe_otel.filesystem.native.scope import may_be_data
from softprobe_otel.filesystem.native.start_state import StartState
from softprobe_otel.filesystem.native.watch import (
    CREATED,
    IS_FOLDER,
    MOVED_FROM,
    MOVED_TO,
    OVERFLOWED,
    Event,
    watch_for,
)
from softprobe_otel.filesystem.places import is_within

if TYPE_CHECKING:
    from softprobe_otel.filesystem.episode_files import EpisodeFiles

_MOST_FOLDERS, _MOST_NAMES = 8000, 200_000


class NativeActivity:
    """Watches the project, and the program's own temporary files. Raises OSError if the system cannot."""

    def __init__(self, files: EpisodeFiles) -> None:
        self._files = files
        self._lock = _thread.RLock()  # taken in an audit hook, so under any other lock. Only the watch's comes after.
        self._is_reading = False
        self._by_python: dict[int, list[str]] = {}  # for each thread, since its last `read`
        self._databases: set[str] = set()
        self._tmp = files.here["<tmp>"]
        self._roots = [*dict.fromkeys(files.here[token] for token in ("<cwd>", "<project>"))]
        self._roots = [root for root in self._roots if not files.passes(root)]
        self._watch = watch_for([*self._roots, self._tmp])
        self._linked_files: set[str] = set()
        self.start = StartState(os.path.join(files.episode.plan.folder, "start-copies"))
        self.unwatched: list[str] = []
        try:
            self.start.copy_files(self._watch_project())
        except BaseException:
            self._watch.close()
            raise
        self._watch.read()

    def _watch_project(self) -> list[str]:
        """List and watch the project's folders, nearest first, and return its files."""
        start, files, folders, found = self.start, self._files, list(self._roots), list[str]()
        shallow = {root for root in folders if not files.is_watchable(root)}  # such as the home folder
        for folder in folders:
            if folder in start.listings:
                continue
            if len(start.listings) >= _MOST_FOLDERS or len(found) >= _MOST_NAMES:
                self.unwatched.append(folder)
                continue
            try:
                kinds = start.list_folder(folder)
            except OSError:
                continue
            if "pyvenv.cfg" in kinds and folder not in self._roots:
                continue
            if not self._watch.add(folder):
                self.unwatched.append(folder)
            for name, kind in kinds.items():
                path = f"{folder.rstrip(os.sep)}{os.sep}{name}"
                if kind == "file":
                    found.append(path)
                elif folder in shallow:
                    self.unwatched += [path] if kind == "dir" else []
                elif kind == "dir" and self._is_followed(path):
                    folders.append(path)
                elif kind == "link" and not files.is_own(real := start.links[path][1]) and self._is_followed(real):
                    if os.path.isdir(real) and files.is_watchable(real):
                        self._roots.append(real)
                        folders.append(real)
                    elif os.path.isfile(real) and self._watch.add(os.path.dirname(real)):
                        start.list_file(real)
                        self._linked_files.add(real)
                        found.append(real)
        return found

    def _is_followed(self, path: str) -> bool:
        files = self._files
        return may_be_data(path) and not files.passes(path) and not files.workspace_at(path)

    def is_in_project(self, path: str) -> bool:
        """Return whether the path is in the project, or where one of its links leads."""
        return path in self._linked_files or any(is_within(path, root) for root in self._roots)

    @property
    def is_alive(self) -> bool:
        """Whether the kernel still reports."""
        return self._watch.is_open

    def python_will_use(self, event: str, paths: list[str]) -> None:
        """Note that the next events on these paths are the calling thread's Python. Call `read` first."""
        with contextlib.suppress(OSError, ValueError):
            if event == python_calls.CONNECT:
                name = unquote(paths[0][5:].partition("?")[0]) if paths[0].startswith("file:") else paths[0]
                self._databases.add(os.path.realpath(name))
            else:
                mine = self._by_python.setdefault(_thread.get_ident(), [])
                mine += [one if one.startswith(os.sep) else f"{os.getcwd()}{os.sep}{one}" for one in paths]

    def read(self, is_modelled: Callable[[str], bool], *, after_python: bool = False) -> list[Event]:
        """Return the new events that are not Python's. `after_python` also leaves out every modelled path."""
        with self._lock:
            if self._is_reading:
                return []
            self._is_reading = True
            try:
                events = self._watch.read()
                mine = self._by_python.pop(_thread.get_ident(), [])
                spelt = {*mine, *itertools.chain(*list(self._by_python.values()))}  # before our own listing adds to it
                if any(event.mask & (IS_FOLDER | OVERFLOWED) for event in events):
                    self._follow_new_folders(events, is_modelled)
                if after_python:
                    events = [one for one in events if not (one.mask & IS_FOLDER or is_modelled(one.path))]
                if events := [one for one in events if one.mask & OVERFLOWED or self._counts(one, is_modelled)]:
                    pythons = {real for one in spelt if "\0" not in one for real in python_calls.meanings(one)}
                    return [event for event in events if event.path not in pythons]
                return events
            finally:
                self._is_reading = False

    def _counts(self, event: Event, is_modelled: Callable[[str], bool]) -> bool:
        path = event.path
        if not path or not self._is_followed(path) or path == self._tmp:
            return False
        if event.mask & IS_FOLDER and any(os.path.dirname(one) == path for one in self._databases):
            return False  # SQLite opens it to sync a journal
        if path in self._databases or path.rpartition("-")[0] in self._databases:
            return False
        folder = os.path.dirname(path)
        return self.is_in_project(path) or is_modelled(path) or (folder != self._tmp and is_within(folder, self._tmp))

    def _follow_new_folders(self, events: list[Event], is_modelled: Callable[[str], bool]) -> None:
        for event in events:
            if event.path and event.mask & IS_FOLDER and event.mask & MOVED_FROM:
                self._watch.forget(event.path)
        folders = [event.path for event in events if event.mask & IS_FOLDER and event.mask & (CREATED | MOVED_TO)]
        folders = [one for one in folders if self.is_in_project(one) or is_modelled(one)]
        if any(event.mask & OVERFLOWED for event in events):
            folders += filter(self._files.is_watchable, self._roots)
        for count, folder in enumerate(folders):
            if count < _MOST_FOLDERS and self._is_followed(folder) and self._watch.add(folder):
                with contextlib.suppress(OSError), os.scandir(folder) as entries:
                    folders += [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]

    def close(self) -> None:
        """Stop watching."""
        self._watch.close()
