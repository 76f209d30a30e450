"""Decides about a write that would reach the real disk past the shadow tree: by an early handle or leftover work."""

from __future__ import annotations

import itertools
import sys
from types import FrameType

from softprobe_otel._util import LOG_WRITERS, OURS, REPORT_WRITERS, callers, is_unobserved, module_of
from softprobe_otel.episodes import PropagatedContext, candidate_episodes, open_scope, owning_replay_id, running, scope
from softprobe_otel.errors import ReplayMissError
from softprobe_otel.filesystem import EpisodeFiles
from softprobe_otel.instrumentor import Episode, unobserved

_REPORT_HOOKS = frozenset(
    {
        *("pytest_runtest_logstart", "pytest_runtest_makereport", "pytest_runtest_logreport"),
        *("pytest_runtest_logfinish", "pytest_report_teststatus", "pytest_exception_interact"),
    }
)


def may_be_in_replay() -> bool:
    """Return False, cheaply, if the calling code can be no replay's."""
    return (bool(running) or owning_replay_id.get() is not None) and not is_unobserved()


def ended_replay() -> Episode | None:
    """Return the replay that started the calling code and has ended, unless a later episode takes its calls."""
    if owning_replay_id.get() is None or is_unobserved() or open_scope() is not None:
        return None
    if (started_in := scope.get()) is None or any(episode.is_open for episode in list(running)):
        return None
    return started_in.episode


def calling_replays() -> list[Episode]:
    """Return the replays, running or ended, whose files the calling code may be working on."""
    if not may_be_in_replay():
        return []
    current, ended = open_scope(), ended_replay()
    episodes = [current.episode] if current is not None else [ended] if ended else _open_candidates()
    return [
        episode
        for episode in episodes
        if episode is not None
        and episode.plan.is_isolated
        and (episode.plan.instrument is None or "files" in episode.plan.instrument)
    ]


def _open_candidates() -> list[Episode]:
    return [episode for episode in candidate_episodes() if episode.is_open]


def refusal(path: str, handle: str = "") -> ReplayMissError | None:
    """Return the miss for a write to the real `path` by the calling code, or None if it may go ahead.

    `handle` says what it goes through, such as "a file object". The miss fails a replay that is still running.
    """
    replays = calling_replays()
    with unobserved():
        barred = [files for replay in replays if not (files := replay.state(EpisodeFiles)).stays_real(path)]
        if not barred or _is_log_or_report():
            return None
        if not barred[0].episode.is_open:
            return barred[0].refuse_leftover(path)
        errors = [
            files.refuse_early_handle(path, f"the replay tried to write to it through {handle}") for files in barred
        ]
    return errors[0]


def check(path: str, handle: str = "") -> None:
    """Raise the miss that `refusal` finds, if any."""
    if error := refusal(path, handle):
        raise error


def is_report_hook(frame: FrameType) -> bool:
    """Return whether a frame is of a pytest hook that reports on a test, in a plugin or a conftest.py."""
    return frame.f_code.co_name in _REPORT_HOOKS


def _is_log_or_report() -> bool:
    # Whoever hands a job its context has no say in what the job writes.
    frames = [*itertools.takewhile(lambda frame: frame.f_code is not PropagatedContext.run.__code__, callers())]
    modules = [*map(module_of, frames)]
    if any(module in LOG_WRITERS for module in modules) or any(map(is_report_hook, frames)):
        return True
    writers = (one for one in modules if one not in OURS and one.partition(".")[0] not in sys.stdlib_module_names)
    return next(writers, "") in REPORT_WRITERS
