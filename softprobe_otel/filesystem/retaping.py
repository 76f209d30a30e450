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
from softprobe_otel.filesystem.facts import AccessKind, FileRecord, Status, kind_of, status_or_none
from softprobe_otel.filesystem.observing import Observation, observe, with_content
from softprobe_otel.filesystem.places import spell
from softprobe_otel.filesystem.state_index import FileStateIndex
from softprobe_otel.filesystem.survey import Survey
from softprobe_otel.filesystem.view import ResolvedPath
from softprobe_otel.tape.format import Setup
from softprobe_otel.tape.spool import Spool

if TYPE_CHECKING:
    from softprobe_otel.filesystem.replaying import ReplayingView


class Retaping:
    """A path is taped when the program looks at it. A workspace is not modelled, so its changes go with their call."""

    def __init__(self, view: ReplayingView) -> None:
        self._view = view
        self._knows_nothing = FileStateIndex(view.episode.plan.folder)
        self._untaped: dict[str, bool] = {}  # name: whether a live call has changed it
        self._taped: dict[tuple[str, AccessKind], object] = {}
        self._overwritten: set[str] = set()
        self._surveys: dict[Live, Survey] = {}
        self._touched: dict[Live, set[str]] = {}
        if recorder := view.episode.recorder:
            recorder.remember(Setup(places=view.places.recorded))

    def is_untaped(self, name: str, *, changed: bool = False) -> None:
        self._untaped[name] = changed or self._untaped.get(name, False)
        if changed:
            self._untaped[os.path.dirname(name)] = True
            self._overwritten.discard(name)

    def reached(self, spot: ResolvedPath) -> None:
        ask, name = spot.ask, spot.name
        if ask.beneath is not None:
            if ask.writes and spot.zone == "workspace":
                self._touched.setdefault(ask.beneath, set()).add(name)
                self._view.around.watched.setdefault(ask.beneath, None)
            elif ask.writes and name:
                self.is_untaped(name, changed=True)
            return
        is_live = spot.zone == "real" and bool(name)
        visit = self._view.model.visit(name, name, 0) if is_live else self._view.model.visits.get(spot.asked, 0)
        if (is_live or name in self._untaped) and name not in self._overwritten:
            with contextlib.suppress(OSError):  # the program is about to meet the same
                self._tape(spot, visit, os.path.realpath(spot.real) if is_live else spot.real.rstrip(os.sep))
            if ask.writes:
                self._overwritten.add(name)

    def _tape(self, spot: ResolvedPath, visit: int, path: str) -> None:
        view, name = self._view, spot.name
        need = AccessKind.CONTENT if spot.ask.need is AccessKind.SIZE else spot.ask.need
        found = status_or_none(path)
        signature = found and (found.st_ino, found.st_size, found.st_ctime_ns)
        if any(self._taped.get((name, one), ()) == signature for one in (need, AccessKind.CONTENT)):
            return
        self._taped[name, need] = signature
        if (finding := observe(self._knows_nothing, name, path, need)) is None:
            return
        fact, listing = finding.fact, finding.listing
        fact.asked, fact.visit, fact.after_write = spot.asked or name, visit, self._untaped.get(name, False)
        if fact.content == "whole" and found:
            finding = with_content(finding, path, view.episode.redactor.secrets, found.st_size, spelled=name)
        if listing is not None:
            inside = {os.path.basename(one) for one in self._untaped if os.path.dirname(one) == name}
            listing.gone = sorted(inside - {"", *listing.order})
        call = call_for(view.places, name, need)
        OwnEntries.of(view.episode).tape(call, answer_for(view.places, finding))

    def starts_process(self, live: Live, folder: str | None) -> None:
        around = self._view.around
        roots = {root: True for root, is_workspace in around.roots_for(live, folder).items() if is_workspace}
        if roots and live not in self._surveys:
            self._surveys[live] = Survey(roots, around.is_unwatched, around.episode.plan.folder)

    def finishing(self, live: Live, answer: Answer | None) -> None:
        around, survey = self._view.around, self._surveys.pop(live, None)
        facts: list[FileRecord] = []
        contents: dict[str, bytes | Spool] = {}
        for path in sorted({*self._touched.pop(live, ()), *(survey.changes() if survey else ())}):
            found, workspace = status_or_none(path), around.workspace_at(path)
            fact = FileRecord(around.portable(path), kind_of(found), digest=workspace.seed_digest if workspace else "")
            if fact.kind == "link":
                fact.target = spell(os.readlink(path))
            elif found is not None and fact.kind == "file":
                fact.status, fact.content = Status.of(found), "whole"
                finding = with_content(Observation(FileRecord(path, "file")), path, live.episode.redactor.secrets, 0)
                contents[f"file:{fact.at}"] = finding.data or b""
            facts.append(fact)
        if facts and answer is not None:
            answer.attachments = {**(answer.attachments or {}), CHANGES: msgspec.json.encode(facts), **contents}
