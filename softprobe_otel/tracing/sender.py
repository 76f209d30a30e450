"""The queue and the thread between the program and one destination.

The SDK's batch processor counts spans and not bytes, and its flush has no deadline.
"""

from __future__ import annotations

import atexit
import contextlib
import contextvars
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from softprobe_otel._util.clock import steady_ns
from softprobe_otel._util.forks import renew_in_forked_children
from softprobe_otel._util.unobserved import unobserved
from softprobe_otel.tracing.parcel import TapeArchive
from softprobe_otel.tracing.settings import Settings, logger
from softprobe_otel.tracing.spans import PendingSpan

T = TypeVar("T")

BATCH_BYTES = 2 << 20  # with one more piece, still well under gRPC's 4 MiB
BATCH_SPANS = 256
_PATIENCE_S = 2.5
_PATIENCE_PER_BATCH_S = 0.25  # a collector that keeps up is given the time to take everything
_WAITING_SPANS = 32_768
_WAITING_PARCELS = 256
_WAITING_BYTES = 1 << 30
_COMPLAIN_EVERY_NS = 60 * 10**9

_senders: list[Sender] = []


class Sender:
    """Nothing here blocks the program or raises in it. What does not fit in the queue is dropped, with a warning."""

    def __init__(self, name: str, deliver: Callable[[Sequence[PendingSpan]], None], settings: Settings) -> None:
        self._name = name
        self._deliver = deliver
        self._delay = settings.seconds("OTEL_BSP_SCHEDULE_DELAY", 1)
        self._capacity = settings.number("OTEL_BSP_MAX_QUEUE_SIZE", _WAITING_SPANS)
        self._batch_spans = min(settings.number("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", BATCH_SPANS), self._capacity)
        self.patience = settings.seconds("OTEL_BSP_EXPORT_TIMEOUT", _PATIENCE_S)
        self.accepted = 0
        self._complained_ns: int | None = None
        self.renew_after_fork()
        renew_in_forked_children(self)
        _senders.append(self)

    def renew_after_fork(self) -> None:
        self._spans: deque[PendingSpan] = deque()
        self._parcels: deque[TapeArchive] = deque()
        self._awaited: deque[threading.Event] = deque()
        self._wake = threading.Event()
        self._unstarted = [True]
        self._busy = False
        self.given_up = False

    @property
    def idle(self) -> bool:
        return not (self._spans or self._parcels or self._busy)

    def start(self) -> None:
        """Call it early: from Python 3.12 on, no thread can start once the program has begun to exit."""
        with contextlib.suppress(IndexError, RuntimeError):
            self._unstarted.pop()
            thread = threading.Thread(target=self._run, name="softprobe-otel-export", daemon=True)
            contextvars.Context().run(thread.start)  # in no episode, so that it keeps none alive
            atexit.register(_flush_at_exit, os.getpid())
            if multiprocessing := sys.modules.get("multiprocessing.util"):  # its children skip atexit
                multiprocessing.Finalize(None, _flush_at_exit, (os.getpid(),), exitpriority=-100)

    def add(self, draft: PendingSpan) -> None:
        if self._unstarted:
            self.start()
        if len(self._spans) >= self._capacity:
            self._complain("its queue is full, so spans are dropped")
            return
        self._spans.append(draft)
        if len(self._spans) == self._batch_spans:
            self._wake.set()

    def add_parcel(self, parcel: TapeArchive) -> None:
        self.start()
        waiting = self._parcels.copy()
        if len(waiting) < _WAITING_PARCELS and sum(other.size for other in waiting) < _WAITING_BYTES:
            self._parcels.append(parcel)
        else:
            parcel.close()
            self._complain("its queue is full, so payloads are dropped")

    def hurry(self) -> threading.Event:
        """Send what is waiting now. The event is set when that is done."""
        done = threading.Event()
        self._awaited.append(done)
        self._wake.set()
        return done

    def wake(self) -> None:
        self._wake.set()

    def _run(self) -> None:
        with unobserved():
            while True:
                self._wake.wait(self._delay)
                self._wake.clear()
                self._busy = True
                awaited = list(_drained(self._awaited))
                try:
                    for batch in self._batches(self._waiting()):
                        self._send(batch)
                except OSError as error:
                    self._complain(f"payloads could not be read back: {error}")
                self._busy = False
                for done in awaited:
                    done.set()

    def _waiting(self) -> Iterator[tuple[PendingSpan, int]]:
        yield from ((draft, 0) for draft in _drained(self._spans))
        for parcel in _drained(self._parcels):
            yield from parcel.pieces()

    def _batches(self, waiting: Iterable[tuple[PendingSpan, int]]) -> Iterator[list[PendingSpan]]:
        batch, size = list[PendingSpan](), 0
        for draft, weight in waiting:
            batch.append(draft)
            size += weight
            if len(batch) >= self._batch_spans or size >= BATCH_BYTES:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def _send(self, batch: list[PendingSpan]) -> None:
        try:
            self._deliver(batch)
        except Exception as error:
            self._complain(f"spans were lost: {error}")
        else:
            self.accepted += 1
            self.given_up = False

    def _complain(self, problem: str) -> None:
        now = steady_ns()
        if self._complained_ns is None or now - self._complained_ns > _COMPLAIN_EVERY_NS:
            self._complained_ns = now
            with unobserved():
                logger.warning("softprobe-otel: export to %s: %s", self._name, problem)

    def give_up(self) -> None:
        self.given_up = True
        self._complain("it is not answering in time, so some spans were not sent")


def _drained(queue: deque[T]) -> Iterator[T]:
    """Only what is there now, so that a steady flow of one kind cannot starve the rest."""
    return (queue.popleft() for _ in range(len(queue)))


def flush_all(timeout: float | None = None, *, exiting: bool = False) -> bool:
    """All destinations share one wait. A process that is `exiting` does not wait twice for the same one."""
    began = steady_ns()
    busy = [sender for sender in _senders if not sender.idle and not (exiting and sender.given_up)]
    sent = True
    for sender, accepted, done in [(sender, sender.accepted, sender.hurry()) for sender in busy]:
        while not done.is_set():
            earned = sender.patience + (sender.accepted - accepted) * _PATIENCE_PER_BATCH_S
            left = (earned if timeout is None else timeout) - (steady_ns() - began) / 1e9
            if left <= 0:
                sent = False
                if timeout is None:
                    sender.give_up()
                break
            done.wait(left)
    return sent


def _flush_at_exit(pid: int) -> None:
    if pid == os.getpid():
        flush_all(exiting=True)
