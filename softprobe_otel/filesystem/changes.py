"""Records what a command or a wrapped call does to files, on the call's entry, since a replay runs neither.

A wrapped call's own writes are seen one by one, so only a call that starts a process costs a survey. Whatever is not
caught here is still taped when the program looks at it.
"""

from __future__ import annotations

import contextlib
import os
import re
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct

from softprobe_otel._util.clock import steady_ns, wall_ns
from softprobe_otel._util.real_os import open_file
from softprobe_otel.episodes.calls import Answer
from softprobe_otel.episodes.turns import Live
from softprobe_otel.filesystem import databases, git_objects
from softprobe_otel.filesystem.episode_files import CHANGES, content_name
from softprobe_otel.filesystem.file_versions import BOOKKEEPING
from softprobe_otel.filesystem.observing import Observation, with_content
from softprobe_otel.filesystem.places import encode_name, is_within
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
_FREE_SURVEYS_NS = 1_000_000_000
_UNSURE = (0, 0, 0)  # a signature that no file has
_ONLY_READS = re.compile(
    r"(?:\S*/)?(?:cat|cmp|date|diff|du|echo|[ef]?grep|head|ls|ping|ps|pwd|rg|sleep|stat|tail|true|wc|which)"
    r"(?: [^>;&|`$(\n]*)?"
)


class _Touched(Struct):
    before: os.stat_result | None
    appended: bool = False  # and nothing else
    certain: bool = False  # changed, even if its status says otherwise
    is_current: bool = False  # of the calls that have opened it for writing, this one did so last


class _Watch(Struct):
    since_ns: int  # the call's start, or its latest input: a replay makes the changes that follow at that point
    touched: dict[str, _Touched] = {}
    survey: Survey | None = None
    roots: dict[str, bool] = {}
    after_input: int = 0  # see `FileRecord`
    read: dict[str, Signature | None] = {}  # what the program first found in workspaces, since `since_ns`
    spent_ns: int = 0  # on surveys in the middle of the call
    records: list[FileRecord] = []
    attachments: dict[str, bytes | Spool] = {}
    versions: dict[str, int] = {}  # how many records each path has


