"""Which episode a call belongs to."""

from __future__ import annotations

from collections.abc import Callable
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
    def episode(self) -> Episode: ...

    @property
    def outer(self) -> Scope | None: ...


class _Outside:
    """The scope of a worker process whose work is no episode's to tape or serve, though it has some running."""

    is_open = True
    episode: Any = None
    outer = None


OUTSIDE: Scope = _Outside()
scope: ContextVar[Scope | None] = ContextVar("softprobe_scope", default=None)
owning_replay_id: ContextVar[str | None] = ContextVar(
    "softprobe_errand", default=None
)  # the replay this work may not outlive
running: list[Episode] = []  # this process's episodes that have a tape, oldest first


def open_scope() -> Scope | None:
    """A task or thread may outlive the call or episode that started it; it then falls to the one around that."""
    current = scope.get()
    while current is not None and not current.is_open:
        current = current.outer
    return current


def current_episode(category: Category | None = None) -> Episode | None:
    """The episode that must handle a call made here. None means: make the call as if we were absent.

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
            raise _outlived(ended)
    while current is not None and current is not OUTSIDE:
        episode = current.episode
        if current.is_open and episode.accepts(category):
            return episode if episode is current else None
        current = current.outer
    return None


def candidate_episodes() -> list[Episode]:
    """Those that a call made here may belong to. There are several only for a thread or task that none started."""
    if is_unobserved():
        return []
    current = open_scope()
    if current is None:
        return _innermost()
    return [current.episode] if current.episode is current else []


def _innermost() -> list[Episode]:
    episodes = list(running)
    if len(episodes) > 1:
        around = {episode.outer.episode for episode in episodes if episode.outer is not None}
        return [episode for episode in episodes if episode not in around]
    return episodes


def _episode_of_unscoped_work() -> Episode | None:
    """For a thread or task that no episode started."""
    candidates = _innermost()
    if len(candidates) == 1:
        return candidates[0]
    diagnostic = _refusal(
        "a call from a thread or task that is in no episode",
        f"{len(candidates)} episodes are running, and it cannot be told which one this call belongs to",
        ["start the thread or task inside its episode", "run its work with contextvars.copy_context().run"],
    )
    with unobserved():
        if errors := [episode.report.record_miss(diagnostic) for episode in list(running) if episode.mode == "replay"]:
            raise errors[0]
        for episode in candidates:
            episode.gate.touch(diagnostic.category, diagnostic.operation, "unsupported", diagnostic.call_site)
    return None


def _outlived(episode_id: str) -> ReplayMissError:
    """For work that a replay started and did not wait for. Its verdict is in, so nothing can be latched."""
    detail = f"the replay of {episode_id} has ended, and the work that it started may not go live"
    remedies = [
        "wait for the thread, task or job before leaving the episode",
        "start it before the episode, if it is to serve later work too",
    ]
    return ReplayMissError(_refusal("work that outlived its episode", detail, remedies))


def _refusal(operation: str, detail: str, remedies: list[str]) -> MissDiagnostic:
    return unsupported("UNKNOWN", operation, call_site(), detail=detail, remedies=remedies)


class PropagatedContext(NamedTuple):
    """What work takes along to another thread. Copying the whole context would change what the program sees."""

    within: Scope | None
    is_ours: bool = False
    errand_of: str | None = None

    @classmethod
    def here(cls, *, as_errand: bool) -> PropagatedContext:
        """An errand is one piece of the episode's work."""
        current = open_scope()
        episode = current.episode if as_errand and current is not None and current.episode is current else None
        is_replay = episode is not None and episode.plan.is_isolated
        return cls(current, is_unobserved(), episode.episode_id if episode and is_replay else None)

    @classmethod
    def for_service(cls) -> PropagatedContext:
        """For a thread that may go on by itself. It is bound as a task that was started here would be."""
        return cls(open_scope(), is_unobserved(), owning_replay_id.get())

    def run(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        tokens = scope.set(self.within), unobserved_flag.set(self.is_ours), owning_replay_id.set(self.errand_of)
        try:
            return function(*args, **kwargs)
        finally:
            scope.reset(tokens[0])
            unobserved_flag.reset(tokens[1])
            owning_replay_id.reset(tokens[2])


def get_episode_context() -> Episode:
    """The running episode, also from inside a tool. Raises UsageError if there is none."""
    current = open_scope()
    episode = current.episode if current is not None else _episode_of_unscoped_work() if running else None
    if episode is None:
        raise UsageError("no episode is running here; use `with softprobe_otel.episode(...)`, or a launcher")
    return episode
