"""The disk as one process of an episode sees it: what a recording and a replay have in common."""

from __future__ import annotations

import errno
import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

from msgspec import Struct

from softprobe_otel.filesystem.live_writes import LiveWrites, WriteCheck
from softprobe_otel.filesystem.places import normal
from softprobe_otel.filesystem.records import AccessKind, Kind, kind_of, status_or_none
from softprobe_otel.filesystem.secret_files import is_credential
from softprobe_otel.filesystem.state_index import FileStateIndex, Node

if TYPE_CHECKING:
    from softprobe_otel.episodes.calls import Answer, Call
    from softprobe_otel.episodes.turns import Live, Served
    from softprobe_otel.filesystem.episode_files import EpisodeFiles
    from softprobe_otel.filesystem.file_versions import FileVersions
    from softprobe_otel.filesystem.own_writes import OwnWrites

_MOST_LINKS = 40


class PathRequest(Struct, gc=False):
    """One path of one call."""

    path: str  # absolute; it may still hold `..`
    need: AccessKind
    follow: bool = True
    writes: bool = False
    by_library: bool = False
    beneath: Live | None = None
    creates: bool = False  # so a path that the tape knows nothing of may be taken to be missing


class ResolvedPath(Struct, gc=False):
    """Where a call is to be made."""

    request: PathRequest
    zone: Literal["modelled", "workspace", "real"]
    real: str
    name: str = ""
    asked: str = ""  # the name before links were followed
    was: Kind | None = None


