"""Names for threads, tasks, pool jobs and processes that are the same in every run, however they are scheduled.

A strand is named for the one that started it, what it runs, and how many like it that one had started before.
"""

from __future__ import annotations

import hashlib
import itertools
import sys
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from softprobe_otel._util.stack import callers, module_of
from softprobe_otel._util.waiting import has_green_threads, running_loop, trio_task
from softprobe_otel.episodes import context

if TYPE_CHECKING:
    from softprobe_otel.episodes.calls import Call
    from softprobe_otel.episodes.episode import Episode

STRAND_ATTRIBUTE = "_softprobe_strand"  # of a thread, a process or a greenlet
_LOOPS = ("asyncio.events", "asyncio.runners", "uvloop")  # the last frame before a callback's


class TaskIdentity:
    """A strand: one thread, task, greenlet or pool job, with its sequences of readings."""

    __slots__ = ("_started", "name", "run", "sequences")

    def __init__(self, run: str, name: str = "") -> None:
        self.run = run  # the folder of the run that it belongs to, which every process knows it by
        self.name = name
        self.sequences: dict[Any, Any] = {}
        self._started: dict[str, itertools.count[int]] = {}

    def branch(self, label: str) -> TaskIdentity:
        """Return the strand of the next work with this label that this strand starts."""
        number = next(self._started.setdefault(label, itertools.count()))
        name = hashlib.blake2s(f"{self.name} {label} {number}".encode(errors="replace"), digest_size=6).hexdigest()
        return TaskIdentity(self.run, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return TaskIdentity, (self.run, self.name)


class _OfThread(threading.local):
    _softprobe_strand: TaskIdentity | None = None


# Not a context variable: libraries run their work in contexts that they copied elsewhere.
_thread = _OfThread()
strand_of_task: weakref.WeakKeyDictionary[Any, TaskIdentity] = weakref.WeakKeyDictionary()


def owning_episode() -> Episode | None:
    """Return the current episode, or None where several are running and none owns this thread."""
    if len(context.running) != 1 and context.open_scope() is None:
        return None
    return context.current_episode()


def root_strand(episode: Episode) -> TaskIdentity:
    """Return the strand of the work that no other strand started."""
    return episode.state(_new_root)


def _new_root(episode: Episode) -> TaskIdentity:
    return TaskIdentity(episode.plan.folder)


def _task() -> Any:
    if (loop := running_loop()) is None:
        return trio_task()
    return sys.modules["asyncio"].current_task(loop) or _task_called_back_about(sys.modules["_asyncio"].Task)


def _thread_or_greenlet() -> Any:
    """What holds the strand outside any task."""
    if "greenlet" in sys.modules and has_green_threads():
        greenlet = sys.modules["greenlet"].getcurrent()
        if hasattr(greenlet, STRAND_ATTRIBUTE):
            return greenlet
    return _thread


def _task_called_back_about(kind: type) -> Any:
    """Done callbacks run in the order in which tasks end, so each counts as part of its task."""
    *_, frame = itertools.takewhile(lambda frame: module_of(frame) not in _LOOPS, callers())
    code = frame.f_code
    arguments = map(frame.f_locals.get, code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    return next((task for task in arguments if issubclass(type(task), kind) and task in strand_of_task), None)


def current_strand(episode: Episode) -> TaskIdentity:
    """Return the strand of the calling task, greenlet or thread."""
    task = _task()
    strand = (task is not None and strand_of_task.get(task)) or _thread_or_greenlet()._softprobe_strand
    return strand if strand is not None and strand.run == episode.plan.folder else root_strand(episode)


def strand_of(call: Call, episode: Episode) -> str:
    """Return the name of the strand that makes a call, and keep it on the call. Ask during the call."""
    if call.strand is None:
        call.strand = current_strand(episode).name
    return call.strand


def branch_strand(label: str) -> TaskIdentity | None:
    """Return a strand for work that is being started here, or None outside an episode.

    What a live call starts gets none, since a replay will not start it.
    """
    episode = owning_episode()
    return None if episode is None else current_strand(episode).branch(label)


def continue_in_strand(strand: TaskIdentity) -> None:
    """Give the calling task, greenlet or thread this strand from now on."""
    if (task := _task()) is None:
        _thread_or_greenlet()._softprobe_strand = strand
    else:
        strand_of_task[task] = strand


def run_in_strand(strand: TaskIdentity, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function in a strand."""
    holder = _thread_or_greenlet()
    outer, holder._softprobe_strand = holder._softprobe_strand, strand
    try:
        return function(*args, **kwargs)
    finally:
        holder._softprobe_strand = outer
