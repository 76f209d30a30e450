"""How work that is sent to another process takes its episode along."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from softprobe_otel._util.unobserved import unobserved
from softprobe_otel.episodes import context
from softprobe_otel.episodes.episode import Episode
from softprobe_otel.episodes.instrumentation import CARRIERS, instrumented
from softprobe_otel.errors import SoftprobeError
from softprobe_otel.runs.joined_process import admit, plan_in

T = TypeVar("T")

_guests: dict[str, Episode] = {}  # by their run's folder: the episodes that tickets brought to this process
_left_behind = contextlib.ExitStack()  # the guard, while this process does work whose replay ended before it began
_tasks: list[WorkerContext] = []  # those in progress
is_on_call = False  # whether this is a hand-made worker, to which a job has brought an episode


class EpisodeRef(Struct):
    """What a worker needs to join one episode."""

    folder: str
    episode_id: str
    is_closed: bool  # to the outside world, as a replay is
    holds_process: bool
    folders: dict[str, str]
    outer: EpisodeRef | None  # for an episode that tapes only evaluations, the one that takes all other calls


class WorkerContext(Struct):
    """No seat stands for work that no episode handles, such as a tool's. Several mean that it cannot be told which."""

    seats: list[EpisodeRef]

    @classmethod
    def here(cls) -> WorkerContext:
        return cls([episode.state(_seat_in) for episode in context.candidate_episodes()])

    def carrying(self, function: Callable[..., T]) -> Callable[..., T]:
        """As JSON, since pickle looks up each class by name at both ends, for every task."""
        return functools.partial(_do_task, msgspec.json.encode(self), function)

    def take_seats(self) -> context.PropagatedContext:
        leave_ended_episodes()
        episodes = [episode for seat in self.seats if (episode := _episode_at(seat))]
        if episodes:
            return context.PropagatedContext(episodes[0] if len(self.seats) == 1 else None)
        if ended := next((seat for seat in self.seats if seat.is_closed), None):
            _left_behind.enter_context(instrumented(["guard", *CARRIERS]))
            return context.PropagatedContext(None, errand_of=ended.episode_id)
        return context.PropagatedContext(context.OUTSIDE if context.running else None)


def _do_task(packed: bytes, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """In the worker."""
    ticket = msgspec.json.decode(packed, type=WorkerContext)
    carried = ticket.take_seats()
    _tasks.append(ticket)
    try:
        return carried.run(function, *args, **kwargs)
    finally:
        _tasks.pop()


class JoinOnUnpickle:
    """Puts a new Python in the episode of whoever made this, when it is unpickled there."""

    def __init__(self) -> None:
        self._ticket = msgspec.json.encode(WorkerContext.here())

    def __reduce__(self) -> tuple[Any, ...]:
        return arrive, (self._ticket,)

    def for_fork_server(self) -> str:
        """A statement to go before the server's own."""
        return f"__import__({__name__!r}, fromlist=['*']).arrive_as_fork_server({self._ticket!r})"


class JobWithContext:
    """A job on its way to a hand-made worker. Unpickled there, it is the job itself, and has brought its episode."""

    def __init__(self, job: object) -> None:
        self._content = job, msgspec.json.encode(WorkerContext.here()), os.getpid()

    def __reduce__(self) -> tuple[Any, ...]:
        return _take_job, self._content


def _take_job(job: T, ticket: bytes, sender: int) -> T:
    global is_on_call  # noqa: PLW0603
    import multiprocessing

    parent = multiprocessing.parent_process()
    if parent and parent.pid == sender and (is_on_call or msgspec.json.decode(ticket, type=WorkerContext).seats):
        is_on_call = True
        arrive(ticket)
    return job


def arrive(ticket: bytes) -> None:
    carried = msgspec.json.decode(ticket, type=WorkerContext).take_seats()
    context.scope.set(carried.within)
    context.owning_replay_id.set(carried.errand_of)


def arrive_as_fork_server(ticket: bytes) -> None:
    """It outlives the episode, and a worker that is asked for after the last one brings no ticket."""
    arrive(ticket)
    os.register_at_fork(after_in_child=leave_ended_episodes)


def _seat_in(episode: Episode) -> EpisodeRef:
    around = episode.outer if episode.plan.evaluations_only else None
    outer = around.state(_seat_in) if isinstance(around, Episode) else None
    is_closed = episode.plan.is_isolated
    return EpisodeRef(episode.hand_on(), episode.episode_id, is_closed, episode.holds_process, episode.folders, outer)


def _known() -> dict[str, Episode]:
    return {episode.plan.folder: episode for episode in context.running} | _guests


def _episode_at(seat: EpisodeRef) -> Episode | None:
    if known := _known().get(seat.folder):
        return known
    # The scope is set anew, or the newcomer would be nested in whichever episode this worker started in.
    around = context.PropagatedContext(_episode_at(seat.outer) if seat.outer else None)
    try:
        plan = msgspec.structs.replace(plan_in(seat.folder), folders=seat.folders)
        episode = _guests[seat.folder] = around.run(admit, plan, holds_process=seat.holds_process)
    except (OSError, SoftprobeError) as error:
        # A pool starts its workers ahead of need, so one may arrive just as the run seals its journal or ends.
        if _has_ended(seat.folder) or (isinstance(error, FileNotFoundError) and not seat.is_closed):
            return None
        raise
    atexit.register(episode.wind_up)
    return episode


def leave_ended_episodes() -> None:
    """Between tasks. A launcher's episode is never left: nothing that its program started may go live."""
    if _tasks:
        return
    context.owning_replay_id.set(None)
    _left_behind.close()
    for folder, episode in _known().items():
        if not episode.holds_process and _has_ended(folder):
            _guests.pop(folder, None)
            atexit.unregister(episode.wind_up)
            episode.stop()
            episode.run_state.close()


def _has_ended(folder: str) -> bool:
    with unobserved():
        return not os.path.exists(folder)
