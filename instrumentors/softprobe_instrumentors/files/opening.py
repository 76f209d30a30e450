"""Every way of opening a file comes down to one: a path and the flags of os.open."""

from __future__ import annotations

import contextvars
import functools
import os
import stat
import sys
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qs, quote, unquote, urlsplit

from softprobe_instrumentors.files import live_files
from softprobe_instrumentors.files.routing import (
    Operation,
    Route,
    authored,
    outside_shadow,
    route,
    shared,
    was_not_taped,
)
from softprobe_otel.filesystem import AccessKind
from softprobe_otel.guard import has_write_broker, with_broker_fallback
from softprobe_otel.instrumentor import Wrapper

_real_open = with_broker_fallback(sys.modules[os.name].open)
_real_fstat = os.fstat  # a test may mock it
_is_routed = contextvars.ContextVar("is_routed", default=False)
_WRITING = os.O_WRONLY | os.O_RDWR
_NOT_THE_CONTENT = getattr(os, "O_DIRECTORY", 0) | getattr(os, "O_PATH", 0)  # O_TMPFILE includes the first


def _need(flags: int) -> AccessKind:
    if flags & _NOT_THE_CONTENT:
        return AccessKind.KIND
    if flags & os.O_CREAT and flags & (os.O_TRUNC | os.O_EXCL):
        return AccessKind.PLACE
    if flags & os.O_APPEND and flags & os.O_WRONLY:
        return AccessKind.SIZE
    return AccessKind.KIND if flags & os.O_TRUNC else AccessKind.CONTENT


def _open(routed: Route, flags: int, open_at: Callable[[Any], int]) -> int:
    """Open a routed path, and return the descriptor. `open_at` gets the real path, or None for the program's own."""
    writes = bool(flags & (_WRITING | os.O_CREAT)) and not flags & _NOT_THE_CONTENT
    follow = not flags & getattr(os, "O_NOFOLLOW", 0) and not (flags & os.O_CREAT and flags & os.O_EXCL)
    need = _need(flags)
    if need is AccessKind.KIND and not writes and routed.path in routed.files.ancestry and flags & _WRITING:
        return open_at(None)  # a file with no name
    operation = Operation(routed)
    with operation.running() as view:
        resolved = operation.resolved = routed.prepare(
            view, need, follow=follow, writes=writes, creates=bool(flags & os.O_CREAT)
        )
        real = view.path_to_use(resolved)
        if resolved.was == "other" or (
            resolved.zone != "modelled" and not os.path.isfile(resolved.real) and os.path.exists(resolved.real)
        ):
            descriptor = None  # opening a pipe waits for its other end, which another thread may be about to open
        else:
            descriptor = open_at(real)
            if writes:
                view.opened(resolved, flags, descriptor)
            if writes and (check := view.write_check(resolved, appends=bool(flags & os.O_APPEND))):
                from softprobe_instrumentors.files.early_handles import switch_descriptor_calls

                live_files.watch(descriptor, check, switch_descriptor_calls)
    if descriptor is None:
        try:
            descriptor = open_at(real)
        except OSError as error:
            error.filename = routed.given
            raise
    if not writes and stat.S_ISDIR((found := _real_fstat(descriptor)).st_mode):
        shared.folders[descriptor] = routed.path, found.st_ino
    else:
        shared.folders.pop(descriptor, None)  # both the number and the inode may have been used before
    return descriptor


