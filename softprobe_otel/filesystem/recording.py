"""A recording works on the real disk, and tapes each thing that it finds there once."""

from __future__ import annotations

import errno
import os
from typing import TYPE_CHECKING, Any

from softprobe_otel._util.clock import steady_ns
from softprobe_otel.episodes.calls import Answer
from softprobe_otel.episodes.own_entries import OwnEntries
from softprobe_otel.episodes.turns import Live
from softprobe_otel.filesystem.changes import Changes
from softprobe_otel.filesystem.edited_since import what_was_left
from softprobe_otel.filesystem.entries import answer_for, call_for
from softprobe_otel.filesystem.facts import AccessKind, FileRecord, signature_of, status_or_none
from softprobe_otel.filesystem.observing import Observation, observe, with_content
from softprobe_otel.filesystem.places import is_within, normal
from softprobe_otel.filesystem.state_index import Node
from softprobe_otel.filesystem.view import PathRequest, ResolvedPath, View
from softprobe_otel.tape.format import Setup

if TYPE_CHECKING:
    from softprobe_otel.filesystem.episode_files import EpisodeFiles

# A shadow tree gives these by itself.
_NATURAL = {errno.ENOENT, errno.EEXIST, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.EINVAL}


class RecordingView(View):
    def __init__(self, around: EpisodeFiles) -> None:
        super().__init__(around)
        self.changes = Changes(self)
        self.writers: dict[str, list[tuple[int, int]]] = {}  # name: descriptors and their inodes
        self._places_taped = False
        with self.model:
            for stand_in in ("<cwd>", "<tmp>"):
                self.model.set(self.places.recorded[stand_in], "dir")

    def remember(self, files_left: dict[str, str] | None = None) -> None:
        if (recorder := self.episode.recorder) and (files_left or not self._places_taped):
            self._places_taped = True
            recorder.remember(Setup(places=self.places.recorded, files_left=files_left or {}))

    def in_workspace(self, spot: ResolvedPath) -> ResolvedPath:
        if spot.ask.beneath is not None and spot.ask.writes:
            self.changes.about_to_write(spot.ask.beneath, spot.real, spot.ask.need)
        elif spot.ask.writes:
            self.model.visit(spot.name, spot.name, steady_ns())
        return spot

    def outside_workspaces(self, ask: PathRequest) -> ResolvedPath:
        if self.is_credential(ask):
            return ResolvedPath(ask, "real", ask.path)
        if ask.beneath is not None:
            if ask.writes:
                folder, base = os.path.split(ask.path.rstrip(os.sep))
                path = os.path.realpath(ask.path) if ask.follow else os.path.join(os.path.realpath(folder), base)
                self.changes.about_to_write(ask.beneath, normal(path), ask.need)
            return ResolvedPath(ask, "real", ask.path)
        parts = self.split(ask.path)
        asked = normal(os.sep.join(parts) + os.sep)
        visit = self.model.visit(asked, asked + os.sep if ask.need is AccessKind.LISTING else asked, steady_ns())
        try:
            name = self.resolve(parts, ask, lambda step, need: self._meet(step, need, asked, visit, ask.need))
        except OSError:  # the call itself is about to meet the same
            name = asked
        return ResolvedPath(ask, "modelled", name, name, asked, self.kind_at(name))

    def _meet(self, name: str, need: AccessKind | None, asked: str, visit: int, wanted: AccessKind) -> Node | None:
        if name in self.writers:
            self._seal(name)
        finding = observe(
            self.model, name, name, need, self.around.hidden_in(name) if need is AccessKind.LISTING else ()
        )
        if finding is not None:
            fact, node = finding.fact, self.model.nodes.get(name)
            fact.asked, fact.visit = asked, visit
            if fact.content in ("whole", "start"):
                size = node.hole if node and fact.content == "start" else fact.status.size if fact.status else 0
                finding = with_content(finding, name, self.episode.redactor.secrets, size, spelled=asked)
            self._tape(finding, wanted)
            self.model.learn(name, fact, finding.listing, signature=finding.signature)
            if not fact.after_write and (fact.content == "whole" or fact.kind == "missing"):
                self.model.note_original(name, fact.kind)
        return self.model.find(name)

    def _tape(self, finding: Observation, need: AccessKind) -> None:
        self.remember()
        call = call_for(self.places, finding.fact.at, need)
        OwnEntries.of(self.episode).tape(call, answer_for(self.places, finding))

    def refused(self, spot: ResolvedPath, code: int) -> None:
        if spot.zone == "modelled" and code not in _NATURAL:
            fact = FileRecord(spot.name, "other", errno=code, asked=spot.asked, visit=self.model.visits[spot.asked])
            self._tape(Observation(fact), spot.ask.need)

    def opened(self, spot: ResolvedPath, flags: int, descriptor: int | None) -> None:
        super().opened(spot, flags, descriptor)
        if spot.zone != "real" and spot.ask.beneath is None:
            if descriptor is not None:
                self.writers.setdefault(spot.name, []).append((descriptor, os.fstat(descriptor).st_ino))
                if spot.zone == "workspace":
                    self.model.set(spot.name, "file", open=True, appending=bool(flags & os.O_APPEND))
            self.around.has_writers = True

    def altered(self, spot: ResolvedPath) -> None:
        super().altered(spot)
        node = self.model.nodes.get(spot.name)
        if spot.zone == "modelled" and node and node.signature and (found := status_or_none(spot.name)):
            self.model.set(spot.name, node.kind, signature=(*node.signature[:2], found.st_mtime_ns))

    def moved(self, source: ResolvedPath, target: ResolvedPath, *, linked: bool = False) -> None:
        super().moved(source, target, linked=linked)
        if not linked and source.name and target.name:
            for name in [name for name in self.writers if is_within(name, source.name)]:
                self.writers[target.name + name[len(source.name) :]] = self.writers.pop(name)

    def began(self, live: Live) -> None:
        self.seal_closed_files()
        self.around.has_writers = bool(self.databases)
        self.changes.began(live)

    def starts_process(self, live: Live, folder: str | None) -> None:
        self.changes.starts_process(live, folder)

    def finishing(self, live: Live, watch: Any, answer: Answer | None) -> None:
        if answer is not None:
            self.changes.finishing(live, watch, answer)

    def seal_closed_files(self) -> None:
        for name in list(self.writers):
            self._seal(name)

    def _seal(self, name: str) -> None:
        """Once the program has closed a file, any further change to it is someone else's, and so news."""
        self.writers[name] = [writer for writer in self.writers[name] if _is_open(*writer)]
        if not self.writers[name]:
            del self.writers[name]
            node, found = self.model.nodes.get(name), status_or_none(name)
            if node is not None and node.open and found is not None and name not in self.databases:
                self.model.set(name, node.kind, open=False, signature=signature_of(found))

    def wind_up(self) -> None:
        if left := what_was_left(self.model, self.places, self.episode):
            self.remember(files_left=left)


def _is_open(descriptor: int, inode: int) -> bool:
    try:
        return os.fstat(descriptor).st_ino == inode
    except OSError:
        return False