class CallChanges:
    """Watches the calls that run during a recording, and attaches their file changes to their answers."""

    def __init__(self, view: RecordingView) -> None:
        self._view = view
        self._files = view.files
        self._listings = Listings()
        view.episode.on_stop(self._listings.close)
        self.answered: set[Live] = set()  # the commands whose answer to their latest input has not been surveyed

    def _watch(self, live: Live) -> _Watch:
        watch: _Watch = self._files.watched.setdefault(live, _Watch(live.started_ns))
        return watch

    def _others(self, live: Live) -> list[tuple[Live, _Watch]]:
        return [(other, watch) for other, watch in list(self._files.watched.items()) if other is not live]

    def about_to_write(self, live: Live, path: str, need: AccessKind) -> None:
        """Note a path's status before a wrapped call writes to it."""
        if live.call.read_only or live.muted:
            return
        touched = self._watch(live).touched
        for other, watch in self._others(live):
            if (theirs := watch.touched.get(path)) and theirs.is_current:  # what it has written so far is its own
                self._collect(other, watch, self._changed_by_hand({path: theirs}))
                theirs.is_current = False
        if path not in touched:
            if path in self._view.writers:
                self._view.note_closed_files()
            touched[path] = _Touched(_status(path), appended=True)
        if need is not AccessKind.SIZE and touched[path].appended and touched[path].before:
            self._view.versions.keep(path, path)
        one = touched[path]
        one.is_current = True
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
        watch.roots |= roots
        if watch.survey is not None:
            watch.survey.include(roots)
            return
        view.note_closed_files()
        watch.survey = Survey(roots, self._files.is_unwatched, view.episode.plan.folder, self._listings)
        self._files.too_large.update(watch.survey.too_large)

    def about_to_send(self, live: Live, count: int) -> None:
        """End a round of a dialogue: the command's changes from now on follow its input number `count`."""
        self.answered.discard(live)
        if (watch := self._files.watched.get(live)) is not None:
            watch.after_input = watch.after_input or 1  # no replay knows which command it is before any input
            if self._survey_now(live, watch):
                watch.after_input, watch.since_ns, watch.read = count, steady_ns(), {}

    def about_to_read(self, path: str) -> None:
        """Note that the program reads a workspace's file while commands run. Such a read is not taped."""
        for watch in list(self._files.watched.values()):
            if watch.survey is not None and path not in watch.read:
                watch.read[path] = (found := _status(path)) and signature_of(found)

    def survey_answered(self) -> None:
        """Collect what dialogues have changed for their latest answers, before the program uses a file."""
        while self.answered:
            if (watch := self._files.watched.get(live := self.answered.pop())) is not None:
                self._survey_now(live, watch)

    def _survey_now(self, live: Live, watch: _Watch) -> bool:
        """Collect a running command's changes so far. Return False if surveys have taken too much of its time."""
        started_ns = steady_ns()
        is_costly = watch.spent_ns > _FREE_SURVEYS_NS + (started_ns - live.started_ns) // 10
        if is_costly and not any(watch.roots.values()):  # in a workspace, nothing else would tape them in time
            return False
        self._view.tape_own_writes()
        # The next survey starts first, so that no change falls between the two.
        following = Survey(watch.roots, self._files.is_unwatched, self._view.episode.plan.folder, self._listings)
        self._collect(live, watch, self._changed(watch))
        watch.survey = following
        watch.spent_ns += steady_ns() - started_ns
        return True

    def finishing(self, live: Live, watch: _Watch, answer: Answer) -> None:
        """Attach the changed files and their contents to `answer`."""
        self.answered.discard(live)
        self._collect(live, watch, self._changed(watch))
        if watch.records:
            self._view.remember()
            listed = {CHANGES: msgspec.json.encode(watch.records)}
            answer.attachments = {**(answer.attachments or {}), **listed, **watch.attachments}

    def _collect(self, live: Live, watch: _Watch, changed: dict[str, bool]) -> None:
        """Describe those of the changes that are the call's own, and keep them for its answer."""
        count, size = 0, 0
        for path in sorted(changed, key=lambda path: (bool(BOOKKEEPING.search(path)), path)):
            workspace = self._files.workspace_at(path)
            if workspace is None and (count >= _MOST_FILES or size >= _MOST_BYTES):
                continue
            with contextlib.suppress(OSError):  # it cannot be read, or is gone again
                found = status_or_none(path)
                if self._is_changed_by_other(live, watch, path, found):
                    continue
                if path in watch.read and watch.read[path] != (found and signature_of(found)):
                    live.episode.note(
                        f"the program read {self._files.portable(path)} before {live.call.operation}, which was "
                        "running, changed it; a replay has the change sooner. Wait for the command, or use no workspace"
                    )
                overlaps = self._view.state.last_changes.get(path, (0, 0))[0] > watch.since_ns
                if overlaps and workspace and path in watch.touched:
                    watch.touched[path].appended = False  # a replay may serve two appends in the other order
                if described := self._describe(live, path, found, watch.touched.get(path), whole=workspace is not None):
                    record, data = described
                    if changed[path] and record.kind == "dir":
                        record.content = "listed"
                    self._learn(watch, record, found, is_sure=not overlaps and not (watch.after_input and live.is_open))
                    record.digest = workspace.seed_digest if workspace else ""
                    self._add(watch, record, data)
                    count, size = count + (workspace is None), size + (len(data) if isinstance(data, bytes) else 0)

    def _learn(self, watch: _Watch, record: FileRecord, found: os.stat_result | None, *, is_sure: bool) -> None:
        """Note that a change is accounted for. Unless it `is_sure` to replay in this order, a read is taped too."""
        state, path = self._view.state, record.at
        is_sure &= record.content != "end" or getattr(state.nodes.get(path), "signature", None) != _UNSURE
        state.learn(path, record, signature=found and (signature_of(found) if is_sure else _UNSURE), written=True)
        state.note_change(path, now := steady_ns(), found.st_ctime_ns if found else 0)
        for one in [watch, *self._files.watched.values()]:
            if touched := one.touched.get(path):
                touched.before, touched.certain = found, False
        start = self._view.episode.plan.started_ns
        record.between_us = (watch.since_ns - start) // 1000, (now - start) // 1000

    def _add(self, watch: _Watch, record: FileRecord, data: bytes | Spool | None) -> None:
        path = record.at
        record.at, record.target = self._files.portable(path), encode_name(record.target)
        record.after_input, record.version = watch.after_input, watch.versions.get(path, 0)
        watch.versions[path] = record.version + 1
        watch.records.append(record)
        if record.content != "end":
            watch.attachments |= self._view.versions.before(path, record.at, from_seed=True)
        if data is not None:
            watch.attachments[content_name(record.at, record.version)] = data

    def _changed_by_hand(self, written: dict[str, _Touched]) -> dict[str, bool]:
        """Return those of the paths that a wrapped call opened which have changed, with True for a new folder."""
        changed: dict[str, bool] = {}
        for path, touched in list(written.items()):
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
        return changed

    def _changed(self, watch: _Watch) -> dict[str, bool]:
        changed = self._changed_by_hand(watch.touched)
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
        return changed

    def _describe(
        self, live: Live, path: str, found: os.stat_result | None, touched: _Touched | None, *, whole: bool
    ) -> tuple[FileRecord, bytes | Spool | None] | None:
        node = self._view.state.nodes.get(path)
        if kind_of(_status(os.path.dirname(path))) != "dir":  # it went with its folder
            return None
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
                node is None or not (node.open or node.signature in (_UNSURE, signature_of(touched.before)))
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
            if data and any(self._view.versions.scrubbed("", one) != one for one in git_objects.inflated(path, data)):
                return None
            if whole or record.content == content:
                record.content = content
                return record, data
        return FileRecord(path, "file", Status.of(found), afresh=True), None

    def _is_changed_by_other(self, live: Live, watch: _Watch, path: str, found: os.stat_result | None) -> bool:
        """Return whether a change during the call is the program's or another call's, or the program has seen it."""
        state, touched, others = self._view.state, watch.touched.get(path), self._others(live)
        if touched is not None and touched.is_current:
            return False
        if any(path in other.touched and other.touched[path].is_current for _, other in others):
            return True
        if touched is not None:
            return False
        node = state.nodes.get(path)
        if node is not None and node.open and node.appending:  # the program's log, or the command's own output
            return True
        collected_ns, changed_ns = state.last_changes.get(path, (0, 0))
        if collected_ns > live.started_ns and changed_ns == (found.st_ctime_ns if found else 0):
            return True
        if path.endswith(("-wal", "-shm", "-journal")) and path.rpartition("-")[0] in self._view.databases:
            return True
        if max(state.seen_at.get(path, 0), state.seen_at.get(os.path.dirname(path) + os.sep, 0)) > watch.since_ns:
            return True
        # The system does not say who wrote a file. It goes to the first command to end, unless another is likelier.
        own = _likelihood(live, path) if others else 0
        return any(_could_have(other, path, found) and _likelihood(call, path) > own for call, other in others)


