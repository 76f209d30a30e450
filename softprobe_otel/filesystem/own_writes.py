"""Tapes what the program itself wrote, for `diff` and `view`. A replay writes those files again, and needs none of it.

A file is copied before a command or a wrapped call can change it, and at the end, so that it costs nothing per write.
"""

from __future__ import annotations

import contextlib
import gc
import io
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct

from softprobe_otel._util.clock import steady_ns
from softprobe_otel._util.forks import renew_in_forked_children
from softprobe_otel._util.packages import LOG_WRITERS
from softprobe_otel._util.real_os import open_file
from softprobe_otel._util.stack import library_callers, module_of
from softprobe_otel.episodes.calls import Answer, Call
from softprobe_otel.episodes.own_entries import OwnEntries
from softprobe_otel.filesystem import databases
from softprobe_otel.filesystem.episode_files import CHANGES, FILE_PREFIX
from softprobe_otel.filesystem.file_versions import BOOKKEEPING, HeldLocks
from softprobe_otel.filesystem.observing import digest_of_file
from softprobe_otel.filesystem.places import encode_name
from softprobe_otel.filesystem.records import (
    SIZE_LIMIT,
    AccessKind,
    FileRecord,
    Signature,
    is_open,
    kind_of,
    signature_of,
    status_or_none,
)
from softprobe_otel.tape.format import OWN_WRITES, Category
from softprobe_otel.tape.spool import Spool

if TYPE_CHECKING:
    from softprobe_otel.filesystem.view import ResolvedPath, View

_MOST_BYTES = 256 << 20  # for one process; after that, files are named by their digests
_BYTES_PER_ENTRY = 16 << 20
_WRITERS = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


class _Pending(Struct):
    real: str
    was: Signature | None
    start: int | None  # where the program's part begins, if it has only appended
    opened: bool = False  # so an equal status proves nothing
    descriptors: list[tuple[int, int]] = []  # each with its inode


