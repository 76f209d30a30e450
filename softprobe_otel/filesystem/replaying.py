"""A replay works in the shadow tree, and fills it from the tape as the program asks."""

from __future__ import annotations

import functools
import os
from typing import TYPE_CHECKING, Any

from softprobe_otel.config.rules import Rules
from softprobe_otel.episodes.calls import Answer, Call
from softprobe_otel.episodes.turns import Live, Served
from softprobe_otel.filesystem.facts import AccessKind, FileRecord, Kind, Status, kind_of, status_or_none
from softprobe_otel.filesystem.live_commands import LiveCommands
from softprobe_otel.filesystem.observing import arranged, observe
from softprobe_otel.filesystem.places import is_within, normal
from softprobe_otel.filesystem.recorded_files import RecordedFiles
from softprobe_otel.filesystem.redoing import redo_changes
from softprobe_otel.filesystem.retaping import Retaping
from softprobe_otel.filesystem.shadow import Shadow
from softprobe_otel.filesystem.state_index import Node
from softprobe_otel.filesystem.view import PathRequest, ResolvedPath, View

if TYPE_CHECKING:
    from softprobe_otel.filesystem.episode_files import EpisodeFiles


def _suffices(node: Node | None, need: AccessKind | None) -> bool:
    if node is None or (node.kind == "link" and not node.target):
        return False
    if node.kind == "file" and need is AccessKind.CONTENT:
        return node.known or bool(node.held)
    if node.kind == "file" and need is AccessKind.STATUS:
        return node.known or node.status is not None or node.hole > 0
    return node.known if node.kind == "dir" and need is AccessKind.LISTING else True


