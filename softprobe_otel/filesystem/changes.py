"""Records what a command or a wrapped call does to files, on the call's entry, since a replay runs neither.

A wrapped call's own writes are seen one by one, so only a call that starts a process costs a survey. Whatever is not
caught here is still taped when the program looks at it.
"""

from __future__ import annotations

import contextlib
import os
import zlib
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct

from softprobe_otel._util.clock import steady_ns, wall_ns
from softprobe_otel._util.real_os import open_file
from softprobe_otel.episodes.calls import Answer
from softprobe_otel.episodes.turns import Live
from softprobe_otel.filesystem import databases
from softprobe_otel.filesystem.episode_files import CHANGES
from softprobe_otel.filesystem.observing import Observation, with_content
from softprobe_otel.filesystem.places import encode_name
from softprobe_otel.filesystem.records import (
    SIZE_LIMIT,
    AccessKind,
    FileRecord,
    Signature,
    Status,
    kind_of,
    signature_of,
    status_or_none,
)
from softprobe_otel.filesystem.survey import Listings, Survey
from softprobe_otel.tape.spool import BLOCK, Spool

if TYPE_CHECKING:
    from softprobe_otel.filesystem.recording import RecordingView

_MOST_FILES, _MOST_BYTES = 2000, 64 << 20  # for one call, outside workspaces
_ONE_TICK_NS = 20_000_000


class _Touched(Struct):
    before: os.stat_result | None
    appended: bool = False  # and nothing else
    certain: bool = False  # changed, even if its status says otherwise


class _Watch(Struct):
    touched: dict[str, _Touched] = {}
    survey: Survey | None = None


