"""Serves an evaluation tape's records in the order in which they were asked for.

Threads, tasks and processes race, and never twice alike. So one that comes early waits for its turn, where a program
that asks one thing after another fails at once.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import msgspec

from softprobe_otel._util.clock import steady_ns
from softprobe_otel.diagnostics import NearEntry, Reason
from softprobe_otel.episodes.calls import Call
from softprobe_otel.episodes.turns import Served
from softprobe_otel.errors import ReplayMissError
from softprobe_otel.matching.difference import differences
from softprobe_otel.shared_state.run_state import Missed
from softprobe_otel.tape.format import Entry

if TYPE_CHECKING:
    from softprobe_otel.episodes.episode import Episode

TURN_TIMEOUT_S = 10.0
_POLL_S = 0.002
_PARTS = {"contract": "contract", "site_id": "site", "state": "state", "questions": "question", "policy": "policy"}
_RECORD_AGAIN = "remove the evaluation tape, and the next run records it again"


class Order:
    """Enforces the recorded order of an evaluation tape's records."""

    def __init__(self, episode: Episode) -> None:
        self._episode = episode
        self._ahead: dict[object, int] = {}  # task or thread: the last record that it took before its turn
        self._tasks_race = False  # kept, since counting the tasks for each of them would take quadratic time

    def head(self) -> dict[str, int] | None:
        """Return the response head to record: the process id, unless the caller may be racing with others."""
        processes, task = sys.modules.get("multiprocessing"), _task()
        self._tasks_race = self._tasks_race or (task is not None and _has_other_tasks(task))
        racing = (
            threading.current_thread() is not threading.main_thread()
            or (processes is not None and processes.parent_process() is not None)
            or (task is not None and self._tasks_race)
        )
        return None if racing else {"asked_by": os.getpid()}

    def take(self, call: Call) -> tuple[Served, Iterator[float] | None]:
        """Return a call's record and, if the call is early, the seconds to sleep. Either may raise a miss."""
        episode, gate = self._episode, self._episode.gate
        served = gate.serve(call)
        due = self._due()
        if served is None:
            raise self._miss(call, due, "differs" if due else "never recorded")
        sequence = served.entry.sequence
        if self._ahead and self._ahead.get(_caller_id(), 0) > sequence:
            raise self._miss(call, episode.tape.entries[self._ahead[_caller_id()] - 1], "out of order")
        if due is None or due.sequence > sequence:
            return served, None
        if (caller := served.head().get("asked_by")) and caller == Served(episode, due).head().get("asked_by"):
            raise self._miss(call, due, "out of order")
        if len(gate.recorded(call)) > 1:
            return served, None  # which of two equal records was this caller's cannot be told, nor so its turn
        self._ahead[_caller_id()] = sequence
        return served, self._pauses(call, sequence, _caller_id())

    def _due(self) -> Entry | None:
        entries, index = self._episode.tape.entries, self._episode.run_state.first_unused()
        return entries[index] if index < len(entries) else None

    def _pauses(self, call: Call, sequence: int, caller: object) -> Iterator[float]:
        awaited, deadline = None, 0.0
        try:
            while (due := self._due()) is not None and due.sequence < sequence:
                if due is not awaited:
                    awaited, deadline = due, steady_ns() / 1e9 + self._timeout_for(due)
                has_failed = any(isinstance(event, Missed) for event in self._episode.run_state.events())
                if has_failed or steady_ns() / 1e9 > deadline:
                    raise self._miss(call, due, "out of order")
                yield _POLL_S
        finally:
            if self._ahead.get(caller) == sequence:
                del self._ahead[caller]

    def _timeout_for(self, due: Entry) -> float:
        """Return the seconds to wait for `due`. They include the recorded gap before it, which may be live work."""
        before = self._episode.tape.entries[due.sequence - 2].start_us if due.sequence > 1 else 0
        return TURN_TIMEOUT_S + (due.start_us - before) / 1e6

    def _miss(self, call: Call, due: Entry | None, reason: Reason) -> ReplayMissError:
        gate, tape = self._episode.gate, self._episode.tape
        reason = "already used" if reason != "out of order" and gate.recorded(call) else reason
        detail, nearest = "the tape has no record left for it", []
        if due is not None:
            canonical = gate.canonical(call)
            recorded, actual = (
                msgspec.json.decode(self._episode.keys.matched_part(data))
                for data in (tape.canonical_request(due), canonical)
            )
            found = list(differences(recorded, actual))
            fields = {
                difference.field.removeprefix("json:").partition(".")[0].partition("[")[0] for difference in found
            }
            parts = " and ".join(word for field, word in _PARTS.items() if field in fields) or "request"
            detail = f"record {due.sequence} was due, which has a different {parts}"
            nearest = [NearEntry(due.sequence, due.operation, due.call_site, False, found[:50])]
        return gate.refuse(call, reason, detail, [_RECORD_AGAIN], nearest=nearest)


def _task() -> Any:
    for name in ("asyncio", "trio.lowlevel"):
        if library := sys.modules.get(name):
            with contextlib.suppress(RuntimeError):
                return library.current_task()
    return None


def _has_other_tasks(task: Any) -> bool:
    asyncio = sys.modules.get("asyncio")
    return asyncio is None or not isinstance(task, asyncio.Task) or len(asyncio.all_tasks()) > 1


def _caller_id() -> object:
    return _task() or (os.getpid(), threading.get_ident())
