"""A run's private temporary folder."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from softprobe_otel._util.real_os import os, read_file, remove_tree, write_file
from softprobe_otel.shared_state import temp_dirs


def first_proposal(folder: str, name: str, proposal: Callable[[], bytes]) -> bytes:
    """Return the content of a small file in the folder, as the first process to ask has proposed it."""
    if not os.path.exists(path := os.path.join(folder, name)):
        write_file(draft := f"{path}.{os.getpid()}", proposal())
        os.replace(draft, path)
    return read_file(path)


def remove_run_folder(path: str) -> None:
    """Remove the folder, and those that killed runs have left beside it.

    It is renamed first: a worker that outlives the run tells its end by this folder, and may be adding to it.
    """
    temp_dirs.remove_stale(os.path.dirname(path))
    with contextlib.suppress(OSError):
        os.rename(path, ended := f"{path}-ended")
        path = ended
    with contextlib.suppress(OSError):
        remove_tree(path)
