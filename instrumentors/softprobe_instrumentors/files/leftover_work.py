"""Keeps a thread, task or exit handler that a replay started from changing real files once the replay has ended.

The patches have come off by then, so this works through audit events, which cannot be switched off.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from softprobe_instrumentors.files import real_writes
from softprobe_instrumentors.files.descriptors import path_of
from softprobe_otel._util import (
    PATCH_LAYER,
    READ_FOR_BOOKKEEPING,
    first_caller_outside,
    is_library,
    listen_to_audit_events,
    module_of,
)
from softprobe_otel.episodes import PropagatedContext, owning_replay_id
from softprobe_otel.filesystem import CallerKind, classify_caller
from softprobe_otel.instrumentor import Function, unobserved

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


@functools.cache
def listen() -> None:
    """Add the listeners, for good. They do nothing for code that no ended replay started."""
    listeners: dict[str, Callable[..., None]] = {
        "open": lambda path, _, flags: _check(path) if flags & _WRITING and not isinstance(path, int) else None,
        "os.mkdir": lambda path, _, folder: _check(path, folder, if_exists=False),
        "os.remove": functools.partial(_check, if_exists=True),
        "os.rmdir": functools.partial(_check, if_exists=True),
        "os.rename": _check_both,
        "os.link": _check_both,
        "os.symlink": lambda _, link, folder: _check(link, folder),
        **dict.fromkeys(("os.chmod", "os.chown", "os.utime"), lambda path, *rest: _check(path, rest[-1])),
        **dict.fromkeys(("os.truncate", "os.setxattr", "os.removexattr"), lambda path, *_: _check(path)),
        "sqlite3.connect": _check_database,
    }
    listen_to_audit_events({event: functools.partial(_if_left_over, one) for event, one in listeners.items()})


def _if_left_over(listener: Callable[..., None], *args: Any, replay_id: Any = owning_replay_id.get) -> None:
    # `replay_id` is bound as a default, since Python clears a module's globals while events still come.
    if replay_id() is not None and real_writes is not None and real_writes.ended_replay() is not None:
        listener(*args)


def _check(given: Any, folder: int | None = None, *, if_exists: bool | None = None) -> None:
    """Refuse a change to a path. With `if_exists`, a call that can only fail is left to do so."""
    if classify_caller(first_caller_outside(PATCH_LAYER))[0] in (CallerKind.TOOLING, CallerKind.MACHINERY):
        return
    with unobserved():
        try:
            start = os.getcwd() if folder is None or folder < 0 else path_of(folder)
            path = path_of(given) if isinstance(given, int) else os.path.join(start, os.fsdecode(given))
        except (OSError, TypeError):
            return
        if not os.path.isabs(path) or (if_exists is not None and os.path.lexists(path) != if_exists):
            return
    real_writes.check(os.path.normpath(path))


def _check_both(source: Any, target: Any, source_folder: int, target_folder: int) -> None:
    _check(target, target_folder)
    _check(source, source_folder)


def _check_database(database: Any) -> None:
    with contextlib.suppress(TypeError):
        path, _, query = os.fsdecode(database).removeprefix("file:").partition("?")
        if path not in ("", ":memory:") and not {"mode=ro", "mode=memory"} & set(query.split("&")):
            _check(path)


class _Bound:
    """A callback that runs as the work of the replay that registered it. `atexit.unregister` finds it by equality."""

    def __init__(self, context: PropagatedContext, function: Function) -> None:
        self._context = context
        self.__wrapped__ = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._context.run(self.__wrapped__, *args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return bool(self.__wrapped__ == other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


def _bound(function: Any) -> Any:
    """Bind a callback to the calling replay, unless it belongs to the process: to Python, an import or telemetry."""
    context = PropagatedContext.here(ends_with_replay=True)
    if not callable(function) or context.replay_id is None or context.is_ours:
        return function
    if context.within is not None and context.within.episode.holds_process:
        return function
    caller = first_caller_outside(PATCH_LAYER)
    if caller is not None and is_library(caller.f_code.co_filename):
        module = module_of(caller)
        is_pythons = module.partition(".")[0] in sys.stdlib_module_names
        if is_pythons or caller.f_code.co_name == "<module>" or module in READ_FOR_BOOKKEEPING:
            return function
    return _Bound(context, function)


def registering(original: Function) -> Function:
    """Return the replacement for `atexit.register`."""

    def register(*args: Any, **kwargs: Any) -> Any:
        original(*map(_bound, args[:1]), *args[1:], **kwargs)
        return args[0]

    return register


def finalize(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Wrap `weakref.finalize.__init__`, whose callback may run at exit too."""
    return wrapped(*args[:1], *map(_bound, args[1:2]), *args[2:], **kwargs)
