"""The working folder. On replay it may really be in the shadow tree, and `workspace=` starts in its copy."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from softprobe_instrumentors.files.routing import (
    Operation,
    authored,
    outside_shadow,
    real_getcwd,
    route,
    shared,
    starts_process,
)
from softprobe_otel._util import callers, listen_to_audit_events, module_of
from softprobe_otel.episodes import open_scope
from softprobe_otel.errors import UsageError
from softprobe_otel.filesystem import (
    AccessKind,
    EpisodeFiles,
    ancestors,
    files_of_episode,
    following_native_code,
    is_within,
    normal,
    visible_path,
)
from softprobe_otel.instrumentor import Episode, Live, unobserved

_real_chdir = sys.modules[os.name].chdir
_CWD_AT = 9  # among Popen's positional arguments
_STARTS = frozenset({"cpython.run_file", "cpython.run_module", "cpython.run_command", "cpython.run_stdin"})


def getcwd(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Wrap `os.getcwd` and `os.getcwdb`, to hide that the process is in the shadow tree."""
    real = wrapped(*args, **kwargs)
    if not shared.in_shadow:
        return real
    visible = visible_path(os.fsdecode(real))
    return os.fsencode(visible) if isinstance(real, bytes) else visible


def chdir(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Wrap `os.chdir`. On replay it may enter the shadow tree."""
    path = args[0] if args else kwargs.get("path")
    if len(args) + len(kwargs) != 1 or path is None:
        return wrapped(*args, **kwargs)
    if isinstance(live := open_scope(), Live) and (files := files_of_episode.get(live.episode)):
        with contextlib.suppress(OSError):
            files.moved_from.setdefault(live, os.getcwd())
    if (routed := route(path, reads=True)) is None:
        if shared.in_shadow and isinstance(path, str) and path == visible_path(real_getcwd()):
            return None  # as multiprocessing asks of a worker that has started there
        return wrapped(outside_shadow(path))
    if normal(routed.path) in routed.files.ancestry and not routed.files.is_own(normal(routed.path)):
        return wrapped(routed.path)
    operation = Operation(routed)
    with operation.running() as view:
        resolved = operation.resolved = routed.prepare(view, AccessKind.KIND)
        real = view.path_to_use(resolved)
        if real is not None and resolved.zone == "modelled":
            here = normal(routed.path)
            is_real = resolved.was == "dir" and resolved.name == resolved.asked and os.path.realpath(here) == here
            if is_real and not _stays_in_shadow(routed.files) and os.path.isdir(here):
                real = here
            else:
                _prepare_for_shadow()
        return wrapped(real or path)


def fchdir(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Wrap `os.fchdir`, whose descriptor may be of a folder in the shadow tree."""
    _prepare_for_shadow()
    return wrapped(*args, **kwargs)


def _stays_in_shadow(files: EpisodeFiles) -> bool:
    """Return whether the process's working folder is kept in the shadow tree, for native code's relative paths.

    The working folder is the whole process's, so only its one episode may do this. And a `live file:` rule must reach
    native code as well.
    """
    episode = files.episode
    is_sole_replay = episode.plan.is_isolated and episode.holds_process
    return is_sole_replay and not any(rule.startswith("file:") for rule in episode.policy.live.given)


def _prepare_for_shadow() -> None:
    if not shared.in_shadow:
        shared.in_shadow = True
        sys.path_hooks.insert(0, _import_from_real_disk)


def _import_from_real_disk(entry: str) -> Any:
    """Return the finder for a relative entry of sys.path, on the real disk."""
    if (absolute := outside_shadow(entry)) != entry:
        for hook in sys.path_hooks:
            with contextlib.suppress(ImportError):
                return hook(absolute)
    raise ImportError


def _enter_shadow(files: EpisodeFiles) -> None:
    if (start := real_getcwd()) == files.here["<cwd>"] and not files.passes(start):
        with unobserved():
            os.makedirs(folder := files.shadow_of_start(), exist_ok=True)
        _enter(folder)


def _enter(folder: str) -> None:
    _prepare_for_shadow()
    _real_chdir(folder)


def from_real_folder(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Wrap `os.exec*`: the program that it starts, and its arguments, are on the real disk."""
    if not shared.in_shadow or (visible := visible_path(real := real_getcwd())) == real:
        return wrapped(*args, **kwargs)
    with contextlib.suppress(OSError):
        _real_chdir(visible)
    try:
        return wrapped(*args, **kwargs)
    finally:
        _real_chdir(real)


def open_code(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Wrap `io.open_code`, which opens real files and those that the program wrote."""
    return wrapped(*(authored(path) or outside_shadow(path) for path in args), **kwargs)


def load_library(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Wrap ctypes' `dlopen`, so that a relative path means the real disk."""
    name, *rest = args
    return wrapped(outside_shadow(name) if isinstance(name, str) and os.sep in name else name, *rest, **kwargs)


def popen(wrapped: Any, instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Wrap `Popen.__init__`, so that a child starts in the folder that the program means, not in the shadow tree."""
    if shared.in_shadow and len(args) <= _CWD_AT:
        folder = outside_shadow(given := kwargs.get("cwd") or ".")
        with unobserved():
            if folder is not given and os.path.isdir(folder):
                kwargs["cwd"] = os.path.normpath(folder)
    return starts_process(wrapped, instance, args, kwargs)


@contextlib.contextmanager
def entered(files: EpisodeFiles) -> Iterator[None]:
    """Move the process into the episode's workspace or shadow tree for the length of the block."""
    episode, plan = files.episode, files.episode.plan
    _refuse_sharing_with_workspace(episode)
    start, files.enter = real_getcwd(), _enter
    if files.visible_path(start) != start:  # a worker or a live command of a replay that was there
        _prepare_for_shadow()
    root = plan.workspace.get("root")
    moves = root is not None and not plan.folders and not is_within(start, root)
    if root is not None and moves and episode.holds_process:
        sys.dont_write_bytecode = True  # the program's modules may lie in the seed
        _once_started(lambda: _real_chdir(root))
    elif root is not None and moves:
        _real_chdir(root)
    elif root is None and _stays_in_shadow(files):
        _once_started(lambda: _enter_shadow(files))
    try:
        with following_native_code(files, in_shadow=_stays_in_shadow(files)):
            yield
    finally:
        with contextlib.suppress(OSError):
            if moves:
                _real_chdir(start)
            elif shared.in_shadow and (visible := files.visible_path(real := real_getcwd())) != real:
                _real_chdir(next(filter(os.path.isdir, [visible, *ancestors(visible)])))


def _refuse_sharing_with_workspace(episode: Episode) -> None:
    """Raise UsageError if `workspace=` would move this episode or a concurrent one out of its working folder."""
    enclosing = set()
    outer = episode.outer
    while outer is not None:
        enclosing.add(outer.episode)
        outer = outer.outer
    for other in () if episode.plan.folders else list(files_of_episode):
        if other is not episode and other not in enclosing and (episode.plan.workspace or other.plan.workspace):
            raise UsageError(
                "workspace= changes the working folder of the whole process, so no other episode can run beside it; "
                "give each a create_workspace(), and use the paths below its root"
            )


def _once_started(action: Callable[[], None]) -> None:
    """Run `action` now, or during start-up once Python has found the program and its folder for sys.path."""
    *_, outermost = callers()
    if module_of(outermost) in ("__main__", "runpy"):
        action()
        return
    waiting = [action]

    listen_to_audit_events(dict.fromkeys(_STARTS, lambda *_: waiting and waiting.pop()()))


def exit_at_once(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Wrap `os._exit`, so that what native code has opened since the last call is still taped or checked."""
    for files in list(files_of_episode.values()):
        with contextlib.suppress(Exception):  # nothing may keep the process from ending
            files.native.wound_up()
    return wrapped(*args, **kwargs)


WRAPPERS = {"getcwd": getcwd, "getcwdb": getcwd, "chdir": chdir, "fchdir": fchdir, "_exit": exit_at_once}
