"""Tapes the entries that stand for no call of the program: file findings, readings and stretches of stdin."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from softprobe_otel._util.clock import steady_ns
from softprobe_otel._util.forks import renew_in_forked_children
from softprobe_otel._util.locks import ForkSafeLock, LockRank
from softprobe_otel._util.unobserved import unobserved
from softprobe_otel.episodes.observer import Observer, observers_postponed

if TYPE_CHECKING:
    from softprobe_otel.episodes.calls import Answer, Call
    from softprobe_otel.episodes.episode import Episode
    from softprobe_otel.episodes.turns import Live


class OwnEntries(Observer):
    """Writes such entries in order, each before any call that may depend on it. Get it with `of`."""

    def __init__(self, episode: Episode) -> None:
        self._gate = episode.gate
        self._lock = ForkSafeLock(LockRank.OWN_ENTRIES)
        self._buffers: list[Callable[[Call], None]] = []
        self.renew_after_fork()
        renew_in_forked_children(self)

    def renew_after_fork(self) -> None:
        """Forget what the parent's threads were writing."""
        self.writers = 0
        self._taped: dict[int, Call] = {}  # by id: those whose observers are still to be told

    @classmethod
    def of(cls, episode: Episode) -> OwnEntries:
        """Return the episode's one instance, which observes its calls."""
        own = episode.state(cls)
        with own._lock:
            if own not in episode.gate.observers:
                episode.gate.observers.append(own)
        return own

    def add_buffer(self, flush_before: Callable[[Call], None]) -> None:
        """Have `flush_before` called with each call that is about to be taped."""
        self._buffers.append(flush_before)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Shut out other threads while a buffer is emptied and taped. `writers` is above zero meanwhile."""
        with unobserved(), observers_postponed(), self._lock:
            self.writers += 1
            try:
                yield
            finally:
                self.writers -= 1

    def tape(self, call: Call, answer: Answer, started_ns: int | None = None) -> None:
        """Write an entry now, after what the buffers hold. Observers hear of it once the caller's locks are free."""
        started_ns = started_ns or steady_ns()  # a sealed tape is sorted by start
        self._flush_before(call)
        self._taped[id(call)] = call
        self._gate.record(call, answer, started_ns=started_ns)

    def finishing(self, live: Live, answer: Answer | None) -> None:
        """Empty the buffers before a call of the program is taped."""
        if not self._taped or self._taped.pop(id(live.call), None) is None:
            self._flush_before(live.call)

    def _flush_before(self, call: Call) -> None:
        for flush_before in self._buffers:
            flush_before(call)
