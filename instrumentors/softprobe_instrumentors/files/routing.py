"""Decides, as cheaply as it can, whether any episode must handle a call on a path."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from softprobe_instrumentors.files.real_writes import is_report_hook
from softprobe_otel._util import LOGGERS, callers, calling_frame, is_unobserved, library_callers, module_of
from softprobe_otel.episodes import open_scope, running
from softprobe_otel.filesystem import (
    AccessKind,
    CallerKind,
    EpisodeFiles,
    Kind,
    all_workspaces,
    classify_caller,
    files_of_episode,
    normal,
    passing_folders,
    visible_path,
)
from softprobe_otel.instrumentor import Live, current_episode, unobserved

if TYPE_CHECKING:
    from softprobe_otel.filesystem import ResolvedPath, View

real_getcwd = sys.modules[os.name].getcwd


class _Shared:
    passing: tuple[str, ...] = ()
    kept: tuple[str, ...] = ()
    in_shadow = False  # whether the process's working folder may be in a shadow tree
    folders: dict[int, tuple[str, int]] = {}  # open descriptors: the path that the program gave, and the inode


shared = _Shared()


def refresh() -> None:
    """Recompute the prefixes that `route` tests first, after an episode has started or stopped."""
    shared.passing = passing_folders()
    shared.kept = tuple(folder for files in files_of_episode.values() for folder in files.kept)


class Route:
    """A path that an episode must handle, and who is asking for it."""

    __slots__ = ("beneath", "by_library", "files", "given", "kind_only", "path")

    def __init__(
        self, files: EpisodeFiles, given: Any, path: str, beneath: Live | None, caller: CallerKind, kind_only: bool
    ):
        self.files = files
        self.given = given
        self.path = path
        self.beneath = beneath
        self.by_library = caller is CallerKind.LIBRARY
        self.kind_only = kind_only

    def prepare(
        self, view: View, need: AccessKind, *, follow: bool = True, writes: bool = False, creates: bool = False
    ) -> ResolvedPath:
        """Resolve the path in `view` for one kind of access."""
        from softprobe_otel.filesystem import PathRequest

        return view.prepare(
            PathRequest(
                self.path,
                need,
                follow or self.path.endswith(os.sep),
                writes,
                self.by_library,
                self.beneath,
                creates or need is AccessKind.PLACE,
            )
        )


def route(given: Any, dir_fd: int | None = None, *, reads: bool = False) -> Route | None:
    """Return the route for a path, or None if the call passes through. `reads` is for a call that changes nothing."""
    path: Any = given
    if type(path) is not str:
        try:
            given = given if isinstance(given, int) else os.fspath(given)
            path = given if isinstance(given, int) else os.fsdecode(given)
        except TypeError:
            return None
    if isinstance(path, int):
        path, dir_fd = "", path
    elif not path or (path.startswith(shared.passing) and not path.startswith(shared.kept) and ".." not in path):
        return None
    if not files_of_episode or is_unobserved() or "\0" in path:
        return None
    scope = open_scope()
    beneath = scope if isinstance(scope, Live) else None
    if beneath is not None and reads and beneath.episode.mode != "replay" and not beneath.episode.plan.workspace:
        return None
    if (absolute := _absolute(path, dir_fd)) is None:
        return None
    plain = normal(absolute)
    files = files_of_episode.get(scope.episode) if scope is not None else None
    candidates = [files] if files is not None else list(files_of_episode.values())
    if all(one.passes(plain) for one in candidates):
        return None
    if files is None and len(candidates) > 1 and reads and _is_credential(plain):
        return None  # no episode would tape it, so it need not be told whose it is
    caller, kind_only = classify_caller(calling_frame())
    if caller is CallerKind.COMPILER and any(one.replays_older_tape for one in candidates):
        caller = CallerKind.MACHINERY
    if caller is CallerKind.TEMP_PROBE and any(os.path.dirname(plain) == one.here["<tmp>"] for one in candidates):
        return None  # it is known to be writable, and only the first use in a process asks
    if caller is CallerKind.TOOLING or (caller is CallerKind.MACHINERY and not (reads and authored(plain))):
        return None
    if beneath is None:
        files = files_of_episode.get(current_episode())  # type: ignore[arg-type]
    if files is None or (not files.episode.has_tape and not all_workspaces):
        return None
    if files.episode.plan.under_pytest and _is_log_of_tests(plain, files):
        return None
    return Route(files, given, absolute, beneath, caller, kind_only)


def authored(given: Any, kind: Kind = "file") -> str | None:
    """Return the real path of a file that the program wrote in this replay, for imports to find, or None."""
    if not any(files.has_authored for files in list(files_of_episode.values())) or is_unobserved():
        return None
    scope = open_scope()
    episode = scope.episode if scope is not None else running[0] if len(running) == 1 else None
    files = files_of_episode.get(episode)  # type: ignore[arg-type]
    path = _absolute(os.fspath(given), None) if isinstance(given, str | os.PathLike) else None
    return files.authored(normal(path), kind) if files and isinstance(path, str) else None


def was_not_taped() -> bool:
    """Return whether the replayed tape is from 0.1.0, which did not see stored functions and must use real files."""
    scope = open_scope()
    episodes = [scope.episode] if scope is not None else running
    return any(one.mode == "replay" and not one.tape.setup.stored_functions for one in episodes)


def _is_log_of_tests(path: str, files: EpisodeFiles) -> bool:
    """Return whether a test's log or report is being opened, which stays real. One in tmp_path is for the test."""
    if not any(module_of(frame) in LOGGERS for frame in library_callers()) and not any(map(is_report_hook, callers())):
        return False
    with unobserved():
        return (
            not files.is_in_test_folder(path) and not files.workspace_at(path) and os.path.isdir(os.path.dirname(path))
        )


