"""How a feature follows the calls of an episode without taking part in the gate's decision."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from softprobe_otel.diagnostics import MissDiagnostic
    from softprobe_otel.episodes.calls import Answer, Call
    from softprobe_otel.episodes.turns import Live, Served

Event = Literal["began", "finishing", "served", "missed"]


class _Postponed(threading.local):
    notices: list[Callable[[], None]] | None = None


_postponed = _Postponed()


@contextlib.contextmanager
def observers_postponed() -> Iterator[None]:
    """Hold back this thread's calls to observers until the outermost such block ends.

    Enter it before a lock under which an entry may be taped or served, or a miss reported.
    """
    if _postponed.notices is not None:
        yield
        return
    notices: list[Callable[[], None]] = []
    try:
        _postponed.notices = notices
        yield
    finally:
        _postponed.notices = None
        for notice in notices:
            notice()


class Observer:
    """Hears of each call of an episode. Add one to `episode.gate.observers`.

    Each method runs in the thread that made or finished the call. It hears of file findings, readings and stdin just
    after they are taped or served, when their locks are free.
    """

    def began(self, live: Live) -> None:
        """A call is about to run for real."""

    def finishing(self, live: Live, answer: Answer | None) -> None:
        """A real call has ended, and is about to be taped. Attachments may be added to `answer`."""

    def served(self, call: Call, served: Served) -> None:
        """An entry is about to answer a call."""

    def missed(self, diagnostic: MissDiagnostic) -> None:
        """A miss is about to be raised."""

    def forked(self) -> Callable[[], object] | None:
        """The episode is being forked. What this returns is called whenever a replay goes back to here on the tape."""
        return None

    def wound_up(self) -> None:
        """The episode or its process is ending, and its open streams are finished. It may be called twice."""


class Observers(list[Observer]):
    """An episode's observers, in the order in which they are told."""

    def notify(self, event: Event, *args: object) -> None:
        """Call this method of each observer: now, or at the end of this thread's `observers_postponed` block."""
        if (notices := _postponed.notices) is not None:
            notices.append(functools.partial(self.notify, event, *args))
            return
        for observer in self:
            getattr(observer, event)(*args)
