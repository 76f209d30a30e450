"""Writes a recording's native entries."""

from __future__ import annotations

import hashlib
import itertools
import logging
from collections.abc import Iterable
from typing import TYPE_CHECKING

from softprobe_otel._util.real_os import os
from softprobe_otel._util.text import first_of
from softprobe_otel.episodes.own_entries import OwnEntries
from softprobe_otel.filesystem import secret_files
from softprobe_otel.filesystem.entries import answer_for, call_for
from softprobe_otel.filesystem.native.entries import NATIVE_FACT, Use, needs_shadow_tree, real_file_remedies
from softprobe_otel.filesystem.native.scope import is_module, may_be_data
from softprobe_otel.filesystem.native.start_state import MOST_COPIED_BYTES, MOST_COPIED_FILES
from softprobe_otel.filesystem.native.watch import IS_FOLDER, MOVED_FROM, OVERFLOWED, RENAMING, Event
from softprobe_otel.filesystem.observing import Observation, with_data
from softprobe_otel.filesystem.places import ancestors, is_within
from softprobe_otel.filesystem.records import SIZE_LIMIT, AccessKind, FileRecord, Listing, Status, status_or_none

if TYPE_CHECKING:
    from softprobe_otel.filesystem.native.activity import NativeActivity
    from softprobe_otel.filesystem.recording import RecordingView

_MOST_NEARBY_FILES, _MOST_NEARBY_BYTES = 1000, 64 << 20
_ACCESS = {Use.WRITE: AccessKind.PLACE, Use.LIST: AccessKind.LISTING, Use.NEARBY: AccessKind.STATUS}


