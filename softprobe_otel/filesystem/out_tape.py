"""For an `out` tape: what a replay finds in files that did not come from its tape, and what live calls do to them."""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING

import msgspec

from softprobe_otel.episodes.calls import Answer
from softprobe_otel.episodes.own_entries import OwnEntries
from softprobe_otel.episodes.turns import Live
from softprobe_otel.filesystem.entries import answer_for, call_for
from softprobe_otel.filesystem.episode_files import CHANGES
from softprobe_otel.filesystem.observing import Observation, observe, with_content
from softprobe_otel.filesystem.places import encode_name
from softprobe_otel.filesystem.records import AccessKind, FileRecord, Status, kind_of, status_or_none
from softprobe_otel.filesystem.state_index import FileStateIndex
from softprobe_otel.filesystem.survey import Survey
from softprobe_otel.filesystem.view import ResolvedPath
from softprobe_otel.tape.format import Setup
from softprobe_otel.tape.spool import Spool

if TYPE_CHECKING:
    from softprobe_otel.filesystem.replaying import ReplayingView


class OutTapeFiles:
    """Writes the file entries of an `out` tape that the replayed tape does not supply.

    A path is taped when the program looks at it. A workspace is not modelled, so its changes go with their call.
    """

    def __init__(self, view: ReplayingView) -> None:
        self._view = view
        self._empty_state = FileStateIndex(view.episode.plan.folder)
        self._untaped: dict[str, bool] = {}  # name: whether a live call has changed it
        self._taped: dict[tuple[str, AccessKind], object] = {}
        self._overwritten: set[str] = set()
        self._surveys: dict[Live, Survey] = {}
        self._touched: dict[Live, set[str]] = {}
        if recorder := view.episode.recorder:
            recorder.remember(Setup(places=view.places.recorded))

    def mark_untaped(self, name: str, *, changed: bool = False) -> None:
        """Note that a path's state did not come from the tape. `changed` means that a live call changed it."""
        self._untaped[name] = changed or self._untaped.get(name, False)
        if changed:
            self._untaped[os.path.dirname(name)] = True
            self._overwritten.discard(name)

    def prepared(self, resolved: ResolvedPath) -> None:
        """Tape the path of a call if it is live or untaped, or note a live call's write to it."""
        request, name = resolved.request, resolved.name
        if request.beneath is not None:
            if request.writes and resolved.zone == "workspace":
                self._touched.setdefault(request.beneath, set()).add(name)
                self._view.files.watched.setdefault(request.beneath, None)
            elif request.writes and name:
                self.mark_untaped(name, changed=True)
            return
        is_live = resolved.zone == "real" and bool(name)
        visit = self._view.state.visit(name, name, 0) if is_live else self._view.state.visits.get(resolved.asked, 0)
        if (is_live or name in self._untaped) and name not in self._overwritten:
            with contextlib.suppress(OSError):  # the program is about to meet the same
                self._tape(
                    resolved, visit, os.path.realpath(resolved.real) if is_live else resolved.real.rstrip(os.sep)
                )
            if request.writes:
                self._overwritten.add(name)

    def _tape(self, resolved: ResolvedPath, visit: int, path: str) -> None:
        view, name = self._view, resolved.name
        need = AccessKind.CONTENT if resolved.request.need is AccessKind.SIZE else resolved.request.need
        found = status_or_none(path)
        signature = found and (found.st_ino, found.st_size, found.st_ctime_ns)
        if any(self._taped.get((name, one), ()) == signature for one in (need, AccessKind.CONTENT)):
            return
        self._taped[name, need] = signature
        if (observation := observe(self._empty_state, name, path, need)) is None:
            return
        record, listing = observation.record, observation.listing
        record.asked, record.visit, record.after_write = resolved.asked or name, visit, self._untaped.get(name, False)
        if record.content == "whole" and found:
            observation = with_content(observation, path, view.episode.redactor.secrets, found.st_size, link_path=name)
        if listing is not None:
            inside = {os.path.basename(one) for one in self._untaped if os.path.dirname(one) == name}
            listing.gone = sorted(inside - {"", *listing.order})
        call = call_for(view.places, name, need)
        OwnEntries.of(view.episode).tape(call, answer_for(view.places, observation))

    def starts_process(self, live: Live, folder: str | None) -> None:
        """Start a survey of the workspaces in which the live command may write."""
        files = self._view.files
        roots = {root: True for root, is_workspace in files.roots_for(live, folder).items() if is_workspace}
        if roots and live not in self._surveys:
            self._surveys[live] = Survey(roots, files.is_unwatched, files.episode.plan.folder)

    def finishing(self, live: Live, answer: Answer | None) -> None:
        """Attach what the live call changed in workspaces to its answer."""
        files, survey = self._view.files, self._surveys.pop(live, None)
        records: list[FileRecord] = []
        contents: dict[str, bytes | Spool] = {}
        for path in sorted({*self._touched.pop(live, ()), *(survey.changes() if survey else ())}):
            found, workspace = status_or_none(path), files.workspace_at(path)
            record = FileRecord(files.portable(path), kind_of(found), digest=workspace.seed_digest if workspace else "")
            if record.kind == "link":
                record.target = encode_name(os.readlink(path))
            elif found is not None and record.kind == "file":
                record.status, record.content = Status.of(found), "whole"
                observation = with_content(
                    Observation(FileRecord(path, "file")), path, live.episode.redactor.secrets, 0
                )
                contents[f"file:{record.at}"] = observation.data or b""
            records.append(record)
        if records and answer is not None:
            answer.attachments = {**(answer.attachments or {}), CHANGES: msgspec.json.encode(records), **contents}
