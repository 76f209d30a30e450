"""Finds the instrumentors through their entry points, and keeps each on while any episode needs it."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from softprobe_otel._util.locks import ForkSafeLock, LockRank
from softprobe_otel.errors import UsageError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

ENTRY_POINT_GROUP = "softprobe_instrumentors"
# These tape no call. Without them, a tool that a thread or a worker calls would be outside its episode or its turn,
# and the application's own spans would be taped on their way out.
# Without `logins`, an HTTP instrumentor could not tell who has signed a request.
CARRIERS = {"logins", "opentelemetry", "strands", "threads", "timers", "workers"}
_IDLE_WITHOUT_TAPE = {
    "clock",
    "guard",
    "strands",
    "timers",
}  # they would only slow every clock reading and socket write

_lock = ForkSafeLock(LockRank.INSTRUMENTOR_USERS)
_users: Counter[Any] = Counter()


@functools.cache
def _available() -> dict[str, EntryPoint]:
    from importlib.metadata import entry_points  # not at the top, since a supervisor switches nothing on

    return {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP)}


@functools.cache
def _load(name: str) -> Any:
    return _instance(_available()[name].load())


@functools.cache
def _instance(kind: type) -> Any:
    """One class may be registered under several names."""
    return kind()


def instrumentor_names(instrument: bool | Sequence[str]) -> list[str] | None:
    """The instrumentors that `instrument=` asks for; None stands for all."""
    if instrument is True:
        return None
    names = [instrument] if isinstance(instrument, str) else instrument or []
    for name in names:
        if name not in _available():
            raise UsageError(f"unknown instrumentor {name!r}; there are: {', '.join(sorted(_available()))}")
    return sorted({*names, *(CARRIERS & _available().keys())})


@contextlib.contextmanager
def instrumented(names: Sequence[str] | None, *, has_tape: bool = True) -> Iterator[list[Any]]:
    """Gives the instrumentors that are now on: those named, or all for None."""
    if names is None and not _available():
        raise UsageError("no instrumentor was found, so nothing would be taped; install softprobe-otel as a package")
    chosen = sorted(_available() if names is None else _available().keys() & names)
    if not has_tape:
        chosen = [name for name in chosen if name not in _IDLE_WITHOUT_TAPE]
    used = []
    try:
        with _lock:
            for instrumentor in dict.fromkeys([_load(name) for name in chosen]):
                if not _users[instrumentor]:
                    instrumentor.instrument()
                _users[instrumentor] += 1
                used.append(instrumentor)
        yield used
    finally:
        _release(used)


def _release(used: list[Any]) -> None:
    with _lock, contextlib.ExitStack() as switching_off:
        for instrumentor in used:
            _users[instrumentor] -= 1
            if not _users[instrumentor]:
                switching_off.callback(instrumentor.uninstrument)
