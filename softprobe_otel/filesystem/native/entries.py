"""The entries that say what native code did with a path, and what the path held when the recording began."""

from __future__ import annotations

import enum
import os
import shlex
from typing import TYPE_CHECKING

from softprobe_otel.tape.format import FILE_FACT, Category, Entry

if TYPE_CHECKING:
    from softprobe_otel.filesystem.records import FileRecord

NATIVE_FACT = f"{FILE_FACT}native "


class Use(enum.StrEnum):
    """What native code did with a path. It ends the entry's runtime type."""

    READ = "read"
    WRITE = "write"
    LIST = "list"
    UNSURE = "unsure"  # it was opened while a command or wrapped call ran, perhaps by that
    NEARBY = "nearby"  # it was not opened, but lies beside or on the way to a file that was


def use_of(entry: Entry) -> Use | None:
    """Return what a native entry says was done, or None for any other entry."""
    kind = entry.response.runtime_type
    if entry.category is not Category.FILESYSTEM or not kind.startswith(NATIVE_FACT):
        return None
    return Use(name) if (name := kind.removeprefix(NATIVE_FACT)) in tuple(Use) else Use.UNSURE


def needs_shadow_tree(record: FileRecord, use: Use) -> bool:
    """Return whether native code changed the path, or read what the run had put there."""
    is_the_runs = record.kind == "missing" or (record.after_write and record.kind == "file")
    return use is Use.WRITE or (use is Use.READ and is_the_runs)


def real_file_remedies(*shown: str) -> list[str]:
    """Return the remedies for files that native code would take from the real disk."""
    # A store's files get new names, and a temporary file's is random.
    globs = [
        f"{os.path.dirname(one)}/*"
        if os.path.isabs(one)
        else "".join(one.partition(os.sep)[:2]) + "*" * (os.sep in one)
        for one in shown
    ]
    rules = " ".join(f"--live {shlex.quote(f'file:{glob}')}" for glob in dict.fromkeys(globs if shown[1:] else shown))
    return [
        "record and replay with `softprobe-otel` on Linux 5.19 or later, with no sp.episode() or marker",
        "use the file only inside an @sp.tool function, and record again",
        f"let native code use the real file with {rules}",
    ]
