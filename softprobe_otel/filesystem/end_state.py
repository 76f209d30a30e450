"""What the owner finds out about files once a recording is over. By then every process has closed its files."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from softprobe_otel._util.real_os import os
from softprobe_otel._util.text import first_of
from softprobe_otel.filesystem.edited_since import CHANGED, MADE
from softprobe_otel.filesystem.entries import holds_record, record_of
from softprobe_otel.filesystem.episode_files import FILE_PREFIX
from softprobe_otel.filesystem.native.entries import use_of
from softprobe_otel.filesystem.places import CACHE, Places
from softprobe_otel.filesystem.records import FileRecord, kind_of
from softprobe_otel.filesystem.state_index import FileStateIndex
from softprobe_otel.tape.format import FILE_FACT, OWN_WRITES

if TYPE_CHECKING:
    from softprobe_otel.shared_state.plan import Plan
    from softprobe_otel.tape.tape import Tape

_NAMED = 8
_SHARED = {"<home>": "~", CACHE: "$XDG_CACHE_HOME"}


def settle(plan: Plan, recorded: Tape) -> list[str]:
    """Fill in the tape's `files_left`, and return the summary's notes on its files."""
    places = Places(recorded.setup.places, {})
    records = [record_of(places, entry) for entry in recorded.entries if holds_record(entry)]
    with contextlib.closing(FileStateIndex(plan.folder)) as state, state:
        written = [
            record
            for record in filter(_is_first_state, records)
            if (node := state.nodes.get(record.at)) is None or node.written or _was_changed(record, plan)
        ]
    native = (record_of(places, entry) for entry in recorded.entries if use_of(entry))
    written += [record for record in filter(_is_first_state, native) if _was_changed(record, plan)]
    for record in written:
        recorded.setup.files_left.setdefault(places.portable(record.at), MADE if record.kind == "missing" else CHANGED)
    return [*_notes_on_large_files(records, places), *_notes_on_home(recorded)]


def _is_first_state(record: FileRecord) -> bool:
    is_read = record.content in ("whole", "start", "pinned")
    return not record.after_write and (is_read or record.kind in ("missing", "link"))


def _was_changed(record: FileRecord, plan: Plan) -> bool:
    """Return whether the disk shows that what the record describes was changed during the run."""
    found, read = _status(record.at), record.status
    if kind_of(found) != record.kind:
        return True
    if record.kind == "link":
        return os.readlink(record.at) != record.target
    if read is not None and min(read.mtime_ns, read.ctime_ns) >= plan.started_wall_ns:  # before it was read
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
    outside = (record.at for record in pinned if not places.is_own(record.at) and not _differs(record))
    if needed := [*dict.fromkeys(map(places.shown, outside))]:
        yield f"a replay needs these files on its disk, since they are too large for a tape: {first_of(needed, _NAMED)}"


def _notes_on_home(recorded: Tape) -> Iterator[str]:
    """Name what the tape holds of the home folder, where libraries keep one store for all projects."""
    paths: list[str] = []
    for entry in recorded.entries:
        response = entry.response
        if response.runtime_type == FILE_FACT + "content" and not (facts := response.facts()).get("after_write"):
            paths.append(str(facts.get("at")))
        elif response.attachments and response.runtime_type != OWN_WRITES:
            paths += [name.removeprefix(FILE_PREFIX) for name in response.attachments if name.startswith(FILE_PREFIX)]
    stores: dict[str, str] = {}  # a folder is named once, however many files it gave
    for path in paths:
        token, *parts = path.split(os.sep)
        if token in _SHARED and recorded.setup.files_left.get(path) != MADE:
            depth = 2 if parts[:1] in ([".cache"], [".config"], [".local"], ["Library"]) else 1
            store, shown = (os.path.join(_SHARED[token], *some) for some in (parts[:depth], parts))
            stores[store] = shown if stores.get(store, shown) == shown else store + os.sep
    if stores:
        names = ", ".join(stores.values())
        yield f"the tape holds whole files from your home folder, which may have other runs' data in them: {names}"