class View:
    """Resolves the paths of file calls and tracks their effects. By itself it serves an episode with no tape."""

    def __init__(self, files: EpisodeFiles) -> None:
        self.files = files
        self.episode = files.episode
        self.places = files.places
        self.state = FileStateIndex(self.episode.plan.folder)
        self.databases: set[str] = set()  # that the program has connected to

    def prepare(self, request: PathRequest) -> ResolvedPath:
        """Resolve the path of a call. On replay this may raise a miss, or the error that the recording met."""
        if request.writes and request.beneath is not None:
            self.tape_own_writes()
        resolved, edited_files = self._locate(request), self.episode.gate.edited_files
        if request.writes and request.beneath is None and resolved.name and self.episode.recorder:
            self._own_writes.about_to_write(resolved)
        if request.writes and request.beneath is None and resolved.name and edited_files:
            edited_files.about_to_write(self.files.portable(resolved.name), resolved.real)
        return resolved

    def write_check(self, resolved: ResolvedPath, *, appends: bool) -> WriteCheck | None:
        """Return the check for what is written to a file that has just been opened, if a `live` rule makes it real."""
        if resolved.zone != "real" or self.episode.mode != "replay":
            return None
        return self.episode.state(LiveWrites).write_check(resolved.real, appends=appends)

    @functools.cached_property
    def versions(self) -> FileVersions:
        """The contents that files had before they changed."""
        from softprobe_otel.filesystem.file_versions import FileVersions

        return FileVersions(self)

    @functools.cached_property
    def _own_writes(self) -> OwnWrites:
        from softprobe_otel.filesystem.own_writes import OwnWrites

        self.files.has_own_writes = True
        return OwnWrites(self)

    def tape_own_writes(self, *, is_last: bool = False) -> None:
        """Tape what the program itself has written, before something else changes it or the run ends."""
        if self.files.has_own_writes and self._own_writes.pending:
            self._own_writes.tape(is_last=is_last)

    def _locate(self, request: PathRequest) -> ResolvedPath:
        self.files.join_workspaces()
        if self.files.workspaces():
            resolve_in_workspaces = self.files.resolve_in_workspaces(
                request.path, follow=request.follow, writes=request.writes
            )
            if self.files.workspace_at(resolve_in_workspaces):
                return self.in_workspace(
                    ResolvedPath(
                        request,
                        "workspace",
                        resolve_in_workspaces + os.sep * request.path.endswith(os.sep),
                        resolve_in_workspaces,
                    )
                )
            if self.files.workspace_at(normal(request.path)):  # a link leads out of it
                request.path = resolve_in_workspaces
        return self.outside_workspaces(request)

    def in_workspace(self, resolved: ResolvedPath) -> ResolvedPath:
        """Return where to make a call whose path is in a workspace."""
        return resolved

    def outside_workspaces(self, request: PathRequest) -> ResolvedPath:
        """Return where to make a call whose path is in no workspace."""
        return ResolvedPath(request, "real", request.path)

    def is_credential(self, request: PathRequest) -> bool:
        """Return whether the path lies where cloud libraries keep credentials."""
        return is_credential(normal(request.path))

    def name_of(self, path: str) -> str:
        """Return the recording's name for a path of this run."""
        return path

    def split(self, path: str) -> list[str]:
        """Return the parts of a path's name. What follows a `..` depends on links, and is left for `resolve`."""
        parts = [part for index, part in enumerate(path.split(os.sep)) if part != "." and (part or not index)]
        stop = parts.index("..") if ".." in parts else len(parts)
        head = self.name_of(os.sep.join(parts[:stop]) if stop > 1 else parts[0] + os.sep)
        return [*head.rstrip(os.sep).split(os.sep), *parts[stop:]]

    def resolve(
        self, parts: list[str], request: PathRequest, load_node: Callable[[str, AccessKind | None], Node | None]
    ) -> str:
        """Follow links as the system would, and return the final name. `load_node` looks up each path on the way."""
        current, ahead, links = parts[0] + os.sep, parts[:0:-1], 0
        is_loaded = False
        while ahead:
            part = ahead.pop()
            if part in ("", ".", ".."):
                current, is_loaded = os.path.dirname(current) if part == ".." else current, False
                continue
            step = current.rstrip(os.sep) + os.sep + part
            # A folder on the way is implied by what is found in it, unless the way leads out of it again.
            need = request.need if not ahead else AccessKind.KIND if ahead[-1] == ".." else None
            node, is_loaded = load_node(step, need), not ahead
            if node is not None and node.kind == "link" and (ahead or request.follow):
                if (links := links + 1) > _MOST_LINKS:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
                if os.path.isabs(node.target):
                    root, *inner = self.split(node.target)
                    current = root + os.sep
                else:
                    inner = node.target.split(os.sep)
                ahead += reversed(inner)
                is_loaded = False
            elif ahead and node is not None and node.kind != "dir":
                return os.path.join(step, *(part for part in reversed(ahead) if part != ".."))
            else:
                current = step
        if not is_loaded:
            load_node(current, request.need)
        return current

    def kind_at(self, name: str) -> Kind | None:
        """Return the known kind of a name, or None."""
        node = self.state.find(name)
        return node.kind if node else None

    def path_to_use(self, resolved: ResolvedPath) -> str | None:
        """Return the real path on which to make the call, or None to use the program's own."""
        return resolved.real if resolved.zone == "workspace" else None

    def link_target(self, resolved: ResolvedPath, target: str) -> str:
        """Return the target to give a new symbolic link."""
        return target

    def status_as_recorded(self, resolved: ResolvedPath, found: os.stat_result) -> os.stat_result:
        """Return the status to show the program."""
        return found

    def as_listed(self, resolved: ResolvedPath, kinds: dict[str, Kind]) -> dict[str, Kind]:
        """Return the entries to show the program. A workspace's are sorted, since each copy has its own order."""
        return dict(sorted(kinds.items())) if resolved.zone == "workspace" else kinds

    def refused(self, resolved: ResolvedPath, code: int) -> None:
        """Note that the call failed with this error number."""

    def opened(self, resolved: ResolvedPath, flags: int, descriptor: int | None) -> None:
        """Note that a file was opened for writing; by SQLite, if there is no descriptor."""
        if descriptor is None and resolved.zone != "real" and resolved.request.beneath is None:
            self.databases.add(resolved.name)
        if descriptor is not None and resolved.request.beneath is None and self.files.has_own_writes:
            self._own_writes.opened(resolved.name, descriptor)
        if resolved.zone == "modelled":
            fields: dict[str, object] = {"open": True, "status": None}
            if descriptor is not None or resolved.was == "missing":
                fields |= {"written": True, "appending": bool(flags & os.O_APPEND)}
            if flags & os.O_TRUNC or resolved.was == "missing":
                fields |= {"known": True, "hole": 0, "held": ""}
            self._changed(resolved, "file", **fields)

    def made(self, resolved: ResolvedPath, kind: Kind, target: str = "") -> None:
        """Note that a folder, link or special file was created."""
        if resolved.zone == "modelled":
            self._changed(resolved, kind, written=True, known=True, target=target)

    def altered(self, resolved: ResolvedPath) -> None:
        """Note that a file's mode, owner or times were changed."""
        if resolved.zone == "modelled" and resolved.was is not None:
            self.state.set(resolved.name, resolved.was, status=None)

    def removed(self, resolved: ResolvedPath) -> None:
        """Note that a path was removed."""
        if resolved.zone == "modelled":
            self.state.set(resolved.name, "missing", written=True)

    def moved(self, source: ResolvedPath, target: ResolvedPath, *, linked: bool = False) -> None:
        """Note a rename, or with `linked` a new hard link."""
        if source.name == target.name and source.zone == target.zone:
            return
        if target.zone == "modelled":
            before = self.state.find(target.name)
            made = before is None or before.made or (before.kind == "missing" and not before.written)
            kind = kind_of(status_or_none(target.real))
            if source.zone == "modelled" and source.name in self.state.nodes:
                self.state.copy(source.name, target.name)
            else:
                link = os.readlink(target.real) if kind == "link" else ""
                self.state.set(target.name, kind, known=kind == "file", open=True, hole=0, held="", target=link)
            self.state.set(target.name, kind, written=True, made=made, status=None)
        if not linked:
            self.removed(source)

    def _changed(self, resolved: ResolvedPath, kind: Kind, **fields: object) -> None:
        node = self.state.find(resolved.name)
        if node is None or (node.kind == "missing" and not node.written):
            fields["made"] = True
        self.state.set(resolved.name, kind, **fields)

    def began(self, live: Live) -> None:
        """Note that a call is about to run, after the program has opened files for writing."""

    def starts_process(self, live: Live, folder: str | None) -> None:
        """Note that a live call is a command, or starts one."""

    def finishing(self, live: Live, watch: Any, answer: Answer | None) -> None:
        """Note that a watched call ends. `watch` is what this view put in `files.watched` for it."""

    def served(self, call: Call, served: Served) -> None:
        """Note that a call which changed files is answered from the tape."""

    def real_path(self, path: str) -> str:
        """Return where a live command finds `path`."""
        return path

    def path_of(self, name: str) -> str:
        """Reverse `name_of`."""
        return name

    def close(self) -> None:
        """Close the state index."""
        self.state.close()
