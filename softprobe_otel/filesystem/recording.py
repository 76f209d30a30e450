"""A recording works on the real disk, and tapes each thing that it finds there once."""

from __future__ import annotations

import errno
import os
from typing import TYPE_CHECKING, Any

from softprobe_otel._util.clock import steady_ns
from softprobe_otel.episodes.calls import Answer
from softprobe_otel.episodes.own_entries import OwnEntries
from softprobe_otel.episodes.turns import Live
from softprobe_otel.filesystem.changes import CallChanges
from softprobe_otel.filesystem.entries import answer_for, call_for
from softprobe_otel.filesystem.observing import Observation, observe, with_content
from softprobe_otel.filesystem.places import is_within, normal
from softprobe_otel.filesystem.records import AccessKind, FileRecord, is_open, signature_of, status_or_none
from softprobe_otel.filesystem.state_index import Node
from softprobe_otel.filesystem.view import PathRequest, ResolvedPath, View
from softprobe_otel.tape.format import Setup

if TYPE_CHECKING:
    from softprobe_otel.filesystem.episode_files import EpisodeFiles

# A shadow tree gives these by itself.
_NOT_RECORDED = {errno.ENOENT, errno.EEXIST, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.EINVAL}


class RecordingView(View):
    """The view of a recording: it leaves calls on the real disk, and tapes what they depend on."""

    def __init__(self, files: EpisodeFiles) -> None:
        super().__init__(files)
        self.changes = CallChanges(self)
        self.writers: dict[str, list[tuple[int, int]]] = {}  # name: descriptors and their inodes
        self._places_taped = False
        with self.state:
            for token in ("<cwd>", "<tmp>"):
                self.state.set(self.places.recorded[token], "dir")

    def remember(self) -> None:
        """Put the run's folders in the tape's setup."""
        if (recorder := self.episode.recorder) and not self._places_taped:
            self._places_taped = True
            recorder.remember(Setup(places=self.places.recorded))

    def prepare(self, request: PathRequest) -> ResolvedPath:
        """Resolve the path of a call, once the changes that commands have answered for are collected."""
        if self.changes.answered:
            self.changes.survey_answered()
        return super().prepare(request)

    def in_workspace(self, resolved: ResolvedPath) -> ResolvedPath:
        """Note a write in a workspace. Nothing is taped there for the program's own calls."""
        if resolved.request.beneath is not None and resolved.request.writes:
            self.changes.about_to_write(resolved.request.beneath, resolved.real, resolved.request.need)
        elif resolved.request.writes:
            self.state.visit(resolved.name, resolved.name, steady_ns())
        is_read = resolved.request.beneath is None and resolved.request.need is AccessKind.CONTENT
        if is_read and (workspace := self.files.workspace_at(resolved.name)):
            workspace.note_read(self.episode, resolved.name)
            self.changes.about_to_read(resolved.name)
        return resolved

    def outside_workspaces(self, request: PathRequest) -> ResolvedPath:
        """Tape whatever the call needs to know of its path that the tape does not hold yet."""
        if self.is_credential(request):
            return ResolvedPath(request, "real", request.path)
        if request.beneath is not None:
            if request.writes:
                folder, base = os.path.split(request.path.rstrip(os.sep))
                path = (
                    os.path.realpath(request.path) if request.follow else os.path.join(os.path.realpath(folder), base)
                )
                self.changes.about_to_write(request.beneath, normal(path), request.need)
            return ResolvedPath(request, "real", request.path)
        parts = self.split(request.path)
        asked = normal(os.sep.join(parts) + os.sep)
        visit = self.state.visit(asked, asked + os.sep if request.need is AccessKind.LISTING else asked, steady_ns())
        try:
            name = self.resolve(
                parts, request, lambda step, need: self._load_node(step, need, asked, visit, request.need)
            )
        except OSError:  # the call itself is about to meet the same
            name = asked
        return ResolvedPath(request, "modelled", name, name, asked, self.kind_at(name))

    def _load_node(self, name: str, need: AccessKind | None, asked: str, visit: int, wanted: AccessKind) -> Node | None:
        if name in self.writers:
            self._note_if_closed(name)
        observation = observe(self.state, name, name, need)
        if observation is not None:
            record, node = observation.record, self.state.nodes.get(name)
            record.asked, record.visit = asked, visit
            if record.content in ("whole", "start"):
                size = node.hole if node and record.content == "start" else record.status.size if record.status else 0
                observation = with_content(observation, name, self.episode.redactor.secrets, size, link_path=asked)
            self._tape(observation, wanted)
            self.state.learn(name, record, observation.listing, signature=observation.signature)
        return self.state.find(name)

    def _tape(self, observation: Observation, need: AccessKind) -> None:
        self.remember()
        call = call_for(self.places, observation.record.at, need)
        OwnEntries.of(self.episode).tape(call, answer_for(self.places, observation))

    def refused(self, resolved: ResolvedPath, code: int) -> None:
        """Tape an error that the shadow tree would not give by itself, such as EACCES."""
        if resolved.zone == "modelled" and code not in _NOT_RECORDED:
            record = FileRecord(
                resolved.name, "other", errno=code, asked=resolved.asked, visit=self.state.visits[resolved.asked]
            )
            self._tape(Observation(record), resolved.request.need)

    def opened(self, resolved: ResolvedPath, flags: int, descriptor: int | None) -> None:
        """Note a file that was opened for writing, and its descriptor, to tell later when it is closed."""
        super().opened(resolved, flags, descriptor)
        if resolved.zone != "real" and resolved.request.beneath is None:
            if descriptor is not None:
                self.writers.setdefault(resolved.name, []).append((descriptor, os.fstat(descriptor).st_ino))
                if resolved.zone == "workspace":
                    self.state.set(resolved.name, "file", open=True, appending=bool(flags & os.O_APPEND))
            self.files.has_writers = True

    def altered(self, resolved: ResolvedPath) -> None:
        """Note a change of mode, owner or times, so that it does not pass for a change of content."""
        super().altered(resolved)
        node = self.state.nodes.get(resolved.name)
        if resolved.zone == "modelled" and node and node.signature and (found := status_or_none(resolved.name)):
            self.state.set(resolved.name, node.kind, signature=(*node.signature[:2], found.st_mtime_ns))

    def moved(self, source: ResolvedPath, target: ResolvedPath, *, linked: bool = False) -> None:
        """Note a rename or a hard link. Open descriptors follow a rename."""
        super().moved(source, target, linked=linked)
        if not linked and source.name and target.name:
            for name in [name for name in self.writers if is_within(name, source.name)]:
                self.writers[target.name + name[len(source.name) :]] = self.writers.pop(name)

    def began(self, live: Live) -> None:
        """Note the files that have been closed, and watch the open databases during the call."""
        self.note_closed_files()
        self.files.has_writers = bool(self.databases)
        self.changes.began(live)

    def starts_process(self, live: Live, folder: str | None) -> None:
        """Start a survey for the call's process."""
        self.changes.starts_process(live, folder)

    def finishing(self, live: Live, watch: Any, answer: Answer | None) -> None:
        """Attach the call's file changes to its answer."""
        if answer is not None:
            self.changes.finishing(live, watch, answer)

    def note_closed_files(self) -> None:
        """Note the state of each written file that the program has closed since."""
        for name in list(self.writers):
            self._note_if_closed(name)

    def _note_if_closed(self, name: str) -> None:
        """Note a file's signature if it is closed. Any later change is someone else's, and is taped."""
        self.writers[name] = [writer for writer in self.writers[name] if is_open(*writer)]
        if not self.writers[name]:
            del self.writers[name]
            node, found = self.state.nodes.get(name), status_or_none(name)
            if node is not None and node.open and found is not None and name not in self.databases:
                self.state.set(name, node.kind, open=False, signature=signature_of(found))
