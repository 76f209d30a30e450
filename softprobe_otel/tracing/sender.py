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
from softprobe_otel.tracing.settings import ExportSettings, logger
from softprobe_otel.tracing.spans import PendingSpan
from softprobe_otel.tracing.tape_archive import TapeArchive

T = TypeVar("T")

BATCH_BYTES = 2 << 20  # with one more piece, still well under gRPC's 4 MiB
BATCH_SPANS = 256
_FLUSH_TIMEOUT_S = 2.5
_FLUSH_TIMEOUT_PER_BATCH_S = 0.25  # a collector that keeps up is given the time to take everything
_WAITING_SPANS = 32_768
_WAITING_ARCHIVES = 256
_WAITING_BYTES = 1 << 30
_WARN_EVERY_NS = 60 * 10**9

_senders: list[Sender] = []


class Sender:
    """Sends spans to one destination from a background thread.

    Nothing here blocks the program or raises in it. What does not fit in the queue is dropped, with a warning.
    """

    def __init__(self, name: str, deliver: Callable[[Sequence[PendingSpan]], None], settings: ExportSettings) -> None:
        self._name = name
        self._deliver = deliver
        self._delay = settings.seconds("OTEL_BSP_SCHEDULE_DELAY", 1)
        self._capacity = settings.number("OTEL_BSP_MAX_QUEUE_SIZE", _WAITING_SPANS)
        self._batch_spans = min(settings.number("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", BATCH_SPANS), self._capacity)
        self.flush_timeout = settings.seconds("OTEL_BSP_EXPORT_TIMEOUT", _FLUSH_TIMEOUT_S)
        self.accepted = 0
        self._warned_ns: int | None = None
        self.renew_after_fork()
        renew_in_forked_children(self)
        _senders.append(self)

    def renew_after_fork(self) -> None:
        """Start with empty queues and no thread."""
        self._spans: deque[PendingSpan] = deque()
        self._archives: deque[TapeArchive] = deque()
        self._awaited: deque[threading.Event] = deque()
        self._wake = threading.Event()
        self._unstarted = [True]
        self._busy = False
        self.given_up = False

    @property
    def idle(self) -> bool:
        """Whether nothing is waiting or being sent."""
        return not (self._spans or self._archives or self._busy)

    def start(self) -> None:
        """Start the thread, once. Call it early: from Python 3.12 on, no thread can start while the program exits."""
        with contextlib.suppress(IndexError, RuntimeError):
            self._unstarted.pop()
            thread = threading.Thread(target=self._run, name="softprobe-otel-export", daemon=True)
            contextvars.Context().run(thread.start)  # in no episode, so that it keeps none alive
            atexit.register(_flush_at_exit, os.getpid())
            if multiprocessing := sys.modules.get("multiprocessing.util"):  # its children skip atexit
                multiprocessing.Finalize(None, _flush_at_exit, (os.getpid(),), exitpriority=-100)

    def add(self, pending: PendingSpan) -> None:
        """Queue a finished span."""
        if self._unstarted:
            self.start()
        if len(self._spans) >= self._capacity:
            self._warn("its queue is full, so spans are dropped")
            return
        self._spans.append(pending)
        if len(self._spans) == self._batch_spans:
            self._wake.set()

    def add_archive(self, archive: TapeArchive) -> None:
        """Queue a tape."""
        self.start()
        waiting = self._archives.copy()
        if len(waiting) < _WAITING_ARCHIVES and sum(other.size for other in waiting) < _WAITING_BYTES:
            self._archives.append(archive)
        else:
            archive.close()
            self._warn("its queue is full, so payloads are dropped")

    def request_flush(self) -> threading.Event:
        """Send what is waiting now. The event is set when that is done."""
        done = threading.Event()
        self._awaited.append(done)
        self._wake.set()
        return done

    def wake(self) -> None:
        """Have the thread send what is waiting, without waiting for it."""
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
                    self._warn(f"payloads could not be read back: {error}")
                self._busy = False
                for done in awaited:
                    done.set()

    def _waiting(self) -> Iterator[tuple[PendingSpan, int]]:
        yield from ((pending, 0) for pending in _drained(self._spans))
        for archive in _drained(self._archives):
            yield from archive.pieces()

    def _batches(self, waiting: Iterable[tuple[PendingSpan, int]]) -> Iterator[list[PendingSpan]]:
        batch, size = list[PendingSpan](), 0
        for pending, weight in waiting:
            batch.append(pending)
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
            self._warn(f"spans were lost: {error}")
        else:
            self.accepted += 1
            self.given_up = False

    def _warn(self, problem: str) -> None:
        now = steady_ns()
        if self._warned_ns is None or now - self._warned_ns > _WARN_EVERY_NS:
            self._warned_ns = now
            with unobserved():
                logger.warning("softprobe-otel: export to %s: %s", self._name, problem)

    def give_up(self) -> None:
        """Warn that a flush timed out, and do not wait for this destination again at exit."""
        self.given_up = True
        self._warn("it is not answering in time, so some spans were not sent")


def _drained(queue: deque[T]) -> Iterator[T]:
    """Pop only what is queued now, so that a steady flow of one kind cannot starve the rest."""
    return (queue.popleft() for _ in range(len(queue)))


def flush_all(timeout: float | None = None, *, exiting: bool = False) -> bool:
    """Wait for every sender's queue to empty. Returns whether all did in time.

    All destinations share one wait. A process that is `exiting` does not wait twice for the same one.
    """
    began = steady_ns()
    busy = [sender for sender in _senders if not sender.idle and not (exiting and sender.given_up)]
    sent = True
    for sender, accepted, done in [(sender, sender.accepted, sender.request_flush()) for sender in busy]:
        while not done.is_set():
            earned = sender.flush_timeout + (sender.accepted - accepted) * _FLUSH_TIMEOUT_PER_BATCH_S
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
