"""Which tests have a tape, and where: tapes/MODULE/TEST.tape beside the test's file."""

from __future__ import annotations

import fnmatch
import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

import pytest

MARKER = FIXTURE = "softprobe"
TAPES = "tapes"
SUFFIX = ".tape"


def is_marked(item: pytest.Item) -> bool:
    """Return whether a test has the marker or asks for the fixture."""
    return FIXTURE in getattr(item, "fixturenames", ()) or item.get_closest_marker(MARKER) is not None


def folder_of(module: Path) -> Path:
    """Return the folder for the tapes of a test module."""
    return module.parent / TAPES / module.stem


def tape_of(item: pytest.Item) -> Path:
    """Return the path of a test's tape: the one that its marker names, or else the default."""
    for marker in item.iter_markers(MARKER):
        named = marker.args[0] if marker.args else marker.kwargs.get("tape")
        if isinstance(named, str | os.PathLike):
            return Path(os.path.normpath(item.path.parent / named))
    return folder_of(item.path) / (name_of(item) + SUFFIX)


def name_of(item: pytest.Item) -> str:
    """Return a test's classes and name as a safe file name, with no ending."""
    from softprobe_otel._util.file_names import file_name  # a suite with no marked test imports nothing more

    classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
    return file_name(classes, item.name)


def tapes_in(folder: str) -> list[Path]:
    """Return the tapes directly in a folder, sorted."""
    return sorted(Path(folder).glob("*" + SUFFIX))


def tape_folders(config: pytest.Config) -> list[str]:
    """Return the tape folders under the paths that pytest will collect. No test has to be imported for it."""
    start = config.invocation_params.dir
    paths = [start / argument.partition("::")[0] for argument in config.known_args_namespace.file_or_dir]
    paths = [path for path in paths if os.path.exists(path)]  # the value of a conftest's option looks like a path
    if not paths and start == config.rootpath:
        patterns = config.getini("testpaths")
        paths = [start / found for one in patterns for found in glob.glob(one, root_dir=start, recursive=True)]
    found: list[str] = []
    for path in paths or [start]:
        if path.is_dir():
            found += _below(os.path.normpath(path), config.getini("norecursedirs"))
        else:
            found += [os.path.normpath(folder) for folder in (path.parent / TAPES, folder_of(path)) if folder.is_dir()]
    return list(dict.fromkeys(found))


def _below(top: str, skipped: list[str]) -> Iterator[str]:
    is_skipped = re.compile("|".join(map(fnmatch.translate, [*skipped, "__pycache__", "*.cas"]))).match
    for folder, inside, files in os.walk(top):
        is_environment = folder != top and ("pyvenv.cfg" in files or "conda-meta" in inside)
        inside[:] = [] if is_environment else [name for name in inside if not is_skipped(name)]
        if TAPES in folder.split(os.sep)[-2:] and any(name.endswith(SUFFIX) for name in files):
            yield folder
