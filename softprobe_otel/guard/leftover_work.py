"""Keeps the guard's patches on while a thread, job or task that a replay started is still running.

The audit hook alone would refuse such work only new connections and processes, and only those that Python makes.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from softprobe_otel._util.unobserved import unobserved
from softprobe_otel.episodes.episode import Episode
from softprobe_otel.episodes.instrumentation import instrumented

_KEPT_ON = ("guard", "threads")

_unfinished: weakref.WeakSet[Any] = weakref.WeakSet()
_holds: list[contextlib.ExitStack] = []


def work_started(work: object) -> None:
    """Note a thread, future or task that may not go live once its replay has ended."""
    _unfinished.add(work)


def work_ended(work: object) -> None:
    """Forget a piece of work. After the last, the patches that were kept on for it come off."""
    _unfinished.discard(work)
    if not _unfinished:
        with contextlib.suppress(IndexError), unobserved():
            while True:
                _holds.pop().close()


@contextlib.contextmanager
def guarding_leftover_work(episode: Episode) -> Iterator[None]:
    """Enter this for an episode. If a replay ends before its work does, the patches stay on until that has ended."""
    plan = episode.plan
    is_guarded = plan.instrument is None or set(plan.instrument).issuperset(_KEPT_ON)
    if episode.holds_process or not plan.is_isolated or not is_guarded:
        yield
        return
    older = weakref.WeakSet(_tasks())
    try:
        yield
    finally:
        for task in _tasks():
            if task not in older:
                work_started(task)
                task.add_done_callback(work_ended)
        if _unfinished and not _holds:
            hold = contextlib.ExitStack()
            hold.enter_context(instrumented(_KEPT_ON))
            _holds.append(hold)
        work_ended(episode)  # the work may have ended meanwhile


def _tasks() -> set[Any]:
    with contextlib.suppress(KeyError, RuntimeError):  # no event loop is running
        return set(sys.modules["asyncio"].all_tasks())
    return set()
