"""Changes a real folder of ours. Nothing is ever written through a link, or outside the folder."""

from __future__ import annotations

import contextlib
import stat
from collections.abc import Iterable

from softprobe_otel._util.fs import remove
from softprobe_otel._util.real_os import open_file, os
from softprobe_otel.filesystem.records import Kind, Status, kind_of, status_or_none


class Tree:
    """Creates, writes and removes files below `root`."""

    def __init__(self, root: str) -> None:
        self.root = root

    def place(self, path: str, kind: Kind, target: str = "") -> None:
        """Give `path` this kind. A file or folder that has it already keeps its content."""
        if not self._clear_path(path, kind):
            return
        if kind == "dir":
            os.mkdir(path)
        elif kind == "link":
            os.symlink(target, path)
        elif kind == "other" and hasattr(os, "mkfifo"):
            os.mkfifo(path)
        else:
            open_file(path, "xb").close()

    def _clear_path(self, path: str, kind: Kind) -> bool:
        """Make real folders lead to `path`, and remove what is in the way. Return whether it must be made."""
        end = len(self.root)
        while (end := path.find(os.sep, end + 1)) > 0:
            if kind_of(status_or_none(folder := path[:end])) != "dir":
                if kind == "missing":
                    return False
                remove(folder)
                os.mkdir(folder)
        found = kind_of(status_or_none(path))
        if (found == kind and kind != "link") or path == self.root:
            return False
        if found != "missing":
            remove(path)
        return kind != "missing"

    def write(self, path: str, blocks: Iterable[bytes], *, append: bool = False) -> None:
        """Write a file in place, so that a descriptor which the program holds sees the new content."""
        is_new = self._clear_path(path, "file")
        if not is_new and not os.access(path, os.W_OK):
            os.chmod(path, 0o600)
        with open_file(path, "xb" if is_new else "ab" if append else "r+b") as file:
            file.writelines(blocks)
            if not is_new:
                file.truncate()

    def stamp(self, path: str, status: Status) -> None:
        """Give a file or folder the recorded times and mode, keeping it accessible to us."""
        found = status_or_none(path)
        if found is not None and (kind := kind_of(found)) in ("file", "dir"):
            mode = stat.S_IMODE(status.mode) & 0o777 | (0o700 if kind == "dir" else 0o600)
            if mode != stat.S_IMODE(found.st_mode):
                os.chmod(path, mode)
            with contextlib.suppress(OverflowError):
                os.utime(path, ns=(status.mtime_ns, status.mtime_ns))
