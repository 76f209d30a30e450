"""An SQLite file with an open connection is copied by SQLite itself: part of it may be in its log, or locked."""

from __future__ import annotations

import contextlib
import os
import tempfile
from pathlib import Path

_MAGIC = b"SQLite format 3\0"
_MOST_ATTEMPTS = 8


def image_of(path: str) -> bytes | None:
    """Return the committed content of a database, or None if SQLite cannot read it."""
    import sqlite3

    with contextlib.suppress(sqlite3.Error):
        address = f"{Path(path).as_uri()}?mode=rw"
        with contextlib.closing(sqlite3.connect(address, uri=True, timeout=0.05)) as connection:
            return connection.serialize()
    return None


def put_image(path: str, image: bytes, scratch_folder: str) -> bool:
    """Replace a database's content through SQLite, and return whether open connections now see it."""
    if not image.startswith(_MAGIC):
        return False
    import sqlite3

    attempts = iter(range(_MOST_ATTEMPTS))

    def count_attempt(*_: int) -> None:
        if next(attempts, None) is None:
            raise sqlite3.OperationalError("the database stays locked")

    with contextlib.suppress(sqlite3.Error), tempfile.TemporaryDirectory(dir=scratch_folder) as folder:
        Path(copy := os.path.join(folder, "image")).write_bytes(image)
        with (
            contextlib.closing(sqlite3.connect(copy)) as source,
            contextlib.closing(sqlite3.connect(path, timeout=0)) as target,
        ):
            target.execute("PRAGMA synchronous = OFF")  # a replay's files need not survive a power cut
            source.backup(target, progress=count_attempt, sleep=0.05)
            return True
    return False
