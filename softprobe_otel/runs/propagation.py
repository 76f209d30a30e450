"""How work that is sent to another process takes its episode along."""

from __future__ import annotations

import atexit
import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from softprobe_otel._util.real_os import os
from softprobe_otel._util.unobserved import unobserved
from softprobe_otel.episodes import context
from softprobe_otel.episodes.episode import Episode
from softprobe_otel.episodes.instrumentation import CARRIERS, instrumented
from softprobe_otel.errors import SoftprobeError
from softprobe_otel.runs.joined_process import admit, plan_in

T = TypeVar("T")

_joined: dict[str, Episode] = {}  # by their run's folder: the episodes that this process joined for its tasks
_left_behind = contextlib.ExitStack()  # the guard, while this process does work whose replay ended before it began
_tasks: list[WorkerContext] = []  # those in progress
employer = 0  # in a hand-made worker to which a job has brought an episode: its parent's process id


class EpisodeRef(Struct):
    """What a worker needs to join one episode."""

    folder: str
    episode_id: str
    is_closed: bool  # to the outside world, as a replay is
    holds_process: bool
    folders: dict[str, str]
    outer: EpisodeRef | None  # for an episode that tapes only evaluations, the one that takes all other calls


class WorkerContext(Struct):
    """The episodes that a worker's task may belong to. Empty: run live. More than one: ambiguous."""

    episodes: list[EpisodeRef]

    @classmethod
    def here(cls) -> WorkerContext:
        """Capture the episodes of the calling code."""
        return cls([episode.state(_ref_to) for episode in context.candidate_episodes()])

    def carrying(self, function: Callable[..., T]) -> Callable[..., T]:
        """Return a picklable callable that runs `function` in these episodes.

        They travel as JSON, since pickle looks up each class by name at both ends, for every task.
        """
        return functools.partial(_do_task, msgspec.json.encode(self), function)

    def join(self) -> context.PropagatedContext:
        """Join the episodes in this worker, and return the context to run the task in."""
        leave_ended_episodes()
        episodes = [episode for ref in self.episodes if (episode := _episode_at(ref))]
        if episodes:
            return context.PropagatedContext(episodes[0] if len(self.episodes) == 1 else None)
        if ended := next((ref for ref in self.episodes if ref.is_closed), None):
            _left_behind.enter_context(instrumented(["guard", *CARRIERS]))
            return context.PropagatedContext(None, replay_id=ended.episode_id)
        return context.PropagatedContext(context.OUTSIDE if context.running else None)


def _do_task(packed: bytes, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Run a task in the worker, inside the episodes that came with it."""
    sent = msgspec.json.decode(packed, type=WorkerContext)
    carried = sent.join()
    _tasks.append(sent)
    try:
        return carried.run(function, *args, **kwargs)
    finally:
        _tasks.pop()


class JoinOnUnpickle:
    """Puts a new Python in the episode of whoever made this, when it is unpickled there."""

    def __init__(self) -> None:
        self._packed = msgspec.json.encode(WorkerContext.here())

    def __reduce__(self) -> tuple[Any, ...]:
        return join_from, (self._packed,)

    def for_fork_server(self) -> str:
        """Return a statement that joins the episodes, to go before the fork server's own code."""
        return f"__import__({__name__!r}, fromlist=['*']).join_as_fork_server({self._packed!r})"


class JobWithContext:
    """A job on its way to a hand-made worker. Unpickled there, it is the job itself, and has brought its episode.

    A `relayed` one is first unpickled in a manager, and stays wrapped there.
    """

    def __init__(
        self, job: object, *, relayed: bool = False, sent: tuple[bytes, tuple[int, int]] | None = None
    ) -> None:
        self._job, self._is_relayed = job, relayed
        self._sent = sent or (msgspec.json.encode(WorkerContext.here()), (os.getpid(), employer))

    def __reduce__(self) -> tuple[Any, ...]:
        if self._is_relayed:
            return functools.partial(JobWithContext, sent=self._sent), (self._job,)
        return _take_job, (self._job, *self._sent)


def _take_job(job: T, packed: bytes, senders: tuple[int, int]) -> T:
    """Join the job's episode if it comes from this worker's parent, or from another worker of that parent."""
    global employer  # noqa: PLW0603
    import multiprocessing

    parent = getattr(multiprocessing.parent_process(), "pid", None)
    if parent and parent in senders and (employer or msgspec.json.decode(packed, type=WorkerContext).episodes):
        employer = parent
        join_from(packed)
    return job


def join_from(packed: bytes) -> None:
    """Join the episodes of an encoded `WorkerContext`, and make them current in this thread."""
    carried = msgspec.json.decode(packed, type=WorkerContext).join()
    context.scope.set(carried.within)
    context.owning_replay_id.set(carried.replay_id)


def join_as_fork_server(packed: bytes) -> None:
    """Join like `join_from`, and have each forked worker leave the episodes that have ended by then."""
    join_from(packed)
    os.register_at_fork(after_in_child=leave_ended_episodes)


def _ref_to(episode: Episode) -> EpisodeRef:
    around = episode.outer if episode.plan.evaluations_only else None
    outer = around.state(_ref_to) if isinstance(around, Episode) else None
    is_closed = episode.plan.is_isolated
    return EpisodeRef(episode.hand_on(), episode.episode_id, is_closed, episode.holds_process, episode.folders, outer)


def _known() -> dict[str, Episode]:
    return {episode.plan.folder: episode for episode in context.running} | _joined


def _episode_at(ref: EpisodeRef) -> Episode | None:
    if known := _known().get(ref.folder):
        return known
    # The scope is set anew, or the newcomer would be nested in whichever episode this worker started in.
    around = context.PropagatedContext(_episode_at(ref.outer) if ref.outer else None)
    try:
        plan = msgspec.structs.replace(plan_in(ref.folder), folders=ref.folders)
        episode = _joined[ref.folder] = around.run(admit, plan, holds_process=ref.holds_process)
    except (OSError, SoftprobeError) as error:
        # A pool starts its workers ahead of need, so one may arrive just as the run seals its journal or ends.
        if _has_ended(ref.folder) or (isinstance(error, FileNotFoundError) and not ref.is_closed):
            return None
        raise
    atexit.register(episode.wind_up)
    return episode


def leave_ended_episodes() -> None:
    """Stop the episodes whose runs are over, unless a task is in progress.

    A launcher's episode is never left: nothing that its program started may go live.
    """
    if _tasks:
        return
    context.owning_replay_id.set(None)
    _left_behind.close()
    for folder, episode in _known().items():
        if not episode.holds_process and _has_ended(folder):
            _joined.pop(folder, None)
            atexit.unregister(episode.wind_up)
            episode.stop()
            episode.run_state.close()


def _has_ended(folder: str) -> bool:
    with unobserved():
        return not os.path.exists(folder)