class OwnWrites:
    """Follows the files that the program changes, and tapes them in entries of their own."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._logs: set[str] = set()
        self._size = self._written_ns = 0
        self.renew_after_fork()
        renew_in_forked_children(self)

    def renew_after_fork(self) -> None:
        """Leave the parent's files to the parent."""
        self.pending: dict[str, _Pending] = {}

    def about_to_write(self, resolved: ResolvedPath) -> None:
        """Start to follow a path. Logs, credentials and tools' caches are left out."""
        name, appends = resolved.name, resolved.request.need is AccessKind.SIZE
        self._written_ns = steady_ns()
        if (pending := self.pending.get(name)) is None:
            if name in self._logs or name.endswith(".log") or BOOKKEEPING.search(name):
                return
            by_logger = any(module_of(frame) in LOG_WRITERS for frame in library_callers())
            if by_logger or self._view.is_credential(resolved.request):
                self._logs.add(name)
                return
            found = _status(real := resolved.real.rstrip(os.sep))
            pending = self.pending[name] = _Pending(real, found and signature_of(found), found and found.st_size)
        if not appends:
            pending.start = None
            if pending.was and not pending.opened and resolved.request.need is not AccessKind.LISTING:
                self._view.versions.keep(name, pending.real)

    def opened(self, name: str, descriptor: int) -> None:
        """Note that the program can write to the file until it closes this descriptor."""
        if pending := self.pending.get(name):
            pending.opened = True
            pending.descriptors = [one for one in pending.descriptors if is_open(*one)]
            pending.descriptors.append((descriptor, os.fstat(descriptor).st_ino))

    def tape(self, *, is_last: bool = False) -> None:
        """Tape what has changed since the last time. A database that is still in use waits for the last."""
        if is_last:
            _flush({number for one in self.pending.values() for number, _ in one.descriptors if is_open(number, _)})
        records: list[FileRecord] = []
        attachments: dict[str, bytes | Spool] = {}
        start, locked = self._size, HeldLocks()
        for name, pending in self._changed(is_last=is_last):
            with contextlib.suppress(OSError):  # it cannot be read, or is gone again
                record, data = self._describe(name, pending, locked)
                records.append(record)
                attachments |= {} if record.content == "end" else self._view.versions.before(name, record.at)
                attachments |= {} if data is None else {FILE_PREFIX + record.at: data}
            if self._size - start > _BYTES_PER_ENTRY:
                self._add_entry(records, attachments)
                records, attachments, start = [], {}, self._size
        if records:
            self._add_entry(records, attachments)

    def _changed(self, *, is_last: bool) -> Iterator[tuple[str, _Pending]]:
        in_use = self._view.databases
        for name, pending in list(self.pending.items()):
            if name in in_use and not is_last:
                continue
            del self.pending[name]
            found = _status(pending.real)
            if still_open := [one for one in pending.descriptors if is_open(*one)]:
                start = None if pending.start is None else found and found.st_size
                self.pending[name] = _Pending(pending.real, found and signature_of(found), start, False, still_open)
            if name.endswith("-wal") and name[:-4] in in_use:
                continue
            if kind_of(found) == "dir":
                if found and (pending.was is None or pending.was[0] != found.st_ino):
                    yield from self._moved_in(name, pending.real)
            elif (
                pending.was != (found and signature_of(found))
                or (found and pending.opened)
                or (name in in_use and (log := _status(f"{pending.real}-wal")) and log.st_size)
            ):
                yield name, pending

    def _moved_in(self, name: str, real: str) -> Iterator[tuple[str, _Pending]]:
        """Yield the files that the program wrote in a folder before it gave that this name."""
        state = self._view.state
        for inner in state.beneath(name) if name in state.nodes else ():
            if (node := state.nodes[inner]).kind == "file" and node.written and inner not in self.pending:
                yield inner, _Pending(real + inner[len(name) :], None, None)

    def _describe(self, name: str, pending: _Pending, locked: HeldLocks) -> tuple[FileRecord, bytes | None]:
        view, found = self._view, status_or_none(pending.real)
        record = FileRecord(view.files.portable(name), kind_of(found))
        node = view.state.nodes.get(name)
        if record.kind == "link":
            record.target = encode_name(node.target if node else os.readlink(pending.real))
        is_foreign = node is not None and not node.known and pending.start is None and not view.files.workspace_at(name)
        if found is None or record.kind != "file" or is_foreign:  # which the program has only moved
            return record, None
        size = found.st_size - (pending.start or 0)
        if name in view.databases:
            data = databases.image_of(pending.real) if size <= SIZE_LIMIT and view.places.is_own(name) else None
        elif found.st_ino in locked:
            data = None
        elif size > SIZE_LIMIT or self._size + size > _MOST_BYTES:
            data = None
            if size > 1 << 20:  # a short file could be a secret, to be guessed from its digest
                record.content, record.digest = "pinned", digest_of_file(pending.real)
        else:
            with open_file(pending.real) as file:
                file.seek(pending.start or 0)
                data = file.read()
        if data is not None and (data := view.versions.scrubbed(name, data)) is not None:
            record.content = "end" if pending.start else "whole"
            self._size += len(data)
        return record, data

    def _add_entry(self, records: list[FileRecord], attachments: dict[str, bytes | Spool]) -> None:
        call = Call(Category.FILESYSTEM, "the program's writes", {"to": "keep"}, read_only=True)
        answer = Answer(OWN_WRITES, attachments={CHANGES: msgspec.json.encode(records), **attachments})
        OwnEntries.of(self._view.episode).tape(call, answer, self._written_ns)


def _status(path: str) -> os.stat_result | None:
    with contextlib.suppress(OSError, ValueError):
        return status_or_none(path)
    return None


def _flush(descriptors: set[int]) -> None:
    """Flush the file objects that the program has left open, as Python is about to."""
    for one in gc.get_objects() if descriptors else ():
        if type(one) in _WRITERS:
            with contextlib.suppress(OSError, ValueError, RuntimeError, AttributeError):
                if one.fileno() in descriptors:
                    one.flush()
