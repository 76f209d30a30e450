"""The functions of os that ask about a path or change a tree."""

from __future__ import annotations

import errno
import os
import re
import shutil
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from softprobe_instrumentors.files.routing import Operation, Route, outside_shadow, route, shared
from softprobe_otel.filesystem import AccessKind, ancestors, files_of_episode, kind_of, normal, status_or_none
from softprobe_otel.instrumentor import Wrapper

if TYPE_CHECKING:
    from softprobe_otel.filesystem import ResolvedPath, View

Make = Callable[[Any], Any]  # makes the call on the given real path, or with None on the program's own
Handler = Callable[["View", "ResolvedPath", Make], Any]


def on_path(need: AccessKind, handle: Handler | None = None, *, follows: bool = True, writes: bool = False) -> Wrapper:
    """Return a wrapper for a function whose first argument is `path`. `handle` makes the call and notes its effect."""

    def wrapper(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not args:
            if "path" not in kwargs:
                return wrapped(**kwargs)
            args = (kwargs.pop("path"),)
        path, dir_fd = args[0], kwargs.get("dir_fd")
        routed = None if isinstance(path, int) else route(path, dir_fd, reads=not writes)
        if routed is None:
            return (
                wrapped(outside_shadow(path, dir_fd), *args[1:], **kwargs)
                if shared.in_shadow
                else wrapped(*args, **kwargs)
            )
        wanted = AccessKind.KIND if need is AccessKind.STATUS and routed.kind_only else need
        if wanted is AccessKind.KIND and not writes and normal(routed.path) in routed.files.surroundings:
            return wrapped(routed.path, *args[1:], **kwargs)

        def make(real: Any) -> Any:
            return wrapped(real or path, *args[1:], **kwargs)

        operation = Operation(routed)
        with operation.running() as view:
            resolved = operation.resolved = routed.prepare(
                view, wanted, follow=kwargs.get("follow_symlinks", follows), writes=writes
            )
            return handle(view, resolved, make) if handle else make(view.path_to_use(resolved))

    return wrapper


def _then(update: Callable[[View, ResolvedPath], None]) -> Handler:
    def handle(view: View, resolved: ResolvedPath, make: Make) -> Any:
        result = make(view.path_to_use(resolved))
        update(view, resolved)
        return result

    return handle


def _stat(view: View, resolved: ResolvedPath, make: Make) -> Any:
    return view.status_as_recorded(resolved, make(view.path_to_use(resolved)))


def _access(view: View, resolved: ResolvedPath, make: Make) -> Any:
    if not (allowed := make(view.path_to_use(resolved))) and resolved.was not in (None, "missing"):
        view.refused(resolved, errno.EACCES)
    return allowed


def _readlink(view: View, resolved: ResolvedPath, make: Make) -> Any:
    target = make(view.path_to_use(resolved))
    return view.state.nodes[resolved.name].target if resolved.zone == "modelled" and resolved.was == "link" else target


def _made_node(view: View, resolved: ResolvedPath) -> None:
    view.made(resolved, kind_of(status_or_none(resolved.real)))


def _truncated(view: View, resolved: ResolvedPath) -> None:
    descriptor = os.open(resolved.real, os.O_WRONLY)
    view.opened(resolved, 0, descriptor)
    os.close(descriptor)


_access_wrapper = on_path(AccessKind.STATUS, _access)
_OTHER_PROCESS = re.compile(r"/proc/\d+/")
_readlink_wrapper = on_path(AccessKind.KIND, _readlink, follows=False)


def access(wrapped: Any, instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Wrap `os.access`, which returns False where other calls raise."""
    try:
        return _access_wrapper(wrapped, instance, args, kwargs)
    except OSError:
        return False


def readlink(wrapped: Any, instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Wrap `os.readlink`, to return the target that the program gave or the tape holds."""
    path = args[0] if args else kwargs.get("path")
    target = _readlink_wrapper(wrapped, instance, args, kwargs)
    if _OTHER_PROCESS.match(os.fsdecode(path)):  # type: ignore[arg-type]
        for files in list(files_of_episode.values()):
            files.told_by_proc.update((name := os.fsdecode(target), *ancestors(name)))
    return os.fsencode(target) if isinstance(os.fspath(path), bytes) else os.fsdecode(target)  # type: ignore[arg-type]


def _two_paths(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...] | None:
    names = ("src", "dst")[len(args) :]
    return (*args, *map(kwargs.pop, names)) if all(name in kwargs for name in names) else None


def symlink(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Wrap `os.symlink`."""
    if (paths := _two_paths(args, kwargs)) is None:
        return wrapped(*args, **kwargs)
    target, link, *rest = paths
    if isinstance(link, int) or (routed := route(link, kwargs.get("dir_fd"))) is None:
        return wrapped(target, outside_shadow(link, kwargs.get("dir_fd")), *rest, **kwargs)
    operation = Operation(routed)
    with operation.running(os.fspath(target), routed.given) as view:
        resolved = operation.resolved = routed.prepare(view, AccessKind.PLACE, follow=False, writes=True)
        wrapped(view.link_target(resolved, os.fsdecode(target)), view.path_to_use(resolved) or link, *rest, **kwargs)
        view.made(resolved, "link", os.fsdecode(target))
    return None


def _moving(*, linked: bool) -> Wrapper:
    def move(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (paths := _two_paths(args, kwargs)) is None:
            return wrapped(*args, **kwargs)
        if len(paths) != 2 or not all(isinstance(path, str | bytes | os.PathLike) for path in paths):
            return wrapped(*paths, **kwargs)
        folders = kwargs.get("src_dir_fd"), kwargs.get("dst_dir_fd")
        routes = [*map(route, paths, folders)]
        plain = [*map(outside_shadow, paths, folders)]
        if not any(routes):
            return wrapped(*plain, **kwargs)
        operation = Operation(*filter(None, routes))
        with operation.running(*map(os.fspath, paths)) as view:
            target = _prepare(view, routes[1], plain[1], AccessKind.PLACE)
            # A file that leaves the shadow tree takes its content along. A link to a seed's file is a way to write it.
            source = _prepare(
                view, routes[0], plain[0], AccessKind.KIND if target.zone == "modelled" else AccessKind.CONTENT
            )
            if linked and target.zone == "workspace" != source.zone:
                view.files.protect_seeds(os.path.realpath(source.request.path), from_inside=True)
            operation.resolved = source if routes[0] else target
            reals = [view.path_to_use(resolved) or path for resolved, path in zip((source, target), plain, strict=True)]
            if view.episode.mode == "replay" and (source.zone == "modelled") != (target.zone == "modelled"):
                _move_across(wrapped, reals, kwargs, linked=linked)
            else:
                wrapped(*reals, **kwargs)
            view.moved(source, target, linked=linked)
        return None

    return move


def _prepare(view: View, routed: Route | None, path: Any, need: AccessKind) -> ResolvedPath:
    from softprobe_otel.filesystem import PathRequest, ResolvedPath

    if routed is None:
        return ResolvedPath(PathRequest(real := os.path.abspath(os.fsdecode(path)), need), "real", real)
    return routed.prepare(view, need, follow=False, writes=True)


def _move_across(wrapped: Any, reals: list[Any], kwargs: dict[str, Any], *, linked: bool) -> None:
    """Move or link a file between the shadow tree and the real disk, which must share no inode."""
    source, target = reals
    if linked:
        if os.path.lexists(target):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
        shutil.copy2(source, target)
        return
    try:
        wrapped(source, target, **kwargs)
    except OSError as error:
        if error.errno != errno.EXDEV or kind_of(status_or_none(target)) == "dir":
            raise
        shutil.move(source, target)


_altering = on_path(AccessKind.KIND, _then(lambda view, resolved: view.altered(resolved)), writes=True)
_removed = _then(lambda view, resolved: view.removed(resolved))

WRAPPERS: dict[str, Wrapper] = {
    "stat": on_path(AccessKind.STATUS, _stat),
    "lstat": on_path(AccessKind.STATUS, _stat, follows=False),
    "access": access,
    "readlink": readlink,
    "mkdir": on_path(
        AccessKind.PLACE, _then(lambda view, resolved: view.made(resolved, "dir")), follows=False, writes=True
    ),
    "mkfifo": on_path(AccessKind.PLACE, _then(_made_node), follows=False, writes=True),
    "mknod": on_path(AccessKind.PLACE, _then(_made_node), follows=False, writes=True),
    "truncate": on_path(AccessKind.CONTENT, _then(_truncated), writes=True),
    "lchown": on_path(
        AccessKind.KIND, _then(lambda view, resolved: view.altered(resolved)), follows=False, writes=True
    ),
    "symlink": symlink,
    "link": _moving(linked=True),
    **dict.fromkeys(("rename", "replace"), _moving(linked=False)),
    **dict.fromkeys(("unlink", "remove"), on_path(AccessKind.KIND, _removed, follows=False, writes=True)),
    "rmdir": on_path(AccessKind.LISTING, _removed, follows=False, writes=True),
    **dict.fromkeys(("chmod", "chown", "utime", "chflags", "setxattr", "removexattr"), _altering),
    **dict.fromkeys(("statvfs", "pathconf", "getxattr", "listxattr"), on_path(AccessKind.KIND)),
}