class ReplayingView(View):
    def __init__(self, around: EpisodeFiles) -> None:
        super().__init__(around)
        self.shadow = Shadow(self.episode.plan.folder, self.model)
        self.taped = RecordedFiles(self)
        self._fallback = Rules(["file:*"]) if self.episode.tape.setup.http_only else self.episode.policy.fallback
        self.retaping = Retaping(self) if self.episode.plan.out else None
        self._commands = LiveCommands(self)
        self._names: dict[str, str] = {}
        self._paths: dict[str, str] = {}
        with self.model:
            os.makedirs(self.shadow.root, exist_ok=True)
            for stand_in in ("<cwd>", "<tmp>"):
                if (name := self.places.recorded[stand_in]) not in self.model.nodes:
                    self.shadow.apply(FileRecord(name, "dir"))

    def name_of(self, path: str) -> str:
        if (name := self._names.get(path)) is None:
            parent, base = os.path.split(path)
            name = self.places.name_for(path, self.taped.names)
            if name not in self.taped.names and base and parent not in self.around.ancestry:
                name = os.path.join(self.name_of(parent), base)  # a new file lies where its folder does
            self._names[path], self._paths[name] = name, path
        return name

    def is_live(self, path: str) -> bool:
        return self.covered(self.episode.policy.live, path)

    def reach(self, ask: PathRequest) -> ResolvedPath:
        spot = super().reach(ask)
        if self.retaping:
            self.retaping.reached(spot)
        return spot

    def outside_workspaces(self, ask: PathRequest) -> ResolvedPath:
        parts = self.split(ask.path)
        asked = normal(os.sep.join(parts) + os.sep)
        if self.is_live(ask.path) and not self.taped.is_before_the_fork(asked):
            return self._live(ask, asked)
        if self.is_credential(ask) and not ask.writes and not getattr(self.model.nodes.get(asked), "written", False):
            return ResolvedPath(ask, "real", ask.path)
        if ask.beneath is None:
            self.taped.apply_due(ask, asked, self.model.visit(asked, asked, 0))
        name = self.resolve(parts, ask, functools.partial(self._meet, ask, asked))
        node, real = self.model.find(name), self.shadow.real(name)
        if node is not None and node.held and ask.need is AccessKind.CONTENT:
            real = self.taped.fetch_held(ask, name, node)
        elif node is not None and node.kind == "other" and not node.written:
            # A pipe or a device is the real one. The tape's word is not enough for that.
            if not os.path.exists(ask.path) or kind_of(os.stat(ask.path)) != "other":
                return ResolvedPath(ask, "real", os.devnull if ask.creates or ask.need is AccessKind.CONTENT else real)
            if ask.need is not AccessKind.KIND or not ask.writes:
                return ResolvedPath(ask, "real", ask.path)
        return ResolvedPath(
            ask, "modelled", real + os.sep * ask.path.endswith(os.sep), name, asked, node.kind if node else None
        )

    def _live(self, ask: PathRequest, name: str) -> ResolvedPath:
        self.taped.name_as_live(name)
        folder = os.path.dirname(normal(ask.path))
        if ask.creates and self.kind_at(os.path.dirname(name)) == "dir":
            os.makedirs(folder, exist_ok=True)  # the program has made it, but in the shadow tree
        return ResolvedPath(ask, "real", ask.path, name)

    def _meet(self, ask: PathRequest, asked: str, name: str, need: AccessKind | None) -> Node | None:
        while not _suffices(node := self.model.find(name), need):
            if not self.taped.apply_next(ask, asked, name):
                break
        else:
            return node
        if node is None and (kind := kind_of(status_or_none(self.shadow.real(name)))) != "missing":
            self.model.set(name, kind, known=kind == "file", written=True)  # native code has made it
        elif node is None and name in self.taped.folders:
            self.shadow.apply(FileRecord(name, "dir"))
            if self.retaping and need is not None:
                self.retaping.is_untaped(name)
        if _suffices(node := self.model.find(name), need):
            return node
        path = normal(ask.path) if name == asked else self._path_of(name, ask, asked)
        if self._may_borrow(ask, path):
            self.borrow(name, path, need or AccessKind.KIND)
        elif need is not None:
            raise self.taped.miss(ask, asked, name, node)
        return self.model.find(name)

    def _path_of(self, name: str, ask: PathRequest, asked: str) -> str:
        """Where a name on the way lies on this disk. A link that only the tape knows leads nowhere on it."""
        path = normal(ask.path)
        if is_within(asked, name):
            for _ in range(asked.count(os.sep) - name.count(os.sep)):
                path = os.path.dirname(path)
            return path
        here = self.places.path_here(name)
        return here if is_within(os.path.realpath(ask.path), here) else os.path.join(os.devnull, "nowhere")

    def _may_borrow(self, ask: PathRequest, path: str) -> bool:
        """Whether the real disk may answer where the tape cannot."""
        if (
            (ask.creates and (ask.need is not AccessKind.CONTENT or not os.path.lexists(path)))
            or ask.beneath is not None
            or self.is_credential(ask)
        ):
            return True
        if self.covered(self._fallback, ask.path):
            self.taped.name_as_live(self.name_of(normal(ask.path)))
            return True
        # A library looks for its optional settings once in a process, so perhaps only before the recording began.
        optional = ask.need is AccessKind.KIND or (
            is_within(ask.path, os.path.join(self.places.here["<home>"], "")) and f"{os.sep}." in ask.path
        )
        return ask.by_library and optional and not self.around.is_own(ask.path) and not os.path.lexists(ask.path)

    def borrow(self, name: str, path: str, need: AccessKind) -> None:
        node = self.model.nodes.get(name)
        finding = observe(
            self.model, name, os.path.realpath(path), AccessKind.KIND if need is AccessKind.SIZE else need
        )
        if finding is None:
            return
        if self.retaping:
            self.retaping.is_untaped(name)
        fact, listing = finding.fact, finding.listing
        if node is not None and fact.kind == "missing":  # the tape knows it, but nobody has its content
            fact.kind, fact.content = node.kind, "listed" if node.kind == "dir" else ""
            if node.kind == "file":
                raise self.taped.miss(PathRequest(path, need), name, name, node)
        if listing is not None:
            # What the tape has said, and what the run has done, outranks the disk.
            listing.gone = []
            listing.appeared = [(c, k) for c, k in listing.appeared if os.path.join(name, c) not in self.model.nodes]
        if fact.content in ("whole", "start"):
            fact.content = "start" if node is not None and node.appending else "whole"
            with open(path, "rb") as file:
                self.shadow.apply(fact, iter(lambda: file.read(1 << 20), b""))
        else:
            self.shadow.apply(fact, (), listing)

    def path_to_use(self, spot: ResolvedPath) -> str | None:
        return spot.real

    def link_target(self, spot: ResolvedPath, target: str) -> str:
        if spot.zone != "modelled":
            return target
        return self.shadow.link_target(spot.name, self.name_of(normal(target)) if os.path.isabs(target) else target)

    def status_as_recorded(self, spot: ResolvedPath, found: os.stat_result) -> os.stat_result:
        node = self.model.nodes.get(spot.name) if spot.zone == "modelled" else None
        if node is None or node.status is None:
            return found
        status = Status(*node.status)
        return (status._replace(size=found.st_size) if node.kind == "file" else status).in_place_of(found)

    def as_listed(self, spot: ResolvedPath, kinds: dict[str, Kind]) -> dict[str, Kind]:
        if spot.zone != "modelled":
            return super().as_listed(spot, kinds)
        return {name: kinds[name] for name in arranged(kinds, self.model.nodes[spot.name].order)}

    def served(self, call: Call, served: Served) -> None:
        redo_changes(self, call, served)

    def real_path(self, path: str) -> str:
        return self._commands.real_path(path)

    def authored(self, path: str, kind: Kind) -> str | None:
        node = self.model.nodes.get(name := self.name_of(path))
        found = node is not None and node.kind == kind and (node.made if kind == "dir" else node.authored)
        return self.shadow.real(name) if found else None

    def path_of(self, name: str) -> str:
        path = self.places.path_here(name)
        return path if self.name_of(path) == name else self._paths.get(name, path)

    def starts_process(self, live: Live, folder: str | None) -> None:
        self._commands.starts_process(live, folder)
        if self.retaping:
            self.retaping.starts_process(live, folder)

    def finishing(self, live: Live, watch: Any, answer: Answer | None) -> None:
        if watch is not None:
            self._commands.take_in(watch)
        if self.retaping:
            self.retaping.finishing(live, answer)

    def opened(self, spot: ResolvedPath, flags: int, descriptor: int | None) -> None:
        super().opened(spot, flags, descriptor)
        if spot.zone == "modelled" and (flags & os.O_TRUNC or spot.was == "missing"):
            self.model.set(spot.name, "file", authored=True)
            self.around.has_authored = True
        self._show_live(spot)

    def moved(self, source: ResolvedPath, target: ResolvedPath, *, linked: bool = False) -> None:
        super().moved(source, target, linked=linked)
        self._show_live(target)

    def _show_live(self, spot: ResolvedPath) -> None:
        """A live file belongs in the listing of its folder too."""
        if spot.zone == "real" and spot.name and self.kind_at(spot.name) != "file" and os.path.isfile(spot.real):
            self.shadow.apply(FileRecord(spot.name, "file"))