def os_open(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Wrap `os.open`."""
    if len(args) < 2:
        if "flags" not in kwargs or not (args or "path" in kwargs):
            return wrapped(*args, **kwargs)
        args = (args[0] if args else kwargs.pop("path"), kwargs.pop("flags"))
    path, flags, *rest = args
    routed = None if isinstance(path, int) or not isinstance(flags, int) else route(path, kwargs.get("dir_fd"))
    if routed is None:
        descriptor = wrapped(outside_shadow(path, kwargs.get("dir_fd")), flags, *rest, **kwargs)
        shared.folders.pop(descriptor, None)
        return descriptor
    return _open(routed, flags, lambda real: wrapped(real or path, flags, *rest, **kwargs))


def _opening(opener_at: int) -> Wrapper:
    """Return a wrapper for `open` or `FileIO`, whose `opener` argument has this position.

    Through an opener, the file object keeps the name that the program gave, and Python works out the flags.
    """

    def open_file(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        path = args[0] if args else kwargs.get("file")
        if isinstance(path, int) or kwargs.get("opener") is not None or (len(args) > opener_at and args[opener_at]):
            return wrapped(*args, **kwargs)  # the program's own opener will call os.open
        mode = args[1] if len(args) > 1 else kwargs.get("mode", "r")
        routed = route(path, reads=mode in ("r", "rb", "rt"))
        if routed is not None:
            kwargs["opener"] = lambda _, flags: _open(
                routed, flags, lambda real: _real_open(real or path, flags, 0o666)
            )
        elif shared.in_shadow and (outside := outside_shadow(path)) is not path:
            kwargs["opener"] = lambda _, flags: _real_open(outside, flags, 0o666)
        elif has_write_broker() and mode not in ("r", "rb", "rt"):
            kwargs["opener"] = lambda name, flags: _real_open(name, flags, 0o666)
        return wrapped(*args[:opener_at], *args[opener_at + 1 :], **kwargs)

    def open_guarded(wrapped: Any, instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        file = open_file(wrapped, instance, args, kwargs)
        if live_files.checks:
            live_files.guard(file)
        return file

    return open_guarded


builtin_open, file_io = _opening(7), _opening(3)


def io_open(wrapped: Any, instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Wrap `io.open`, letting reads of source code through.

    The interpreter itself calls `io.open(source, "rb")` to print a traceback, and no frame shows that it does.
    """
    if len(args) == 2 and args[1] == "rb" and not kwargs and isinstance(path := args[0], str) and _is_source(path):
        return wrapped(authored(path) or outside_shadow(path), "rb")
    return builtin_open(wrapped, instance, args, kwargs)


def _is_source(path: str) -> bool:
    return path.endswith(".py") or path == getattr(sys.modules.get("__main__"), "__file__", None)


def connect(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Wrap `sqlite3.connect`."""
    database = args[0] if args else kwargs.get("database")
    if not isinstance(database, str | bytes | os.PathLike):
        return wrapped(*args, **kwargs)
    path, query = os.fsdecode(database), None
    if path.startswith("file:") and (kwargs.get("uri") or args[7:8] == (True,)):
        address = urlsplit(path)
        path, query = unquote(address.path, errors="surrogateescape"), address.query
    mode = parse_qs(query or "").get("mode", ["rwc"])[0]
    if path in ("", ":memory:") or mode == "memory":
        return wrapped(*args, **kwargs)
    routed = route(path)
    real, resolved = outside_shadow(path), None
    if routed is not None:
        writes = mode != "ro"
        with Operation(routed).running() as view:
            resolved = routed.prepare(view, AccessKind.CONTENT, writes=writes, creates=mode == "rwc")
            real = view.path_to_use(resolved) or path
            if resolved.was != "missing" and resolved.name not in view.databases:  # committed rows may be in the log
                routed.path += "-wal"
                routed.prepare(view, AccessKind.CONTENT, writes=writes, creates=True)
    if real != path:
        database = real if query is None else f"file:{quote(real, errors='surrogateescape')}?{query}"
    kwargs.pop("database", None)
    token = _is_routed.set(True)
    try:
        connection = wrapped(database, *args[1:], **kwargs)
    finally:
        _is_routed.reset(token)
    if routed is not None and resolved is not None and mode != "ro":
        with routed.files.viewing() as view:
            view.opened(resolved, os.O_RDWR, None)
    return connection


def connecting(initialise: Callable[..., None]) -> Callable[..., None]:
    """Return an `__init__` for `sqlite3.Connection`, for a program that calls the class or a subclass itself."""

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        if _is_routed.get() or was_not_taped():
            initialise(self, *args, **kwargs)
        else:
            connect(functools.partial(initialise, self), None, args, kwargs)

    return __init__


def dbm_open(suffixes: tuple[str, ...]) -> Wrapper:
    """Return a wrapper for a native dbm module's `open`. Its database is in the files with these suffixes."""

    def open_database(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not args or isinstance(args[0], int) or (routed := route(args[0])) is None:
            return wrapped(*map(outside_shadow, args[:1]), *args[1:], **kwargs)
        writes, base, resolved_paths = not str(args[1] if args[1:] else "r").startswith("r"), routed.path, []
        with Operation(routed).running() as view:
            for suffix in suffixes:
                routed.path = base + suffix
                resolved_paths.append(routed.prepare(view, AccessKind.CONTENT, writes=writes, creates=writes))
            real = view.path_to_use(resolved_paths[0])
            database = wrapped(real.removesuffix(suffixes[0]) if real else args[0], *args[1:], **kwargs)
            for resolved in resolved_paths if writes else ():
                if os.path.isfile(resolved.real):
                    view.opened(resolved, os.O_RDWR, None)
                    view.databases.discard(resolved.name)
        return database

    return open_database


def load_certificates(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Wrap the SSLContext methods whose files OpenSSL opens itself. A client may just have written them."""
    kwargs |= {name: _where_written(kwargs[name]) for name in kwargs.keys() & {"certfile", "keyfile", "cafile"}}
    return wrapped(*map(_where_written, args[:2]), *args[2:], **kwargs)


def _where_written(path: Any) -> Any:
    if not isinstance(path, str | bytes | os.PathLike):
        return path
    routed = route(path, reads=True)
    return (
        routed.files.real_path(routed.path)
        if routed and routed.files.episode.mode == "replay"
        else outside_shadow(path)
    )
