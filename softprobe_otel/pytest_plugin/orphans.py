"""Finds the tapes whose test is gone."""

from __future__ import annotations

import fnmatch
from pathlib import Path

import pytest

from softprobe_otel._util.text import short_path
from softprobe_otel.pytest_plugin.layout import TAPES, folder_of, is_marked, tape_of, tapes_in


def orphaned_tapes(session: pytest.Session, collected: list[pytest.Item], folders: list[str]) -> list[str]:
    """Return the tapes that no test uses. `collected` has deselected tests too.

    Only a module that was collected whole, or no longer exists, is judged.
    """
    config = session.config
    if session.testsfailed or config.getoption("lf", False):
        return []
    in_part = {(config.invocation_params.dir / one.partition("::")[0]).resolve() for one in config.args if "::" in one}
    whole = {folder_of(path) for path in {item.path for item in collected} if path.resolve() not in in_part}
    claimed = {tape_of(item) for item in collected if is_marked(item)}
    return [
        short_path(tape)
        for folder in folders
        if Path(folder) in whole or _has_lost_its_module(Path(folder), config.getini("python_files"))
        for tape in tapes_in(folder)
        if tape not in claimed
    ]


def _has_lost_its_module(folder: Path, patterns: list[str]) -> bool:
    module = folder.parent.parent / f"{folder.name}.py"
    is_named_for_one = folder.parent.name == TAPES and any(fnmatch.fnmatch(module.name, one) for one in patterns)
    return is_named_for_one and not module.exists()
