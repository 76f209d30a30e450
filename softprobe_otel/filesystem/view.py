"""The disk as one process of an episode sees it: what a recording and a replay have in common."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

from msgspec import Struct

from softprobe_otel.config.rules import Rules
from softprobe_otel.filesystem.facts import AccessKind, Kind, kind_of, status_or_none
from softprobe_otel.filesystem.places import is_within, normal
from softprobe_otel.filesystem.secret_files import is_credential
from softprobe_otel.filesystem.state_index import FileStateIndex, Node

if TYPE_CHECKING:
    from softprobe_otel.episodes.calls import Answer, Call
    from softprobe_otel.episodes.turns import Live, Served
    from softprobe_otel.filesystem.episode_files import EpisodeFiles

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

    ask: PathRequest
    zone: Literal["modelled", "workspace", "real"]
    real: str
    name: str = ""
    asked: str = ""  # the name before links were followed
    was: Kind | None = None


class View:
    def __init__(self, around: EpisodeFiles) -> None:
        self.around = around
        self.episode = around.episode
        self.places = around.places
        self.model = FileStateIndex(self.episode.plan.folder)
        self.databases: set[str] = set()  # that the program has connected to

    def reach(self, ask: PathRequest) -> ResolvedPath:
        """Get ready for a call. On replay this may raise a miss, or the error that the recording met."""
        spot, edited_files = self._locate(ask), self.episode.gate.edited_files
        if ask.writes and ask.beneath is None and spot.name and edited_files:
            edited_files.about_to_write(self.around.portable(spot.name), spot.real)
        return spot

    def _locate(self, ask: PathRequest) -> ResolvedPath:
        if self.around.workspaces():
            settled = self.around.settled(ask.path, follow=ask.follow, writes=ask.writes)
            if self.around.workspace_at(settled):
                return self.in_workspace(
                    ResolvedPath(ask, "workspace", settled + os.sep * ask.path.endswith(os.sep), settled)
                )
            if self.around.workspace_at(normal(ask.path)):  # a link leads out of it
                ask.path = settled
        return self.outside_workspaces(ask)

    def in_workspace(self, spot: ResolvedPath) -> ResolvedPath:
        return spot

    def outside_workspaces(self, ask: PathRequest) -> ResolvedPath:
        return ResolvedPath(ask, "real", ask.path)

    def is_credential(self, ask: PathRequest) -> bool:
        return is_credential(normal(ask.path))

    def covered(self, rules: Rules, path: str) -> bool:
        if not rules:
            return False
        path, here = normal(path), self.places.here
        spellings = [path]
        for start, prefixes in ((here["<cwd>"], ("", "./")), (here["<home>"], ("~/",))):
            if is_within(path, start):
                spellings += [prefix + os.path.relpath(path, start) for prefix in prefixes]
        return any(rules.cover_target("file", one) for one in spellings) or (
            rules.cover_target("file", os.path.relpath(path, here["<cwd>"])) and not is_within(path, here["<cwd>"])
        )

    def name_of(self, path: str) -> str:
        """A path of this run as the recording called it."""
        return path

    def split(self, path: str) -> list[str]:
        """The parts of its name. What follows a `..` depends on links, and is left for `resolve`."""
        parts = [part for index, part in enumerate(path.split(os.sep)) if part != "." and (part or not index)]
        stop = parts.index("..") if ".." in parts else len(parts)
        head = self.name_of(os.sep.join(parts[:stop]) if stop > 1 else parts[0] + os.sep)
        return [*head.rstrip(os.sep).split(os.sep), *parts[stop:]]

    def resolve(self, parts: list[str], ask: PathRequest, meet: Callable[[str, AccessKind | None], Node | None]) -> str:
        """Follow links as the system would. `meet` finds out about each path on the way."""
        current, ahead, links = parts[0] + os.sep, parts[:0:-1], 0
        met = False
        while ahead:
            part = ahead.pop()
            if part in ("", ".", ".."):
                current, met = os.path.dirname(current) if part == ".." else current, False
                continue
            step = current.rstrip(os.sep) + os.sep + part
            # A folder on the way is implied by what is found in it, unless the way leads out of it again.
            need = ask.need if not ahead else AccessKind.KIND if ahead[-1] == ".." else None
            node, met = meet(step, need), not ahead
            if node is not None and node.kind == "link" and (ahead or ask.follow):
                if (links := links + 1) > _MOST_LINKS:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
                if os.path.isabs(node.target):
                    root, *inner = self.split(node.target)
                    current = root + os.sep
                else:
                    inner = node.target.split(os.sep)
                ahead += reversed(inner)
                met = False
            elif ahead and node is not None and node.kind != "dir":
                return os.path.join(step, *(part for part in reversed(ahead) if part != ".."))
            else:
                current = step
        if not met:
            meet(current, ask.need)
        return current

    def kind_at(self, name: str) -> Kind | None:
        node = self.model.find(name)
        return node.kind if node else None

    def path_to_use(self, spot: ResolvedPath) -> str | None:
        """None stands for the program's own arguments."""
        return spot.real if spot.zone == "workspace" else None

    def link_target(self, spot: ResolvedPath, target: str) -> str:
        return target

    def status_as_recorded(self, spot: ResolvedPath, found: os.stat_result) -> os.stat_result:
        return found

    def as_listed(self, spot: ResolvedPath, kinds: dict[str, Kind]) -> dict[str, Kind]:
        """A workspace is listed in sorted order, since each copy of a seed has an order of its own."""
        hidden = self.around.hidden_in(spot.name)
        return {
            name: kinds[name] for name in (sorted(kinds) if spot.zone == "workspace" else kinds) if name not in hidden
        }

    def refused(self, spot: ResolvedPath, code: int) -> None:
        """The call failed."""

    def opened(self, spot: ResolvedPath, flags: int, descriptor: int | None) -> None:
        """A file was opened for writing; by SQLite if there is no descriptor."""
        if descriptor is None and spot.zone != "real" and spot.ask.beneath is None:
            self.databases.add(spot.name)
        if spot.zone == "modelled":
            fields: dict[str, object] = {"open": True, "status": None}
            if descriptor is not None or spot.was == "missing":
                fields |= {"written": True, "appending": bool(flags & os.O_APPEND)}
            if flags & os.O_TRUNC or spot.was == "missing":
                fields |= {"known": True, "hole": 0, "held": ""}
            self._changed(spot, "file", **fields)

    def made(self, spot: ResolvedPath, kind: Kind, target: str = "") -> None:
        if spot.zone == "modelled":
            self._changed(spot, kind, written=True, known=True, target=target)

    def altered(self, spot: ResolvedPath) -> None:
        """Its mode, owner or times."""
        if spot.zone == "modelled" and spot.was is not None:
            self.model.set(spot.name, spot.was, status=None)

    def removed(self, spot: ResolvedPath) -> None:
        if spot.zone == "modelled":
            self.model.set(spot.name, "missing", written=True)

    def moved(self, source: ResolvedPath, target: ResolvedPath, *, linked: bool = False) -> None:
        if source.name == target.name and source.zone == target.zone:
            return
        if target.zone == "modelled":
            before = self.model.find(target.name)
            made = before is None or before.made or (before.kind == "missing" and not before.written)
            kind = kind_of(status_or_none(target.real))
            if source.zone == "modelled" and source.name in self.model.nodes:
                self.model.copy(source.name, target.name)
            else:
                link = os.readlink(target.real) if kind == "link" else ""
                self.model.set(target.name, kind, known=kind == "file", open=True, hole=0, held="", target=link)
            self.model.set(target.name, kind, written=True, made=made, status=None)
        if not linked:
            self.removed(source)

    def _changed(self, spot: ResolvedPath, kind: Kind, **fields: object) -> None:
        node = self.model.find(spot.name)
        if node is None or (node.kind == "missing" and not node.written):
            fields["made"] = True
        self.model.set(spot.name, kind, **fields)

    def began(self, live: Live) -> None:
        """A call is about to run, and the program has opened files for writing since the last."""

    def starts_process(self, live: Live, folder: str | None) -> None:
        """A call that runs for real is a command, or starts one."""

    def finishing(self, live: Live, watch: Any, answer: Answer | None) -> None:
        """`watch` is what this view has put in `around.watched` for the call."""

    def served(self, call: Call, served: Served) -> None:
        """A call that had changed files is answered from the tape."""

    def real_path(self, path: str) -> str:
        return path

    def path_of(self, name: str) -> str:
        """The other way from `name_of`."""
        return name

    def wind_up(self) -> None:
        """The process's part in the run is ending."""

    def close(self) -> None:
        self.model.close()