def _is_credential(path: str) -> bool:
    from softprobe_otel.filesystem import is_credential

    return is_credential(path)


def _absolute(path: str, dir_fd: int | None) -> str | None:
    if os.path.isabs(path):
        return path
    try:
        if dir_fd is None:
            start = visible_path(real_getcwd()) if shared.in_shadow else real_getcwd()
        else:
            start, inode = shared.folders[dir_fd]
            if os.fstat(dir_fd).st_ino != inode:
                return None
    except (KeyError, OSError, TypeError):
        return None
    return os.path.join(start, path) if path else start


def outside_shadow(given: Any, dir_fd: int | None = None) -> Any:
    """Return a pass-through call's path, made absolute if the process is really in the shadow tree."""
    if type(given) is str and given.startswith("/"):  # the usual case, which must be cheap
        return given
    if shared.in_shadow and dir_fd is None and isinstance(given, str | bytes | os.PathLike):
        path = os.fspath(given)
        with contextlib.suppress(OSError):
            if path and not os.path.isabs(path) and (visible := visible_path(real := real_getcwd())) != real:
                return os.path.join(os.fsencode(visible) if isinstance(path, bytes) else visible, path)  # type: ignore[arg-type]
    return given


class Operation:
    """One call, made while no other can change what the episode knows. Its errors name the program's own paths."""

    def __init__(self, *routes: Route) -> None:
        self._routes = routes
        self.resolved: ResolvedPath | None = None  # the path that an error is recorded for

    @contextlib.contextmanager
    def running(self, *names: Any) -> Iterator[View]:
        """Yield the locked view. An OSError from the block is recorded, and given the program's own `names`."""
        with self._routes[0].files.viewing() as view:
            try:
                yield view
            except OSError as error:
                if self.resolved is not None and error.errno:
                    view.refused(self.resolved, error.errno)
                error.filename, *second = names or [self._routes[0].given]
                if second:
                    error.filename2 = second[0]
                raise


def starts_process(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Wrap a function that starts a process: beneath a wrapped call, only a survey can find its writes."""
    scope = open_scope()
    if isinstance(scope, Live) and not is_unobserved() and (files := files_of_episode.get(scope.episode)):
        folder = kwargs.get("cwd")
        files.starts_process(scope, os.fsdecode(folder) if isinstance(folder, str | bytes | os.PathLike) else None)
    return wrapped(*args, **kwargs)
