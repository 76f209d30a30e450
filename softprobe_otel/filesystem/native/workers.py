"""Lets a recording's other processes tell the one that watches which paths their Python uses."""

from __future__ import annotations

import contextlib

from softprobe_otel._util.real_os import open_file, os
from softprobe_otel.filesystem.native import python_calls

_FILE = "native-workers"


class WorkerPaths:
    """A log in the run's folder. It exists once the run has a second process."""

    def __init__(self, run_folder: str) -> None:
        self.file = os.path.join(run_folder, _FILE)
        self._paths: set[str] = set()
        self._read_to = 0

    def join(self) -> None:
        """Log the paths of this process's Python from now on."""
        self._append(b"")
        self.leave()
        python_calls.listen(self._python_calls)

    def leave(self) -> None:
        """Stop logging."""
        with contextlib.suppress(ValueError):
            python_calls.listeners.remove(self._python_calls)

    def _python_calls(self, event: str, given: list[str]) -> None:
        with contextlib.suppress(OSError):
            wanted = [one for one in given if one != self.file and python_calls.may_be_watched(one)]
            paths = {path for one in wanted for path in python_calls.meanings(one)}
            if event == python_calls.CONNECT:
                paths = {path + suffix for path in paths for suffix in ("", "-wal", "-shm", "-journal")}
            if new := paths - self._paths:
                self._paths |= new
                self._append(b"".join(os.fsencode(path) + b"\0" for path in new))

    def _append(self, data: bytes) -> None:
        with contextlib.suppress(OSError):  # the run is over
            descriptor = os.open(self.file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            try:
                os.write(descriptor, data)
            finally:
                os.close(descriptor)

    def read(self) -> set[str] | None:
        """Return the paths so far, or None if the run has no other process."""
        if not os.path.exists(self.file):
            return None
        start = self._read_to
        with contextlib.suppress(OSError), open_file(self.file) as file:
            file.seek(start)
            whole, end, _ = file.read().rpartition(b"\0")
            self._paths.update(os.fsdecode(whole).split("\0"))
            self._read_to = start + len(whole + end)
        return self._paths
