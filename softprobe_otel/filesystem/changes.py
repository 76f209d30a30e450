"""What a command or a wrapped call does to files. It is attached to the call's entry, since a replay runs neither.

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

from softprobe_otel._util.clock import wall_ns
from softprobe_otel.episodes.calls import Answer
from softprobe_otel.episodes.turns import Live
from softprobe_otel.filesystem import databases
from softprobe_otel.filesystem.episode_files import CHANGES
from softprobe_otel.filesystem.facts import (
    SIZE_LIMIT,
    AccessKind,
    FileRecord,
    Signature,
    Status,
    kind_of,
    signature_of,
    status_or_none,
)
from softprobe_otel.filesystem.observing import Observation, with_content
from softprobe_otel.filesystem.places import spell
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


class Changes:
    def __init__(self, view: RecordingView) -> None:
        self._view = view
        self._around = view.around
        self._captured: dict[str, tuple[int, Signature | None]] = {}  # when that call began, and what it left
        self._listings: Listings = {}

    def _watch(self, live: Live) -> _Watch:
        watch: _Watch = self._around.watched.setdefault(live, _Watch())
        return watch

    def about_to_write(self, live: Live, path: str, need: AccessKind) -> None:
        if live.call.read_only or live.muted:
            return
        touched = self._watch(live).touched
        if path not in touched:
            if path in self._view.writers:
                self._view.seal_closed_files()
            touched[path] = _Touched(_status(path), appended=True)
        one = touched[path]
        one.appended &= need is AccessKind.SIZE
        # Within one tick of the file clock, an equal status proves nothing.
        one.certain = need is not AccessKind.SIZE and bool(
            one.before and wall_ns() - one.before.st_ctime_ns < _ONE_TICK_NS
        )

    def began(self, live: Live) -> None:
        """The call may use a connection that the program has opened."""
        for database in self._view.databases:
            for path in (database, f"{database}-wal"):
                self._watch(live).touched[path] = _Touched(_status(path))

    def starts_process(self, live: Live, folder: str | None) -> None:
        view, watch = self._view, self._watch(live)
        roots = self._around.roots_for(live, folder)
        nodes = view.model.nodes
        roots |= {
            name: False
            for name, node in nodes.items()
            if node.made and node.kind == "dir" and not nodes[os.path.dirname(name)].made and name not in roots
        }
        if watch.survey is not None:
            watch.survey.include(roots)
            return
        view.seal_closed_files()
        watch.survey = Survey(roots, self._around.is_unwatched, view.episode.plan.folder, self._listings)
        self._around.too_large.update(watch.survey.too_large)

    def finishing(self, live: Live, watch: _Watch, answer: Answer) -> None:
        facts: list[FileRecord] = []
        attachments: dict[str, bytes | Spool] = {}
        files, size = 0, 0
        for path, is_new_folder in self._changed(watch).items():
            workspace = self._around.workspace_at(path)
            if workspace is None and (files >= _MOST_FILES or size >= _MOST_BYTES):
                continue
            with contextlib.suppress(OSError):  # it cannot be read, or is gone again
                if described := self._describe(live, path, watch.touched.get(path), whole=workspace is not None):
                    fact, data = described
                    if is_new_folder and fact.kind == "dir":
                        fact.content = "listed"
                    signature = self._captured[path][1]
                    self._view.model.learn(path, fact, signature=signature, written=True)
                    fact.at, fact.target = self._around.portable(path), spell(fact.target)
                    fact.digest = workspace.seed_digest if workspace else ""
                    facts.append(fact)
                    if data is not None:
                        attachments[f"file:{fact.at}"] = data
                    files, size = files + (workspace is None), size + (len(data) if isinstance(data, bytes) else 0)
        if facts:
            self._view.remember()
            answer.attachments = {**(answer.attachments or {}), CHANGES: msgspec.json.encode(facts), **attachments}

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
                for name, node in self._view.model.nodes.items()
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
        model, found = self._view.model, status_or_none(path)
        node, signature = model.nodes.get(path), found and signature_of(found)
        if touched is None and self._is_anothers(live, path, found):
            return None
        if kind_of(_status(os.path.dirname(path))) != "dir":  # it went with its folder
            return None
        self._captured[path] = live.started_ns, signature
        fact = FileRecord(path, kind_of(found))
        if found is None or fact.kind in ("other", "link"):
            fact.target = os.readlink(path) if fact.kind == "link" else ""
            return fact, None
        fact.status = Status.of(found)
        if fact.kind == "dir":
            return fact, None
        start = 0
        if touched is not None and touched.appended and touched.before is not None:
            fact.content, start = "end", touched.before.st_size
            fact.afresh = not whole and (
                node is None or not (node.open or node.signature == signature_of(touched.before))
            )
            fact.status = Status.of(touched.before) if fact.afresh else None
        else:
            fact.content = "whole"
        if path in self._view.databases:
            image = databases.image_of(path) if whole or found.st_size <= SIZE_LIMIT else None
            return None if image is None else (fact, image)
        if found.st_size - start > SIZE_LIMIT and whole:
            with open(path, "rb") as file:
                file.seek(start)
                return fact, Spool(iter(lambda: file.read(BLOCK), b""))
        if found.st_size - start <= SIZE_LIMIT:
            content = fact.content
            data = with_content(
                Observation(fact), path, live.episode.redactor.secrets, found.st_size - start, start=start
            ).data
            if data and _is_git_object_with_secret(path, data, live):
                return None
            if whole or fact.content == content:
                fact.content = content
                return fact, data
        return FileRecord(path, "file", Status.of(found), afresh=True), None

    def _is_anothers(self, live: Live, path: str, found: os.stat_result | None) -> bool:
        """Whether a change during a command is better not made at once, when a replay starts that command."""
        model = self._view.model
        node = model.nodes.get(path)
        if node is not None and node.open and node.appending:  # the program's log, or the command's own output
            return True
        began, left = self._captured.get(path, (0, None))
        if began > live.started_ns and left == (found and signature_of(found)):
            return True
        if path.endswith(("-wal", "-shm", "-journal")) and path.rpartition("-")[0] in self._view.databases:
            return True
        seen = max(model.seen_at.get(path, 0), model.seen_at.get(os.path.dirname(path) + os.sep, 0))
        return seen > live.started_ns


def _is_git_object_with_secret(path: str, data: bytes, live: Live) -> bool:
    """It is compressed, and named by its content, so it can be neither searched as it is nor edited."""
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