class CallChanges:
    """Watches the calls that run during a recording, and attaches their file changes to their answers."""

    def __init__(self, view: RecordingView) -> None:
        self._view = view
        self._files = view.files
        self._captured: dict[str, tuple[int, Signature | None]] = {}  # when that call began, and what it left
        self._listings = Listings()
        view.episode.on_stop(self._listings.close)

    def _watch(self, live: Live) -> _Watch:
        watch: _Watch = self._files.watched.setdefault(live, _Watch())
        return watch

    def about_to_write(self, live: Live, path: str, need: AccessKind) -> None:
        """Note a path's status before a wrapped call writes to it."""
        if live.call.read_only or live.muted:
            return
        touched = self._watch(live).touched
        if path not in touched:
            if path in self._view.writers:
                self._view.note_closed_files()
            touched[path] = _Touched(_status(path), appended=True)
        if need is not AccessKind.SIZE and touched[path].appended and touched[path].before:
            self._view.versions.keep(path, path)
        one = touched[path]
        one.appended &= need is AccessKind.SIZE
        # Within one tick of the file clock, an equal status proves nothing.
        one.certain = need is not AccessKind.SIZE and bool(
            one.before and wall_ns() - one.before.st_ctime_ns < _ONE_TICK_NS
        )

    def opened_natively(self, live: Live, path: str) -> None:
        """Note that native code beneath a wrapped call has opened, made or removed a path."""
        found = _status(path)
        began_ns = wall_ns() - (steady_ns() - live.started_ns) - _ONE_TICK_NS
        if found is None or (found.st_ctime_ns >= began_ns and kind_of(found) == "file"):
            self._watch(live).touched.setdefault(path, _Touched(found or os.lstat(os.sep), certain=True))

    def began(self, live: Live) -> None:
        """Watch the program's open databases, since the call may use their connections."""
        for database in self._view.databases:
            for path in (database, f"{database}-wal"):
                self._watch(live).touched[path] = _Touched(_status(path))

    def starts_process(self, live: Live, folder: str | None) -> None:
        """Start a survey of the folders in which the call's process is likely to write."""
        view, watch = self._view, self._watch(live)
        roots = self._files.roots_for(live, folder)
        with contextlib.suppress(OSError):
            view.versions.keep_for_command(os.path.realpath(folder or os.getcwd()), repr(live.call.request))
        nodes = view.state.nodes
        roots |= {
            name: False
            for name, node in nodes.items()
            if node.made and node.kind == "dir" and not nodes[os.path.dirname(name)].made and name not in roots
        }
        if watch.survey is not None:
            watch.survey.include(roots)
            return
        view.note_closed_files()
        watch.survey = Survey(roots, self._files.is_unwatched, view.episode.plan.folder, self._listings)
        self._files.too_large.update(watch.survey.too_large)

    def finishing(self, live: Live, watch: _Watch, answer: Answer) -> None:
        """Attach the changed files and their contents to `answer`."""
        records: list[FileRecord] = []
        attachments: dict[str, bytes | Spool] = {}
        count, size = 0, 0
        for path, is_new_folder in self._changed(watch).items():
            workspace = self._files.workspace_at(path)
            if workspace is None and (count >= _MOST_FILES or size >= _MOST_BYTES):
                continue
            with contextlib.suppress(OSError):  # it cannot be read, or is gone again
                if described := self._describe(live, path, watch.touched.get(path), whole=workspace is not None):
                    record, data = described
                    if is_new_folder and record.kind == "dir":
                        record.content = "listed"
                    signature = self._captured[path][1]
                    self._view.state.learn(path, record, signature=signature, written=True)
                    record.at, record.target = self._files.portable(path), encode_name(record.target)
                    record.digest = workspace.seed_digest if workspace else ""
                    records.append(record)
                    if record.content != "end":
                        attachments |= self._view.versions.before(path, record.at, from_seed=True)
                    if data is not None:
                        attachments[f"file:{record.at}"] = data
                    count, size = count + (workspace is None), size + (len(data) if isinstance(data, bytes) else 0)
        if records:
            self._view.remember()
            answer.attachments = {**(answer.attachments or {}), CHANGES: msgspec.json.encode(records), **attachments}

    def _changed(self, watch: _Watch) -> dict[str, bool]:
        changed: dict[str, bool] = {}
        for path, touched in list(watch.touched.items()):
            before, now = touched.before, _status(path)
            if before is None and now is None:
                continue
            if before is None or now is None or touched.certain or _differs(before, now):
                is_log = path.endswith("-wal") and path[:-4] in self._view.databases
                changed[path[:-4] if is_log else path] = False
            if kind_of(now) == "dir" and (before is None or now is None or before.st_ino != now.st_ino):
                for folder, inner, names in os.walk(path):  # it may have been moved here, with all in it
                    changed[folder] = True
                    changed |= {os.path.join(folder, name): False for name in sorted([*inner, *names])}
        if (survey := watch.survey) is not None:
            # The program's own files may lie anywhere, as a temporary one does that a command is to fill.
            own = [
                name
                for name, node in self._view.state.nodes.items()
                if node.kind == "file" and (node.open or node.made)
            ]
            for name in own[-_MOST_FILES:]:
                if (now := _status(name)) is None or now.st_ctime_ns >= survey.since:
                    changed.setdefault(name, False)
            changed |= survey.changes()
        return dict(sorted(changed.items()))

    def _describe(
        self, live: Live, path: str, touched: _Touched | None, *, whole: bool
    ) -> tuple[FileRecord, bytes | Spool | None] | None:
        state, found = self._view.state, status_or_none(path)
        node, signature = state.nodes.get(path), found and signature_of(found)
        if touched is None and self._is_changed_by_other(live, path, found):
            return None
        if kind_of(_status(os.path.dirname(path))) != "dir":  # it went with its folder
            return None
        self._captured[path] = live.started_ns, signature
        record = FileRecord(path, kind_of(found))
        if found is None or record.kind in ("other", "link"):
            record.target = os.readlink(path) if record.kind == "link" else ""
            return record, None
        record.status = Status.of(found)
        if record.kind == "dir":
            return record, None
        start = 0
        if touched is not None and touched.appended and touched.before is not None:
            record.content, start = "end", touched.before.st_size
            record.afresh = not whole and (
                node is None or not (node.open or node.signature == signature_of(touched.before))
            )
            record.status = Status.of(touched.before) if record.afresh else None
        else:
            record.content = "whole"
        if path in self._view.databases:
            image = databases.image_of(path) if whole or found.st_size <= SIZE_LIMIT else None
            return None if image is None else (record, image)
        if found.st_size - start > SIZE_LIMIT and whole:
            with open_file(path) as file:
                file.seek(start)
                return record, Spool(iter(lambda: file.read(BLOCK), b""))
        if found.st_size - start <= SIZE_LIMIT:
            content = record.content
            data = with_content(
                Observation(record), path, live.episode.redactor.secrets, found.st_size - start, start=start
            ).data
            if data and _is_git_object_with_secret(path, data, live):
                return None
            if whole or record.content == content:
                record.content = content
                return record, data
        return FileRecord(path, "file", Status.of(found), afresh=True), None

    def _is_changed_by_other(self, live: Live, path: str, found: os.stat_result | None) -> bool:
        """Return whether a change during the command may be the program's own or another command's."""
        state = self._view.state
        node = state.nodes.get(path)
        if node is not None and node.open and node.appending:  # the program's log, or the command's own output
            return True
        began, left = self._captured.get(path, (0, None))
        if began > live.started_ns and left == (found and signature_of(found)):
            return True
        if path.endswith(("-wal", "-shm", "-journal")) and path.rpartition("-")[0] in self._view.databases:
            return True
        seen = max(state.seen_at.get(path, 0), state.seen_at.get(os.path.dirname(path) + os.sep, 0))
        return seen > live.started_ns


def _is_git_object_with_secret(path: str, data: bytes, live: Live) -> bool:
    """Return whether the file is a git object that holds a secret.

    It is compressed, and named by its content, so it can be neither searched as it is nor edited.
    """
    if os.path.basename(os.path.dirname(os.path.dirname(path))) == "objects":
        with contextlib.suppress(zlib.error):
            return bool(live.episode.redactor.scrubber.find(zlib.decompressobj().decompress(data, SIZE_LIMIT)))
    return False


def _status(path: str) -> os.stat_result | None:
    with contextlib.suppress(OSError, ValueError):
        return os.lstat(path)
    return None


def _differs(before: os.stat_result, now: os.stat_result) -> bool:
    if kind_of(before) == kind_of(now) == "dir":
        return (before.st_ino, before.st_mode) != (now.st_ino, now.st_mode)
    return (signature_of(before), before.st_mode) != (signature_of(now), now.st_mode)