class NativeEntries:
    """Tapes each path that native code used, with what it held at the start. Call it with the view locked."""

    def __init__(self, view: RecordingView, activity: NativeActivity) -> None:
        self._view, self._activity, self._start = view, activity, activity.start
        self._taped: set[tuple[str, Use, bool]] = set()  # with whether Python or a call had written it
        self._held: set[str] = set()  # the paths whose state at the start is on the tape
        self._opened: set[str] = set()  # the files that were as at the start when they were opened
        self._pinned: set[str] = set()
        self._listed: set[str] = set()
        self._needs_launcher: dict[str, None] = {}

    def tape(self, events: list[tuple[Event, bool]]) -> None:
        """Tape the paths of these events. With each comes whether it is surely the program's."""
        for (path, mask, _), is_sure in events:
            if mask & OVERFLOWED:
                if any(other.path for other, _ in events):
                    self._view.episode.fail("native code opened more files at once than the kernel can report")
                continue
            use = Use.WRITE if mask & RENAMING else Use.LIST if mask & IS_FOLDER else Use.READ
            for inner in self._start.beneath(path) if mask & IS_FOLDER and mask & MOVED_FROM else ():
                self._use(inner, use if is_sure else Use.UNSURE)
            self._use(path, use if is_sure else Use.UNSURE)

    def _use(self, path: str, use: Use) -> None:
        start, node = self._start, self._view.state.nodes.get(path)
        kind, is_written = start.kind_of(path), bool(node and node.written)
        if (path, use, is_written) in self._taped or kind == "other":
            return
        self._taped.add((path, use, is_written))
        if secret_files.is_credential(path) or self._view.files.is_unwatched(path):
            return
        if is_written or not self._activity.is_in_project(path):
            self._write(Observation(FileRecord(path, "dir" if use is Use.LIST else "file", after_write=True)), use)
            if node is None or node.known or not self._activity.is_in_project(path):
                return  # a replay makes it again, whatever was there before
        if kind == "missing":
            self._use_new(path, use, is_moved=is_written)
        elif kind == "file" and start.is_unchanged(path):
            self._use_file(path, use)
            self._opened.update([path] if use is Use.READ else [])
        elif kind == "file":
            self._use_file(path, Use.WRITE if use is Use.READ else use)
        elif kind == "link":
            self._write(Observation(FileRecord(path, "link", target=start.links[path][0])), use)
        else:
            self._list(path)
            if use is Use.WRITE:
                self._write(Observation(FileRecord(path, "other", after_write=True)), use)
        for link, (target, real) in start.links.items():
            if link not in self._held and (is_within(path, real) or is_within(real, path)):
                self._write(Observation(FileRecord(link, "link", target=target)), Use.NEARBY)

    def _use_new(self, path: str, use: Use, *, is_moved: bool) -> None:
        """Tape a path that was not there at the start. Only its topmost new folder is taped as missing."""
        found = status_or_none(path) if is_moved else None
        if found and (origin := self._start.by_inode.get(found.st_ino)):  # Python moved it here, unread
            self._use_file(origin, Use.NEARBY, now_at=path)
        top = [path, *itertools.takewhile(lambda one: self._start.kind_of(one) == "missing", ancestors(path))][-1]
        if top != path and top not in self._held:
            self._write(Observation(FileRecord(top, "missing")), Use.NEARBY)
        self._write(Observation(FileRecord(path, "missing", after_write=top != path)), use)

    def _use_file(self, path: str, use: Use, now_at: str = "") -> None:
        if path in self._held and not (path in self._pinned and use is Use.WRITE):
            self._write(Observation(FileRecord(path, "other", after_write=True)), use)
            return
        record = FileRecord(path, "file", afresh=True)
        observation = Observation(record)
        if (found := self._start.content_of(path, now_at)) is not None:
            status, blocks = found
            record.status = Status.of(status)
            # A digest would be of no use for a file that the run changes: no disk has those bytes any more.
            if status.st_size > SIZE_LIMIT and self._start.is_unchanged(path, now_at):
                record.content, record.digest = "pinned", _digest(blocks)
                self._pinned.add(path)
            else:
                record.content = "whole"
                observation = with_data(observation, (path,), b"".join(blocks), self._view.episode.redactor.secrets)
        elif use is not Use.UNSURE:
            self._warn(
                f"this tape cannot replay: native code used {self._view.files.shown(path)}, which changed during the "
                f"run and had not been copied before (the limits are {MOST_COPIED_FILES} files and "
                f"{MOST_COPIED_BYTES >> 20} MiB, and no source code); use it only inside an @sp.tool function"
            )
        self._write(observation, use)

    def _list(self, folder: str) -> None:
        if folder in self._listed:
            return
        self._listed.add(folder)
        names = [
            (name, kind)
            for name, kind in self._start.listings.get(folder, {}).items()
            if not self._view.files.is_ours(os.path.join(folder, name))
        ]
        listing = Listing([name for name, _ in names], names)
        self._write(Observation(FileRecord(folder, "dir", content="listed"), None, listing), Use.LIST)

    def _write(self, observation: Observation, use: Use) -> None:
        view, record = self._view, observation.record
        record.asked = record.at
        if not record.after_write:
            self._held.add(record.at)
        if needs_shadow_tree(record, use) and not view.files.is_in_test_folder(record.at):
            self._needs_launcher[record.at] = None
        answer = answer_for(view.places, observation)
        answer.runtime_type = NATIVE_FACT + use
        view.remember()
        OwnEntries.of(view.episode).tape(call_for(view.places, record.at, _ACCESS.get(use, AccessKind.CONTENT)), answer)

    def wind_up(self) -> None:
        """Tape the writes to files that were opened earlier and what lies near them, and warn of what cannot replay."""
        for path in sorted(self._opened):
            if not self._start.is_unchanged(path):
                self._opened.remove(path)
                self._use_file(path, Use.WRITE)
        self._tape_nearby()
        if self._needs_launcher and not self._view.episode.holds_process:
            names = [*map(self._view.files.shown, self._needs_launcher)]
            self._needs_launcher = {}
            self._warn(
                f"this tape cannot replay in sp.episode() or a marked test, since native code used {first_of(names, 3)}"
                f", which the run changed; {', or '.join(real_file_remedies(*names))}"
            )

    def _warn(self, text: str) -> None:
        episode = self._view.episode
        episode.note(text)
        if not episode.holds_process and not episode.plan.under_pytest:  # sp.episode() has no summary
            logging.getLogger("softprobe_otel").warning("softprobe-otel: %s", episode.redactor.scrub_text(text))

    def _tape_nearby(self) -> None:
        """Pin the rest of each store by digest. Its library may look at sizes, and another model may ask for more."""
        start, count, size = self._start, 0, 0
        used = {
            path for path, use, _ in self._taped if use is not Use.UNSURE and start.kind_of(path) in ("file", "dir")
        }
        folders = {path if path in start.listings else os.path.dirname(path) for path in used}
        for folder in sorted(folders - {self._view.files.here[token] for token in ("<cwd>", "<project>")}):
            inside = list(itertools.islice(start.beneath(folder), _MOST_NEARBY_FILES))
            if folder not in start.listings or any(map(is_module, inside)):
                continue
            for path in (folder, *filter(may_be_data, inside)):
                if start.kind_of(path) == "dir":
                    self._list(path)
                elif start.kind_of(path) == "file" and path not in self._held and count < _MOST_NEARBY_FILES:
                    is_secret = secret_files.is_dotenv(path) or secret_files.is_key_file(path, b"")
                    if not is_secret and os.access(path, os.R_OK) and (found := start.content_of(path)):
                        record = FileRecord(path, "file", Status.of(found[0]), afresh=True)
                        if size + found[0].st_size <= _MOST_NEARBY_BYTES:
                            record.content, record.digest = "pinned", _digest(found[1])
                            size += found[0].st_size
                        count += 1
                        self._write(Observation(record), Use.NEARBY)


def _digest(blocks: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for block in blocks:
        digest.update(block)
    return f"sha256:{digest.hexdigest()}"
