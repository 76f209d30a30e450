"""One episode's state for files. It does next to nothing until the program or a call touches one."""

from __future__ import annotations

import contextlib
import errno
import functools
import hashlib
import json
import os
import re
import shlex
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, cast

from softprobe_otel._util.forks import renew_in_forked_children
from softprobe_otel._util.locks import ForkSafeLock, LockRank
from softprobe_otel._util.real_os import open_file, read_file
from softprobe_otel._util.unobserved import unobserved
from softprobe_otel.episodes.call_site import call_site
from softprobe_otel.episodes.calls import Answer, Call
from softprobe_otel.episodes.context import outlived_error
from softprobe_otel.episodes.observer import Observer, observers_postponed
from softprobe_otel.filesystem.layout import (
    WORKSPACES_NAME,
    output_of,
    places_of_run,
    shadow_root,
)
from softprobe_otel.filesystem.native.follower import NativeFiles
from softprobe_otel.filesystem.passthrough import around_installation, below, is_installed, passing_folders
from softprobe_otel.filesystem.places import CACHE, Places, ancestors, encode_name, is_within, mirrored, normal
from softprobe_otel.filesystem.records import unpatched
from softprobe_otel.shared_state.temp_dirs import is_in_temporary_folder
from softprobe_otel.tape.files import PARTIAL_SUFFIX
from softprobe_otel.tape.format import Category

if TYPE_CHECKING:
    from softprobe_otel.config.rules import Rules
    from softprobe_otel.episodes.episode import Episode
    from softprobe_otel.episodes.turns import Live, Served
    from softprobe_otel.errors import ReplayMissError
    from softprobe_otel.filesystem.recording import RecordingView
    from softprobe_otel.filesystem.records import Kind
    from softprobe_otel.filesystem.replaying import ReplayingView
    from softprobe_otel.filesystem.view import View
    from softprobe_otel.filesystem.workspaces.seeded import Workspace

CHANGES = "files"  # the attachment that lists what a call did to files
FILE_PREFIX = "file:"  # starts the name of an attachment that holds a changed file
BEFORE_PREFIX = "before:"  # and of one that holds what the file held before its first change
MOVED_TO = "cwd"  # the attachment with the folder that a call left the process in
WORKSPACE = "<workspace>"

all_workspaces: weakref.WeakValueDictionary[str, Workspace] = weakref.WeakValueDictionary()  # by root, oldest first
files_of_episode: dict[Episode, EpisodeFiles] = {}