def _could_have(watch: _Watch, path: str, found: os.stat_result | None) -> bool:
    """Return whether a command was running when the path changed, and will find that change."""
    if watch.survey is None or not any(is_within(path, root) for root in watch.roots):
        return False
    found = found or _status(os.path.dirname(path))
    return found is not None and found.st_ctime_ns >= watch.survey.since


def _likelihood(live: Live, path: str) -> int:
    """Return 2 for a command line that sends output to the file, 0 for one that only reads, and else 1."""
    params = live.call.request.get("params")
    words = [*map(str, params.get("argv") or params.get("shell", ()))] if isinstance(params, dict) else []
    line = words[2] if words[1:2] == ["-c"] and len(words) == 3 else " ".join(words)
    if re.search(rf"(>|\btee( -a)? | -o ) *['\"]?(\S*/)?{re.escape(os.path.basename(path))}(?![\w.-])", line):
        return 2
    return 0 if _ONLY_READS.fullmatch(line) else 1


def _status(path: str) -> os.stat_result | None:
    with contextlib.suppress(OSError, ValueError):
        return os.lstat(path)
    return None


def _differs(before: os.stat_result, now: os.stat_result) -> bool:
    if kind_of(before) == kind_of(now) == "dir":
        return (before.st_ino, before.st_mode) != (now.st_ino, now.st_mode)
    return (signature_of(before), before.st_mode) != (signature_of(now), now.st_mode)
