"""Which episode a call belongs to."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from softprobe_otel._util.unobserved import is_unobserved, unobserved, unobserved_flag
from softprobe_otel.diagnostics import MissDiagnostic, unsupported
from softprobe_otel.episodes.call_site import call_site
from softprobe_otel.errors import ReplayMissError, UsageError

if TYPE_CHECKING:
    from softprobe_otel.episodes.episode import Episode
    from softprobe_otel.tape.format import Category

T = TypeVar("T")


class Scope(Protocol):
    """An episode, or a call that is running for real inside one."""

    is_open: bool

    @property
    def episode(self) -> Episode:
        """The episode itself, or the one that the call belongs to."""

    @property
    def outer(self) -> Scope | None:
        """The scope that this one was opened in, if any."""


class _Outside:
    """The scope of a worker's task that belongs to none of the episodes running in that worker."""

    is_open = True
    episode: Any = None
    outer = None


class SideBySide:
    """The scope of code that has opened several episodes, none inside another. It stands for the last that is open."""

    is_open = False  # so that `open_scope` looks into it

    def __init__(self, members: list[Episode], outer: Scope | None) -> None:
        self._members, self.outer = members, outer

    @property
    def episode(self) -> Any:
        """The newest episode that is still open, or else the newest."""
        return (self.open_members() or self._members)[-1]

    def open_members(self) -> list[Episode]:
        """Return the episodes that have not ended."""
        return [episode for episode in self._members if episode.is_open]


OUTSIDE: Scope = _Outside()
scope: ContextVar[Scope | None] = ContextVar("softprobe_scope", default=None)
# The replay that this work may not outlive.
owning_replay_id: ContextVar[str | None] = ContextVar("softprobe_owning_replay", default=None)
running: list[Episode] = []  # this process's episodes that have a tape, oldest first


def open_scope() -> Scope | None:
    """Return the innermost scope that is still open. A task or thread may outlive the one that started it.

    It is None outside every episode, and where several are open side by side.
    """
    current = _innermost_scope()
    return None if isinstance(current, SideBySide) else current


def _innermost_scope() -> Scope | None:
    current = scope.get()
    while current is not None and not current.is_open:
        if isinstance(current, SideBySide) and (members := current.open_members()):
            return current if members[1:] else members[0]
        current = current.outer
    return current


@contextlib.contextmanager
def activated(episode: Episode) -> Iterator[None]:
    """Make `episode` the one that handles the calls inside. Raises UsageError if it has ended."""
    if not episode.is_open:
        raise UsageError(f"the episode {episode.episode_id} has ended, so it cannot be given calls")
    outer, outer_replay = scope.get(), owning_replay_id.get()
    scope.set(episode)
    owning_replay_id.set(episode.episode_id if episode.plan.is_isolated else None)
    try:
        yield
    finally:
        scope.set(outer)
        owning_replay_id.set(outer_replay)


def current_episode(category: Category | None = None) -> Episode | None:
    """Return the episode that must handle a call made here, or None if the call is to be left alone.

    That is so outside any episode, and beneath a call that an outer wrapper already owns.
    An episode that tapes only evaluations is passed over, unless that is the `category`.
    """
    if is_unobserved():
        return None
    current = scope.get()
    if current is None or not current.is_open:
        current = open_scope()
    if current is None:
        if running:
            current = _episode_of_unscoped_work()
        elif (ended := owning_replay_id.get()) is not None:
            raise outlived_error(ended)
    while current is not None and current is not OUTSIDE:
        episode = current.episode
        if current.is_open and episode.accepts(category):
            return episode if episode is current else None
        current = current.outer
    return None


def candidate_episodes() -> list[Episode]:
    """Return the episodes that a call made here may belong to: several, for a thread that none started."""
    if is_unobserved():
        return []
    current = _innermost_scope()
    if current is None:
        return _innermost()
    if isinstance(current, SideBySide):
        return current.open_members()
    return [current.episode] if current.episode is current else []