class EpisodeFiles(Observer):
    """Decides which paths an episode handles, tracks its workspaces, and tells its `View` about calls."""

    def __init__(self, episode: Episode) -> None:
        self.episode = episode
        self.watched: dict[Live, Any] = {}
        self.moved_from: dict[Live, str] = {}  # the wrapped calls that have changed the working folder
        self.enter: Callable[[str], None] = os.chdir  # a folder of the shadow tree
        self.native = NativeFiles()
        self.has_writers = False
        self.has_authored = False
        self.has_own_writes = False
        self.told_by_proc: set[str] = set()  # /proc is not taped, so no tape can know the paths that it gives
        self.too_large: set[str] = set()
        self.here = places_of_run(episode)
        self._own = below([self.here["<cwd>"], self.here["<project>"]])
        self._passing = passing_folders()
        # A project may lie in /usr/src/app, and its virtual environment in the project: the nearer folder decides.
        self.kept = tuple(folder for folder in self._own if folder.startswith(self._passing))
        self._output = output_of(episode)
        self._shadow = shadow_root(episode.plan.folder)
        self._view: View | None = None
        self._lock = ForkSafeLock(LockRank.FILE_VIEW)
        self._used: dict[str, Workspace] = {}  # the last that was used comes last
        self._given: Workspace | None = None
        self._shared_workspaces = os.path.join(episode.plan.folder, WORKSPACES_NAME)
        self._joined: dict[str, Workspace | None] = {}  # by their names in that folder; None for our own
        if episode.plan.workspace:
            from softprobe_otel.filesystem.workspaces.seeded import Workspace

            self._given = all_workspaces.get(episode.plan.workspace["root"]) or Workspace.joined(episode.plan.workspace)
            self.use(self._given)
        for workspace in list(all_workspaces.values()):
            self.add_workspace(workspace)
        self.join_workspaces()
        for root in episode.tape.setup.workspaces if episode.mode == "replay" and not self._given else ():
            episode.keys.add_folder(WORKSPACE, root)
        renew_in_forked_children(self)

    def renew_after_fork(self) -> None:
        """Forget the parent's running calls in a forked child."""
        self.watched = {}

    @functools.cached_property
    def places(self) -> Places:
        """The mapping between this run's folders and the recording's."""
        return Places(self.here, self.episode.tape.setup.places if self.episode.mode == "replay" else {})

    @functools.cached_property
    def ancestry(self) -> set[str]:
        """The folders that this run's own lie in. They exist, and the recording may have had others."""
        starts = [self.here[token] for token in ("<cwd>", "<project>", "<tmp>", "<home>", CACHE) if token in self.here]
        return {self.here["<tmp>"], *(folder for start in starts for folder in ancestors(start))}

    @functools.cached_property
    def surroundings(self) -> set[str]:
        """The `ancestry`, with the environment and the folders above it. Whether they exist is not taped."""
        return self.ancestry | around_installation()

    @property
    def replays_older_tape(self) -> bool:
        """Whether the tape is from a release that let the user's cache and `py_compile` pass through."""
        return self.episode.mode == "replay" and not self.episode.tape.setup.files_version

    @property
    def view(self) -> View:
        """The recording, replaying or plain view of the disk, made on first use."""
        if self._view is None:
            with unobserved(), observers_postponed(), self._lock:
                self._view = self._view or _view_class(self.episode)(self)
        return self._view

    @contextlib.contextmanager
    def viewing(self) -> Iterator[View]:
        """Yield the view, with its state locked and our own patches switched off."""
        view = self.view
        with unobserved(), observers_postponed(), view.state:
            try:
                self.native.python_begins()
                yield view
            finally:
                self.native.python_ends()

    def is_own(self, path: str) -> bool:
        """Return whether the path is in the program's working or project folder."""
        return (path + os.sep).startswith(self._own)

    def is_ours(self, path: str) -> bool:
        """Return whether the path is the recorder's output, such as the tape or the run's folder."""
        return (path + os.sep).startswith(self._output)

    def passes(self, path: str) -> bool:
        """Return whether calls on the path go to the real disk, untaped."""
        inside = path + os.sep
        if inside.startswith(self._output):
            return True
        if not inside.startswith(self._own):
            return (inside.startswith(self._passing) or is_installed(path)) and not self.workspace_at(path)
        if not inside.startswith(self._passing):
            return False
        nearest = max(len(folder) for folder in self._own if inside.startswith(folder))
        return any(len(folder) > nearest and inside.startswith(folder) for folder in self._passing)

    def covered(self, rules: Rules, path: str) -> bool:
        """Return whether a `file:` rule matches the path in its absolute, relative or `~/` form."""
        if not rules:
            return False
        path, here = normal(path), self.here
        forms = [path]
        for start, prefixes in ((here["<cwd>"], ("", "./")), (here["<home>"], ("~/",))):
            if is_within(path, start):
                forms += [prefix + os.path.relpath(path, start) for prefix in prefixes]
        return any(rules.cover_target("file", one) for one in forms) or (
            rules.cover_target("file", os.path.relpath(path, here["<cwd>"])) and not is_within(path, here["<cwd>"])
        )

    def is_in_test_folder(self, path: str) -> bool:
        """Return whether the path is in one of pytest's temporary folders."""
        return any(is_within(path, folder) for folder in self.episode.plan.more_folders.values())

    def stays_real(self, path: str) -> bool:
        """Return whether a replay may change this real file: it is ours, scratch, in a workspace or named as live."""
        return (
            self.passes(path)
            or self.is_in_test_folder(path)
            or self.workspace_at(path) is not None
            or self.covered(self.episode.policy.live, path)
            or path.endswith(PARTIAL_SUFFIX)
            or is_in_temporary_folder(path)
        )

    def refuse_early_handle(self, path: str, how: str) -> ReplayMissError:
        """Fail the replay for a write through something that was opened before it, and return the error."""
        shown = self.shown(path)
        call = Call(Category.FILESYSTEM, shown, {"to": "write", "path": self.portable(path)}, call_site())
        remedies = [
            "open it inside the episode",
            "make the write in an @sp.tool function",
            f"let the replay change the real file with --live {shlex.quote(f'file:{shown}')}",
        ]
        detail = f"{shown} is outside the shadow tree, since it was opened before the episode, and {how}"
        return self.episode.gate.refuse(call, "unsupported", detail, remedies, always_fails=True)

    def refuse_leftover(self, path: str) -> ReplayMissError:
        """Return the error for a write by work that the replay started and did not wait for."""
        return outlived_error(self.episode.episode_id, f"write to {self.shown(path)}")

    def shown(self, path: str) -> str:
        """Return the path as messages show it: relative, if it is in the working folder."""
        return os.path.relpath(path, cwd) if is_within(path, cwd := self.here["<cwd>"]) else path

    def portable(self, path: str) -> str:
        """Return the path as a tape holds it, starting with a token such as `<cwd>` or `<workspace>`."""
        workspace = self.workspace_at(path)
        return WORKSPACE + encode_name(path[len(str(workspace.root)) :]) if workspace else self.places.portable(path)

    def is_watchable(self, folder: str) -> bool:
        """Return whether a survey may cover the folder. Other programs write to home and tmp all the time."""
        shared = any(is_within(self.here[token], folder) for token in ("<home>", "<tmp>"))
        return not shared and folder not in self.too_large and not self.passes(folder)

    def is_unwatched(self, path: str) -> bool:
        """Return whether a survey skips the path."""
        if self.workspace_at(path):
            return self.is_ours(path)
        return self.passes(path) or _is_our_own_output(path)

    def roots_for(self, live: Live, folder: str | None) -> dict[str, bool]:
        """Return the folders in which a command is likely to write, each with whether it is a workspace."""
        folders = {self.here["<cwd>"], *([os.path.realpath(folder)] if folder else ())}
        with contextlib.suppress(OSError):
            folders.add(self.visible_path(os.getcwd()))
        request = repr(live.call.request)
        for workspace in self.workspaces():
            if _is_named(root := str(workspace.root), request) or any(is_within(one, root) for one in folders):
                self.use(workspace)
        roots = {one: False for one in folders if self.is_watchable(one) and not self.workspace_at(one)}
        return roots | dict.fromkeys(self._used, True)

    def workspaces(self) -> list[Workspace]:
        """Return every workspace of this process, oldest first."""
        return list(all_workspaces.values()) if all_workspaces else []

    def used_workspaces(self) -> list[Workspace]:
        """Return the workspaces that this episode has used, the most recent last."""
        return list(self._used.values())

    def add_workspace(self, workspace: Workspace) -> None:
        """Make requests match whatever the workspace's root is, and tell the run's other processes of it."""
        if self._given is None or workspace is not self._given:
            self.episode.keys.add_folder(WORKSPACE, str(workspace.root))
            if (name := hashlib.sha256(os.fsencode(workspace.root)).hexdigest()) not in self._joined:
                self._joined[name] = None
                with contextlib.suppress(FileNotFoundError):  # the run is over
                    with contextlib.suppress(FileExistsError):
                        unpatched.mkdir(self._shared_workspaces)
                    with open_file(draft := f"{self._shared_workspaces}-{os.getpid()}-{name}", "wb") as file:
                        file.write(json.dumps(workspace.described()).encode())
                    unpatched.replace(draft, os.path.join(self._shared_workspaces, name))

    def join_workspaces(self) -> None:
        """Take in the workspaces that the run's other processes have, so that a worker sees the same real files."""
        if not unpatched.access(self._shared_workspaces, os.F_OK):
            return
        from softprobe_otel.filesystem.workspaces.seeded import Workspace

        for name in set(unpatched.listdir(self._shared_workspaces)) - self._joined.keys():
            self._joined[name] = None
            with contextlib.suppress(OSError):  # it has been removed
                described = json.loads(read_file(os.path.join(self._shared_workspaces, name)))
                self._joined[name] = all_workspaces.get(described["root"]) or Workspace.joined(described)
                self.episode.keys.add_folder(WORKSPACE, described["root"])

    def use(self, workspace: Workspace) -> None:
        """Mark the workspace as the most recently used, and register it with the episode the first time."""
        root = str(workspace.root)
        is_new = self._used.pop(root, None) is None
        self._used[root] = workspace
        if is_new:
            workspace.register_with(self.episode)

    def workspace_at(self, path: str) -> Workspace | None:
        """Return the workspace that holds the path, or None."""
        return next((one for one in self.workspaces() if is_within(path, str(one.root))), None)

    def workspace_for(self, call: Call, seed_digest: str) -> Workspace | None:
        """Return the workspace from this seed that a served call names, or else the last one used or made."""
        request = repr(call.request)
        every = [*self.workspaces(), *self._used.values()]
        alike = [one for one in every if one.seed_digest == seed_digest]
        alike = alike or [one for one in every if one.was_named(seed_digest)]
        workspace = next((one for one in alike if _is_named(str(one.root), request)), alike[-1] if alike else None)
        if workspace is not None:
            self.use(workspace)
        return workspace

    def resolve_in_workspaces(self, path: str, *, follow: bool, writes: bool) -> str:
        """Return where a path really leads, given the workspaces. Raises for a write to a seed."""
        for root in self.episode.tape.setup.workspaces if self.episode.mode == "replay" and self._used else ():
            if is_within(path, root) and not self.workspace_at(path):  # an answer from the tape has named it
                path = str(self.used_workspaces()[-1].root) + path[len(root) :]
        from_inside = self.workspace_at(path) is not None
        folder, base = os.path.split(path.rstrip(os.sep))
        path = normal(
            os.path.realpath(path) if follow or base == ".." else os.path.join(os.path.realpath(folder), base)
        )
        if self._given and is_within(path, seed := str(self._given.seed_root)) and not self.workspace_at(path):
            path = str(self._given.root) + path[len(seed) :]
        if workspace := self.workspace_at(path):
            self.use(workspace)
        elif writes:
            self.protect_seeds(path, from_inside=from_inside)
        return path

    def protect_seeds(self, path: str, *, from_inside: bool) -> None:
        """Raise PermissionError if the path is in a seed.

        If the program's own folder is the seed, its log may still go there: only the way from the copy is barred.
        """
        for seed in (str(workspace.seed_root) for workspace in self.workspaces()):
            is_home = any(is_within(self.here[token], seed) for token in ("<cwd>", "<project>"))
            if is_within(path, seed) and (from_inside or not is_home):
                raise PermissionError(errno.EACCES, "A workspace's seed is never written to")

    def real_path(self, path: str) -> str:
        """Return the absolute path at which a live command finds what the program calls `path`."""
        path = normal(os.path.join(self.visible_path(os.getcwd()), path))
        if self.episode.mode != "replay":
            return path
        with self.viewing() as view:
            return view.real_path(path)

    def authored(self, path: str, kind: Kind) -> str | None:
        """Return where a replay keeps the file or folder if the program made it. Only such a file may run as code."""
        if not self.has_authored:
            return None
        with self.viewing() as view:
            return cast("ReplayingView", view).authored(path, kind)

    def visible_path(self, real: str) -> str:
        """Return the program's name for a path in the shadow tree. Any other path is returned as it is."""
        if self.episode.mode != "replay" or not is_within(real, self._shadow):
            return real
        name = real[len(self._shadow) :] or os.sep
        return self._view.path_of(name) if self._view else self.places.path_here(name)

    def shadow_of_start(self) -> str:
        """Return the shadow tree's folder for the run's first working folder."""
        return mirrored(self._shadow, self.places.recorded["<cwd>"])

    def began(self, live: Live) -> None:
        """Start to watch the files that a live call may change."""
        if not live.is_open:  # it was taped under a lock, and nothing can be attached to it now
            return
        if (self.has_writers or live.call.category is Category.CHILD_PROCESS) and not live.call.read_only:
            if self.has_writers:
                with self.viewing() as view:
                    view.began(live)
            if live.call.category is Category.CHILD_PROCESS and "params" in live.call.request:
                self.starts_process(live, live.call.request["params"].get("cwd"))

    def starts_process(self, live: Live, folder: str | None) -> None:
        """Start a survey, because the live call is about to start a process in `folder`."""
        if not live.call.read_only and not live.muted and self.episode.has_tape:
            with self._failing_the_run(live), self.viewing() as view:
                view.tape_own_writes()
                view.starts_process(live, folder)

    def about_to_send(self, live: Live, count: int) -> None:
        """Note that a recorded command is about to get its input number `count`, or the end of its input."""
        if live in self.watched and _records(self.episode):
            with self._failing_the_run(live), self.viewing() as view:
                cast("RecordingView", view).changes.about_to_send(live, count)

    def has_answered(self, live: Live) -> None:
        """Note that a recorded command has begun to answer its latest input."""
        if live in self.watched and _records(self.episode):
            cast("RecordingView", self.view).changes.answered.add(live)

    def was_sent(self, call: Call, served: Served, inputs: range) -> None:
        """Make the changes that a replayed command made after these pieces of its input."""
        if CHANGES in (served.response.attachments or ()):
            from softprobe_otel.filesystem.recorded_changes import apply_changes

            with self.viewing() as view:
                view.tape_own_writes()
                apply_changes(cast("ReplayingView", view), call, served, inputs)

    def finishing(self, live: Live, answer: Answer | None) -> None:
        """Attach the call's file changes, and any change of working folder, to its answer."""
        if live in self.watched:
            with self._failing_the_run(live), self.viewing() as view:
                view.finishing(live, self.watched.pop(live), answer)
        if self.moved_from and (start := self.moved_from.pop(live, None)) and answer is not None:
            with contextlib.suppress(OSError):
                if (folder := os.getcwd()) != start:
                    answer.attachments = {**(answer.attachments or {}), MOVED_TO: self.portable(folder).encode()}

    @contextlib.contextmanager
    def _failing_the_run(self, live: Live) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the program must not notice
            self.episode.fail(f"what {live.call.operation} did to files could not be followed: {error!r}")

    def served(self, call: Call, served: Served) -> None:
        """Apply the file changes and the change of working folder that a served entry holds."""
        attachments = served.response.attachments
        if self.has_own_writes and (call.category is Category.CHILD_PROCESS or CHANGES in (attachments or ())):
            with self.viewing() as view:
                view.tape_own_writes()
        if attachments and CHANGES in attachments:
            with self.viewing() as view:
                view.served(call, served)
        if attachments and MOVED_TO in attachments:
            from softprobe_otel.filesystem.recorded_changes import apply_chdir

            with self.viewing() as view:
                apply_chdir(cast("ReplayingView", view), served)

    def wound_up(self) -> None:
        """Tape the last of the program's own writes."""
        if self.has_own_writes:
            # A fork server ends after the program, while the owner is removing the run's folder.
            with contextlib.suppress(FileNotFoundError), self.viewing() as view:
                view.tape_own_writes(is_last=True)

    def close(self) -> None:
        """Close the view's descriptors."""
        if self._view is not None:
            self._view.close()


def content_name(at: str, version: int = 0) -> str:
    """Return the name of the attachment with a changed file's content. No portable path has a bare `%`."""
    return f"{FILE_PREFIX}{at}%v{version}" if version else FILE_PREFIX + at


def _is_named(root: str, request: str) -> bool:
    """Return whether a request holds this path, and not only one that begins alike, such as `workspace-2`."""
    return re.search(rf"{re.escape(root)}(?![\w-])", request) is not None


def _records(episode: Episode) -> bool:
    """Return whether the episode writes a tape, as mode `trace` also does when payloads are exported."""
    return episode.has_tape and episode.mode != "replay"


def _view_class(episode: Episode) -> type[View]:
    if _records(episode):
        from softprobe_otel.filesystem.recording import RecordingView

        return RecordingView
    if episode.mode == "replay":
        from softprobe_otel.filesystem.replaying import ReplayingView

        return ReplayingView
    from softprobe_otel.filesystem.view import View

    return View


def _is_our_own_output(path: str) -> bool:
    """Return whether the path is where stdout or stderr goes, as after `> run.log`."""
    with contextlib.suppress(OSError):
        found = os.lstat(path)
        return any(os.path.samestat(found, os.fstat(descriptor)) for descriptor in (1, 2))
    return False
