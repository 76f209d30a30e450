"""A run's private temporary folder. It is made when it is first needed, which in most short replays is never."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Callable

from softprobe_otel._util.forks import Locking
from softprobe_otel._util.fs import remove
from softprobe_otel._util.unobserved import unobserved
from softprobe_otel.shared_state import temp_dirs


class RunFolders(Locking):
    def __init__(self) -> None:
        super().__init__()
        self._unmade: dict[str, dict[str, bytes]] = {}  # each with the files that it is to start with

    def reserve(self) -> str:
        path = temp_dirs.temporary_path()
        self._unmade[path] = {}
        return path

    def is_unmade(self, path: str) -> bool:
        return path in self._unmade

    def made(self, path: str) -> str:
        """It is tried once. A folder that could not be made, or was removed, stays missing."""
        if path in self._unmade:
            with self._lock, unobserved():
                try:
                    if (files := self._unmade.get(path)) is not None:
                        os.mkdir(path, 0o700)
                        for name, content in files.items():
                            _write(os.path.join(path, name), content)
                finally:
                    self._unmade.pop(path, None)
        return path

    def agreed(self, path: str, name: str, proposal: Callable[[], bytes]) -> bytes:
        """The content of a small file in the folder, as the first process to ask has proposed it."""
        with self._lock:
            if (files := self._unmade.get(path)) is not None:
                return files[name] if name in files else files.setdefault(name, proposal())
        if not os.path.exists(file := os.path.join(path, name)):
            _write(draft := f"{file}.{os.getpid()}", proposal())
            os.replace(draft, file)
        with open(file, "rb") as written:
            return written.read()

    def remove(self, path: str) -> None:
        """At one stroke: a worker that outlives the run tells its end by this folder, and may be adding to it."""
        temp_dirs.remove_stale(os.path.dirname(path))
        with self._lock:
            if self._unmade.pop(path, None) is not None:
                return
        with contextlib.suppress(OSError):
            os.rename(path, ended := f"{path}-ended")
            path = ended
        shutil.rmtree(path, ignore_errors=True)
        if os.path.lexists(path):  # the program has made a folder of the shadow tree read-only
            with contextlib.suppress(OSError):
                remove(path)


def _write(path: str, content: bytes) -> None:
    with open(path, "wb") as file:
        file.write(content)


run_folders = RunFolders()
