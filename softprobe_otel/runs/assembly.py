"""Builds one process's episode from the features of the layers below."""

from __future__ import annotations

from typing import Any

from softprobe_otel import tracing
from softprobe_otel._util.unobserved import unobserved
from softprobe_otel.episodes.episode import Episode, Fork
from softprobe_otel.shared_state.plan import Plan
from softprobe_otel.shared_state.run_state import SharedRunState
from softprobe_otel.tape.tape import Tape


def start_episode(
    plan: Plan, tape: Tape, run_state: SharedRunState, *, holds_process: bool = False, subject: Any = None
) -> Episode:
    """Build and start this process's episode of a run."""
    with unobserved():
        episode = Episode(plan, tape, run_state, _make_fork)
        episode.subject = subject
        episode.start(holds_process=holds_process)
        tracing.follow(episode)
    return episode


def _make_fork(episode: Episode) -> Fork:
    from softprobe_otel.filesystem.workspaces import forking  # few runs fork

    return forking.Fork(episode)
