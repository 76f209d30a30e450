"""A replay works in the shadow tree, and fills it from the tape as the program asks."""

from __future__ import annotations

import functools
import os
from typing import TYPE_CHECKING, Any

from softprobe_otel._util import real_os
from softprobe_otel._util.real_os import open_file
from softprobe_otel.config.rules import Rules
from softprobe_otel.episodes.calls import Answer, Call
from softprobe_otel.episodes.turns import Live, Served
from softprobe_otel.filesystem.live_commands import LiveCommands
from softprobe_otel.filesystem.live_writes import LiveWrites
from softprobe_otel.filesystem.observing import arranged, observe
from softprobe_otel.filesystem.out_tape import OutTapeFiles
from softprobe_otel.filesystem.passthrough import around_installation, user_caches
from softprobe_otel.filesystem.places import is_within, normal
from softprobe_otel.filesystem.recorded_changes import apply_changes
from softprobe_otel.filesystem.recorded_files import RecordedFiles
from softprobe_otel.filesystem.records import AccessKind, FileRecord, Kind, Status, kind_of, status_or_none
from softprobe_otel.filesystem.shadow import Shadow
from softprobe_otel.filesystem.state_index import Node
from softprobe_otel.filesystem.view import PathRequest, ResolvedPath, View

if TYPE_CHECKING:
    from softprobe_otel.filesystem.episode_files import EpisodeFiles
    from softprobe_otel.filesystem.native.serving import NativeRecords


def _suffices(node: Node | None, need: AccessKind | None) -> bool:
    if node is None or (node.kind == "link" and not node.target):
        return False
    if node.kind == "file" and need is AccessKind.CONTENT:
        return node.known or bool(node.held)
    if node.kind == "file" and need is AccessKind.STATUS:
        return node.known or node.status is not None or node.hole > 0
    return node.known if node.kind == "dir" and need is AccessKind.LISTING else True