def _innermost() -> list[Episode]:
    episodes = list(running)
    if len(episodes) > 1:
        around = {episode.outer.episode for episode in episodes if episode.outer is not None}
        return [episode for episode in episodes if episode not in around]
    return episodes


def _episode_of_unscoped_work() -> Episode | None:
    """Return the only running episode, for a thread or task that none started. Several are a miss."""
    if isinstance(group := _innermost_scope(), SideBySide):
        _refuse_ambiguous(group.open_members())
        return None
    candidates = _innermost()
    if len(candidates) == 1:
        return candidates[0]
    diagnostic = _refusal(
        "a call from a thread or task that is in no episode",
        f"{len(candidates)} episodes are running, and it cannot be told which one this call belongs to",
        ["start the thread or task inside its episode", "run its work inside `with episode.activate():`"],
    )
    with unobserved():
        if errors := [episode.report.record_miss(diagnostic) for episode in list(running) if episode.mode == "replay"]:
            raise errors[0]
        for episode in candidates:
            episode.gate.touch(diagnostic.category, diagnostic.operation, "unsupported", diagnostic.call_site)
    return None


def _refuse_ambiguous(episodes: list[Episode]) -> None:
    """Fail each of the episodes. Only a replay raises, since recording never disturbs the program."""
    diagnostic = _refusal(
        "a call beside several episodes",
        f"{len(episodes)} episodes are open side by side, and it cannot be told which one this call belongs to",
        ["make the call inside `with episode.activate():`"],
    )
    errors = []
    with unobserved():
        for episode in episodes:
            if episode.mode == "replay":
                errors.append(episode.report.record_miss(diagnostic, always_fails=True))
            else:
                episode.fail(f"{diagnostic.call_site}: {diagnostic.detail}; {diagnostic.remedies[0]}")
    if errors:
        raise errors[0]


def outlived_error(episode_id: str, attempt: str = "go live") -> ReplayMissError:
    """Return the error for work that a replay did not wait for. The run is over, so it cannot fail any more."""
    detail = f"the replay of {episode_id} has ended, and the work that it started may not {attempt}"
    remedies = [
        "wait for the thread, task or job before leaving the episode",
        "start it before the episode, if it is to serve later work too",
    ]
    return ReplayMissError(_refusal("work that outlived its episode", detail, remedies))


def _refusal(operation: str, detail: str, remedies: list[str]) -> MissDiagnostic:
    return unsupported("UNKNOWN", operation, call_site(), detail=detail, remedies=remedies)


class PropagatedContext(NamedTuple):
    """Our context variables, for another thread. Copying the whole context would change what the program sees."""

    within: Scope | None
    is_ours: bool = False
    replay_id: str | None = None

    @classmethod
    def here(cls, *, ends_with_replay: bool) -> PropagatedContext:
        """Capture the context. With `ends_with_replay`, the work's calls are refused once the replay has ended."""
        current = open_scope()
        episode = current.episode if ends_with_replay and current is not None and current.episode is current else None
        is_replay = episode is not None and episode.plan.is_isolated
        return cls(_innermost_scope(), is_unobserved(), episode.episode_id if episode and is_replay else None)

    @classmethod
    def for_service(cls) -> PropagatedContext:
        """Capture the context for a daemon thread, which is bound only as a task started here would be."""
        return cls(_innermost_scope(), is_unobserved(), owning_replay_id.get())

    def run(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Call `function` with the captured context, and return its result."""
        tokens = scope.set(self.within), unobserved_flag.set(self.is_ours), owning_replay_id.set(self.replay_id)
        try:
            return function(*args, **kwargs)
        finally:
            scope.reset(tokens[0])
            unobserved_flag.reset(tokens[1])
            owning_replay_id.reset(tokens[2])


def get_episode_context() -> Episode:
    """Return the running episode, also from inside a tool. Raises UsageError if there is none."""
    current = open_scope()
    episode = current.episode if current is not None else _episode_of_unscoped_work() if running else None
    if episode is None:
        raise UsageError("no episode is running here; use `with softprobe_otel.episode(...)`, or a launcher")
    return episode
