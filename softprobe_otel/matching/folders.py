"""Paths that differ between checkouts, and so must not count in a request."""

import functools
import re
import sys
from pathlib import Path

from softprobe_otel._util.real_os import os
from softprobe_otel.redaction.replacements import Edit, Literals

_NAME_CHARACTER = re.compile(rb"[\w-]|\.\w")
_SLASH, _BACKSLASH = b"/\\"
_ESCAPED_SPACE = re.compile(rb"\\[nrt]")


def current_folders(workspace: str | None = None) -> dict[str, str]:
    """Return each path token, such as <cwd>, with its path here. Of two with one path, the first is used."""
    working = workspace or os.getcwd()
    script = sys.argv[0] if getattr(sys, "argv", None) else ""
    is_own_script = script.endswith(".py") and "site-packages" not in script and os.path.isfile(script)
    home = os.path.dirname(os.path.realpath(script)) if is_own_script else working
    checkout = next((folder for folder, mark in _marks_above(home) if os.access(mark, os.F_OK)), home)
    return {"<cwd>": working, "<project>": checkout, "<python>": sys.executable}


@functools.lru_cache(maxsize=16)
def _marks_above(home: str) -> list[tuple[str, str]]:
    """Return each folder from `home` upwards, with each file that would make it a project's root."""
    folders = (Path(home), *Path(home).parents)
    return [(str(folder), str(folder / mark)) for folder in folders for mark in (".git", "pyproject.toml")]


@functools.lru_cache(maxsize=64)
def _is_distinctive(path: str) -> bool:
    return len(Path(path).parts) > 1


class Folders:
    """Replaces this run's paths, and the recording's too: answers from the tape still hold those."""

    def __init__(self, *runs: dict[str, str]) -> None:
        self._paths = Literals()
        recorded = runs[0] if runs else {}
        first_with_path = {path: stand_in for stand_in, path in sorted(recorded.items(), reverse=True)}
        for folders in runs:
            for stand_in, path in sorted(folders.items()):
                self.add(first_with_path.get(recorded.get(stand_in, ""), stand_in), path)

    def add(self, stand_in: str, path: str) -> None:
        """Replace `path` with `stand_in`, unless it is as short as the root."""
        if _is_distinctive(path):
            # As the path is spelled inside JSON.
            self._paths.add(path.replace("\\", "\\\\").encode(errors="replace"), stand_in.encode())

    def find(self, data: bytes) -> list[Edit]:
        """Return an edit for each of the paths in the data."""
        if _SLASH not in data and _BACKSLASH not in data:
            return []
        edits = self._paths.find(data)
        return [edit for edit in edits if _stands_alone(data, edit)] if edits else edits


def _stands_alone(data: bytes, edit: Edit) -> bool:
    start, end, _ = edit
    if _NAME_CHARACTER.match(data, end):
        return False
    return start == 0 or not _NAME_CHARACTER.match(data, start - 1) or bool(_ESCAPED_SPACE.match(data, start - 2))
