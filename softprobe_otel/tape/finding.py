"""The tapes that a command's arguments stand for."""

from collections.abc import Iterable
from pathlib import Path

from softprobe_otel.errors import UsageError


def tapes_at(paths: Iterable[Path]) -> list[Path]:
    """Return the paths, with each folder replaced by the tapes below it. Raises UsageError if it has none."""
    tapes = []
    for path in paths:
        found = sorted(tape for tape in path.rglob("*.tape") if not tape.is_dir()) if path.is_dir() else [path]
        if not found:
            raise UsageError(f"the folder {path} holds no .tape file")
        tapes += found
    return tapes
