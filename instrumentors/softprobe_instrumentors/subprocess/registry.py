"""The commands that have started, by process id and by Popen object. Imports none of its neighbours."""

from __future__ import annotations

import os
import weakref
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from softprobe_otel.instrumentor import Episode


class Wait(NamedTuple):
    """Describes how the program is waiting for a command."""

    blocks: bool = False  # its thread can do nothing else, and there is no timeout
    gathers: bool = False  # it sends all the input and takes both outputs whole, as communicate does
    pipe: int | None = None  # it ends when this descriptor has anything to read


class TrackedCommand(Protocol):
    """What the wrappers need of a command that has started. `RunningCommand` implements it."""

    episode: Episode
    pid: int
    group: int
    is_reaped: bool

    def awaited(self, wait: Wait) -> AbstractContextManager[None]:
        """Return a context in which the program waits for the command."""

    def signalled(self, number: int) -> bool:
        """Note a signal that the program sends, and return whether to deliver it."""

    def reaped(self, status: int) -> int:
        """Note that the process was reaped, and return the wait status to give the program."""

    def wind_up(self) -> None:
        """Finish with the command because the episode is ending."""


by_pid: dict[int, TrackedCommand] = {}  # until it has been reaped and its streams have ended
by_popen: weakref.WeakKeyDictionary[Any, TrackedCommand] = weakref.WeakKeyDictionary()


def _forget_all() -> None:
    by_pid.clear()
    by_popen.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_all)
