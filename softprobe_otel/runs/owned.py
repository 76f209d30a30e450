"""An episode whose run this process owns. Stopping it and judging it are two steps, since pytest judges a test late."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from softprobe_otel._util.io_patchers import exempt_our_io, real_file_system
from softprobe_otel._util.real_os import os
from softprobe_otel._util.unobserved import unobserved
from softprobe_otel.config.options import Options, PathLike
from softprobe_otel.config.policy import Policy
from softprobe_otel.episodes import context
from softprobe_otel.episodes.outcome import Outcome
from softprobe_otel.episodes.side_by_side import Opening
from softprobe_otel.runs.assembly import start_episode
from softprobe_otel.runs.run import Run
from softprobe_otel.shared_state.plan import Plan
from softprobe_otel.shared_state.run_state import Joined
from softprobe_otel.tape.tape import Tape


class OwnedEpisode:
    """An episode together with its run, as `sp.episode()` and the pytest plugin start them."""

    def __init__(
        self,
        tape: PathLike | Tape | None,
        options: Options,
        instrument: list[str] | None,
        *,
        subject: Any = None,
        policy: Policy | None = None,
        under_pytest: bool = False,
        more_folders: Mapping[str, str] | None = None,
    ) -> None:
        """Begin the episode, and make it the current one."""
        with real_file_system(), unobserved():
            exempt_our_io()
            opening = Opening()
            run = self._run = Run(tape, options, instrument)
            run.plan.under_pytest, run.plan.more_folders = under_pytest, dict(more_folders or {})
            try:
                self.episode = start_episode(run.plan, run.tape, run.run_state, subject=subject, policy=policy)
            except BaseException:
                run.abandon()
                raise
            run.run_state.post(Joined())
        if run.span:
            run.span.enter()
        self._owner, self._outer = os.getpid(), context.scope.get()
        context.scope.set(opening.join(self.episode))
        self._outer_replay_id = opening.outer_replay_id
        if _binds_services(run.plan):
            context.owning_replay_id.set(self.episode.episode_id)

    def stop(self) -> None:
        """Stop taping and serving calls, and make the outer episode the current one again."""
        if self.episode.is_open:
            if not isinstance(context.scope.get(), context.SideBySide):  # which passes over those that have ended
                context.scope.set(self._outer)  # a token would refuse a fixture that leaves in another context
            context.owning_replay_id.set(self._outer_replay_id)
            with real_file_system():
                self.episode.stop()

    def finish(self, *, succeeded: bool, error_type: str = "") -> Outcome | None:
        """Seal the tape and judge the run. A forked child may get here too, and is given None."""
        if os.getpid() != self._owner:
            return None
        with real_file_system(), unobserved():
            outcome = self._run.finish(succeeded=succeeded, error_type=error_type)
        self.episode.final_closure = outcome.make_closure
        self.episode.notes = outcome.notes
        return outcome


def _binds_services(plan: Plan) -> bool:
    """Return whether the run's tasks and daemon threads may never go live. A `socket:` rule frees them."""
    is_guarded = plan.instrument is None or {"guard", "threads"} <= set(plan.instrument)
    rules = Policy.of(plan.options).live_and_fallback
    return plan.mode == "replay" and is_guarded and not any(rule.startswith("socket:") for rule in rules)