class ReplayingView(View):
    """The view of a replay: it sends calls to the shadow tree."""

    def __init__(self, files: EpisodeFiles) -> None:
        super().__init__(files)
        self.shadow = Shadow(self.episode.plan.folder, self.state)
        self.recorded = RecordedFiles(self)
        self._fallback = Rules(["file:*"]) if self.episode.tape.setup.http_only else self.episode.policy.fallback
        self.out_tape = OutTapeFiles(self) if self.episode.plan.out else None
        self._commands = LiveCommands(self)
        self.native: NativeRecords | None = None  # if the tape has any, and native code works in the shadow tree
        self._names: dict[str, str] = {}
        self._paths: dict[str, str] = {}
        with self.state:
            real_os.os.makedirs(self.shadow.root, exist_ok=True)
            for token in ("<cwd>", "<tmp>"):
                if (name := self.places.recorded[token]) not in self.state.nodes:
                    self.shadow.apply(FileRecord(name, "dir"))

    def name_of(self, path: str) -> str:
        """Return the recording's name for a path of this run."""
        if (name := self._names.get(path)) is None:
            parent, base = os.path.split(path)
            name = self.places.name_for(path, self.recorded.names)
            if name not in self.recorded.names and base and parent not in self.files.ancestry:
                name = os.path.join(self.name_of(parent), base)  # a new file lies where its folder does
            self._names[path], self._paths[name] = name, path
        return name

    def is_live(self, path: str) -> bool:
        """Return whether a `live` rule covers the path."""
        return self.files.covered(self.episode.policy.live, path)

    def prepare(self, request: PathRequest) -> ResolvedPath:
        """Resolve the path of a call, and tell the `out` tape about it."""
        resolved = super().prepare(request)
        if self.out_tape:
            self.out_tape.prepared(resolved)
        return resolved

    def outside_workspaces(self, request: PathRequest) -> ResolvedPath:
        """Fill the shadow tree as far as the call needs, and return where to make the call."""
        parts = self.split(request.path)
        asked = normal(os.sep.join(parts) + os.sep)
        if self.is_live(request.path) and not self.recorded.is_before_the_fork(asked):
            return self._live(request, asked)
        if (
            self.is_credential(request)
            and not request.writes
            and not getattr(self.state.nodes.get(asked), "written", False)
        ):
            return ResolvedPath(request, "real", request.path)
        if request.beneath is None:
            self.recorded.apply_due(request, asked, self.state.visit(asked, asked, 0))
        name = self.resolve(parts, request, functools.partial(self._load_node, request, asked))
        node, real = self.state.find(name), self.shadow.real(name)
        if node is not None and node.held and request.need is AccessKind.CONTENT:
            real = self.recorded.fetch_held(request, name, node)
        elif node is not None and node.kind == "other" and not node.written:
            # A pipe or a device is the real one. The tape's word is not enough for that.
            if not real_os.os.path.exists(request.path) or kind_of(os.stat(request.path)) != "other":
                return ResolvedPath(
                    request, "real", os.devnull if request.creates or request.need is AccessKind.CONTENT else real
                )
            if request.need is not AccessKind.KIND or not request.writes:
                return ResolvedPath(request, "real", request.path)
        return ResolvedPath(
            request, "modelled", real + os.sep * request.path.endswith(os.sep), name, asked, node.kind if node else None
        )

    def _live(self, request: PathRequest, name: str) -> ResolvedPath:
        self.recorded.name_as_live(name)
        if request.writes:
            self.episode.state(LiveWrites).about_to_write(request.path)
        folder = os.path.dirname(normal(request.path))
        if request.creates and self.kind_at(os.path.dirname(name)) == "dir":
            real_os.os.makedirs(folder, exist_ok=True)  # the program has made it, but in the shadow tree
        return ResolvedPath(request, "real", request.path, name)

    def _load_node(self, request: PathRequest, asked: str, name: str, need: AccessKind | None) -> Node | None:
        if self.native:
            self.native.notice_write(name)
        while not _suffices(node := self.state.find(name), need):
            if not self.recorded.apply_next(request, asked, name):
                break
        else:
            return node
        if node is None and (kind := kind_of(status_or_none(self.shadow.real(name)))) != "missing":
            self.state.set(name, kind, known=kind == "file", written=True)  # native code has made it
        elif node is None and name in self.recorded.folders:
            self.shadow.apply(FileRecord(name, "dir"))
            if self.out_tape and need is not None:
                self.out_tape.mark_untaped(name)
        if _suffices(node := self.state.find(name), need):
            return node
        path = normal(request.path) if name == asked else self._path_of(name, request, asked)
        if self._may_copy_from_disk(request, path):
            self.copy_from_disk(name, path, need or AccessKind.KIND)
        elif need is not None:
            raise self.recorded.miss(request, asked, name, node)
        return self.state.find(name)

    def _path_of(self, name: str, request: PathRequest, asked: str) -> str:
        """Return where a name on the way lies on this disk. A link that only the tape knows leads nowhere."""
        path = normal(request.path)
        if is_within(asked, name):
            for _ in range(asked.count(os.sep) - name.count(os.sep)):
                path = os.path.dirname(path)
            return path
        here = self.places.path_here(name)
        return here if is_within(os.path.realpath(request.path), here) else os.path.join(os.devnull, "nowhere")

    def _may_copy_from_disk(self, request: PathRequest, path: str) -> bool:
        """Return whether the real disk may answer where the tape cannot."""
        if (
            (request.creates and (request.need is not AccessKind.CONTENT or not os.path.lexists(path)))
            or request.beneath is not None
            or (request.need is AccessKind.KIND and normal(request.path) in self.files.told_by_proc)
            or self.is_credential(request)
        ):
            return True
        if self.files.covered(self._fallback, request.path) or self._was_not_taped(normal(request.path)):
            self.recorded.name_as_live(self.name_of(normal(request.path)))
            return True
        return request.by_library and self._is_search(request) and not os.path.lexists(request.path)

    def _is_search(self, request: PathRequest) -> bool:
        """Return whether a library may be looking for optional settings.

        It does that once in a process, so perhaps before the recording began, and often upwards from where it lies.
        """
        path = normal(request.path)
        if request.need in (AccessKind.KIND, AccessKind.STATUS) and os.path.dirname(path) in around_installation():
            return True
        in_dot_folder = is_within(path, self.places.here["<home>"]) and f"{os.sep}." in path
        is_optional = request.need is AccessKind.KIND or in_dot_folder or (path + os.sep).startswith(user_caches())
        return is_optional and not self.files.is_own(path)

    def _was_not_taped(self, path: str) -> bool:
        """Return whether the tape's release left the path out, as a part of the user's cache."""
        in_cache = self.files.replays_older_tape and (path + os.sep).startswith(user_caches())
        return in_cache and not self.files.is_own(path)

    def copy_from_disk(self, name: str, path: str, need: AccessKind) -> None:
        """Copy as much of the real `path` into the shadow tree as `need` requires."""
        node = self.state.nodes.get(name)
        observation = observe(
            self.state, name, os.path.realpath(path), AccessKind.KIND if need is AccessKind.SIZE else need
        )
        if observation is None:
            return
        if self.out_tape:
            self.out_tape.mark_untaped(name)
        record, listing = observation.record, observation.listing
        if node is not None and record.kind == "missing":  # the tape knows it, but nobody has its content
            record.kind, record.content = node.kind, "listed" if node.kind == "dir" else ""
            if node.kind == "file":
                raise self.recorded.miss(PathRequest(path, need), name, name, node)
        if listing is not None:
            # What the tape has said, and what the run has done, outranks the disk.
            listing.gone = []
            listing.appeared = [(c, k) for c, k in listing.appeared if os.path.join(name, c) not in self.state.nodes]
        if record.content in ("whole", "start"):
            record.content = "start" if node is not None and node.appending else "whole"
            with open_file(path) as file:
                self.shadow.apply(record, iter(lambda: file.read(1 << 20), b""))
        else:
            self.shadow.apply(record, (), listing)

    def path_to_use(self, resolved: ResolvedPath) -> str | None:
        """Return the real path on which to make the call."""
        return resolved.real

    def link_target(self, resolved: ResolvedPath, target: str) -> str:
        """Return the target to give a new link, so that it stays inside the shadow tree."""
        if resolved.zone != "modelled":
            return target
        return self.shadow.link_target(resolved.name, self.name_of(normal(target)) if os.path.isabs(target) else target)

    def status_as_recorded(self, resolved: ResolvedPath, found: os.stat_result) -> os.stat_result:
        """Return a status with the recorded mode, owner and times."""
        node = self.state.nodes.get(resolved.name) if resolved.zone == "modelled" else None
        if node is None or node.status is None:
            return found
        status = Status(*node.status)
        return (status._replace(size=found.st_size) if node.kind == "file" else status).in_place_of(found)

    def as_listed(self, resolved: ResolvedPath, kinds: dict[str, Kind]) -> dict[str, Kind]:
        """Return a folder's entries in the recorded order."""
        if resolved.zone != "modelled":
            return super().as_listed(resolved, kinds)
        return {name: kinds[name] for name in arranged(kinds, self.state.nodes[resolved.name].order)}

    def served(self, call: Call, served: Served) -> None:
        """Make the file changes that the served entry holds."""
        apply_changes(self, call, served)

    def real_path(self, path: str) -> str:
        """Return where a live command finds `path`."""
        return self._commands.real_path(path)

    def authored(self, path: str, kind: Kind) -> str | None:
        """Return the shadow tree's path of a file or folder that the program made, or None."""
        node = self.state.nodes.get(name := self.name_of(path))
        found = node is not None and node.kind == kind and (node.made if kind == "dir" else node.authored)
        return self.shadow.real(name) if found else None

    def path_of(self, name: str) -> str:
        """Return this run's path for a name of the recording."""
        path = self.places.path_here(name)
        return path if self.name_of(path) == name else self._paths.get(name, path)

    def starts_process(self, live: Live, folder: str | None) -> None:
        """Start the surveys for a live command."""
        self._commands.starts_process(live, folder)
        if self.out_tape:
            self.out_tape.starts_process(live, folder)

    def finishing(self, live: Live, watch: Any, answer: Answer | None) -> None:
        """Bring a live call's changes into the shadow tree, and onto the `out` tape."""
        if watch is not None:
            self._commands.apply_changes(watch)
        if self.out_tape:
            self.out_tape.finishing(live, answer)

    def opened(self, resolved: ResolvedPath, flags: int, descriptor: int | None) -> None:
        """Note a file that was opened for writing, and whether all its content will be the program's."""
        super().opened(resolved, flags, descriptor)
        if resolved.zone == "modelled" and (flags & os.O_TRUNC or resolved.was == "missing"):
            self.state.set(resolved.name, "file", authored=True)
            self.files.has_authored = True
        self._show_live(resolved)

    def moved(self, source: ResolvedPath, target: ResolvedPath, *, linked: bool = False) -> None:
        """Note a rename or a hard link."""
        super().moved(source, target, linked=linked)
        self._show_live(target)

    def _show_live(self, resolved: ResolvedPath) -> None:
        """Add a live file to the shadow tree's listing of its folder."""
        if (
            resolved.zone == "real"
            and resolved.name
            and self.kind_at(resolved.name) != "file"
            and real_os.os.path.isfile(resolved.real)
        ):
            self.shadow.apply(FileRecord(resolved.name, "file"))
