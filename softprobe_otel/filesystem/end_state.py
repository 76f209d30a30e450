"""What the owner finds out about files once a recording is over. By then every process has closed its files."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from softprobe_otel._util.real_os import os
from softprobe_otel._util.text import first_of
from softprobe_otel.filesystem.edited_since import CHANGED, MADE
from softprobe_otel.filesystem.entries import holds_record, record_of
from softprobe_otel.filesystem.places import Places
from softprobe_otel.filesystem.records import FileRecord, kind_of
from softprobe_otel.filesystem.state_index import FileStateIndex

if TYPE_CHECKING:
    from softprobe_otel.shared_state.plan import Plan
    from softprobe_otel.tape.tape import Tape

_NAMED = 8


def settle(plan: Plan, recorded: Tape) -> list[str]:
    """Fill in the tape's `files_left`, and return the summary's notes on its files."""
    places = Places(recorded.setup.places, {})
    records = [record_of(places, entry) for entry in recorded.entries if holds_record(entry)]
    with contextlib.closing(FileStateIndex(plan.folder)) as state, state:
        for record in records:
            if _is_first_state(record) and _was_changed(record, state, plan.started_wall_ns):
                how = MADE if record.kind == "missing" else CHANGED
                recorded.setup.files_left.setdefault(places.portable(record.at), how)
    return [*_notes_on_large_files(records, places)]


def _is_first_state(record: FileRecord) -> bool:
    is_read = record.content in ("whole", "start", "pinned")
    return not record.after_write and (is_read or record.kind in ("missing", "link"))


def _was_changed(record: FileRecord, state: FileStateIndex, started_ns: int) -> bool:
    """Return whether the run, or a command or native library of its, changed what the record describes."""
    node, found, read = state.nodes.get(record.at), _status(record.at), record.status
    if node is None or node.written or kind_of(found) != record.kind:
        return True
    if record.kind == "link":
        return os.readlink(record.at) != record.target
    if read is not None and min(read.mtime_ns, read.ctime_ns) >= started_ns:  # before the program looked at it
        return True
    return _differs(record)


def _differs(record: FileRecord) -> bool:
    if record.status is None:
        return False
    found, log = _status(record.at), _status(f"{record.at}-wal")
    if found is None or (found.st_size, found.st_mtime_ns) != (record.status.size, record.status.mtime_ns):
        return True
    return log is not None and log.st_size > 0  # SQLite will move these rows into the file


def _status(path: str) -> os.stat_result | None:
    with contextlib.suppress(OSError, ValueError):
        return os.lstat(path)
    return None


def _notes_on_large_files(records: list[FileRecord], places: Places) -> Iterator[str]:
    pinned = [record for record in records if record.content == "pinned"]
    if lost := [*dict.fromkeys(places.shown(record.at) for record in pinned if _differs(record))]:
        yield (
            f"this tape cannot replay: the run changed what is too large for a tape, {first_of(lost, _NAMED)}. "
            "Put back a copy from before the recording, or record with --workspace"
        )
