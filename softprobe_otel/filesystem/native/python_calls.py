"""Reports the paths that Python itself is about to open, list or change. What else opens a file is native code."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from softprobe_otel._util import listen_to_audit_events
from softprobe_otel._util.real_os import os

CONNECT = "sqlite3.connect"
_PATHS_AT = {
    **dict.fromkeys(("open", "os.listdir", "os.scandir", "os.mkdir", "os.remove", "os.rmdir", CONNECT), (0,)),
    **dict.fromkeys(("os.truncate", "os.chmod", "os.utime"), (0,)),
    **dict.fromkeys(("os.rename", "os.link"), (0, 1)),
    **dict.fromkeys(("os.symlink", "socket.bind"), (1,)),
}

Listener = Callable[[str, list[str]], None]  # is given the audit event's name, and the paths as they were spelt
listeners: list[Listener] = []


def listen(listener: Listener) -> None:
    """Add a listener. Take it out of `listeners` to stop."""
    _hook_once()
    listeners.append(listener)


@functools.cache
def _hook_once() -> None:
    listen_to_audit_events({event: functools.partial(_tell, listeners, event, at) for event, at in _PATHS_AT.items()})


def _tell(listening: list[Listener], event: str, places: tuple[int, ...], *arguments: Any) -> None:
    if listening:
        given = ["." if arguments[at] is None else arguments[at] for at in places]
        if paths := [os.fsdecode(one) for one in given if isinstance(one, str | bytes | os.PathLike)]:
            for listener in tuple(listening):
                listener(event, paths)


def may_be_watched(given: str) -> bool:
    """Return False, cheaply, for most paths whose events are of no interest, such as those of imports."""
    return "/site-packages/" not in given and not given.endswith((".pyc", ".py")) and "\0" not in given


def meanings(path: str) -> tuple[str, str]:
    """Return where a path leads if its last link is followed, and if it is not."""
    folder, name = os.path.split(os.path.abspath(path))
    return os.path.realpath(path), os.path.join(os.path.realpath(folder), name)
