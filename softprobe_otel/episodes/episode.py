"""One process's part in a run."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol, TypeVar

from softprobe_otel._util.locks import ForkSafeLock, LockRank
from softprobe_otel._util.unobserved import unobserved
from softprobe_otel.config.policy import Policy
from softprobe_otel.episodes import context
from softprobe_otel.episodes.gate import Gate
from softprobe_otel.episodes.instrumentation import instrumented
from softprobe_otel.episodes.placeholder_env import placeholder_env, placeholder_variables
from softprobe_otel.episodes.recorder import Recorder
from softprobe_otel.episodes.run_report import RunReport
from softprobe_otel.episodes.tracebacks import formatting_patched
from softprobe_otel.matching.keys import RequestKeys
from softprobe_otel.redaction.redactor import Redactor
from softprobe_otel.shared_state.closure import ClosureReport
from softprobe_otel.shared_state.plan import Plan
from softprobe_otel.shared_state.run_state import SharedRunState
from softprobe_otel.tape.format import Category
from softprobe_otel.tape.tape import Tape

T = TypeVar("T")


class Fork(Protocol):
    """A point in an episode to go back to. Leaving `with fork:` goes back too."""

    def restore(self) -> None:
        """Go back to this point."""

    def __enter__(self) -> Fork: ...

    def __exit__(self, *_: object) -> None: ...


class Episode:
    """The context of a running episode: one process's part in a run.

    Programs may read `tape`, `mode`, `episode_id` and `input`. docs/architecture.md lists what instrumentors may use.
    """

    def __init__(
        self,
        plan: Plan,
        tape: Tape,
        run_state: SharedRunState,
        *,
        folders: dict[str, str],
        policy: Policy,
        redactor: Redactor,
        keys: RequestKeys,
        recorder: Recorder | None,
        report: RunReport,
        make_gate: Callable[[Episode], Gate],
        make_fork: Callable[[Episode], Fork],
    ) -> None:
        self.plan = plan
        self.tape = tape
        self.run_state = run_state
        self.folders = folders  # this run's paths that differ between machines, by the token that stands for each
        self.policy = policy
        self.redactor = redactor
        self.keys = keys
        self.recorder = recorder  # None if no tape is being written
        self.report = report
        self.mode = plan.mode
        self.episode_id = plan.episode_id
        self.input: Any = plan.options.get("input", tape.setup.input if plan.mode == "replay" else None)
        self.episode = self  # an episode is the outermost `Scope` of its calls
        self._takes_all = not plan.evaluations_only
        self.notes: list[str] = []  # what a launcher's summary would say; filled when the episode has ended
        self.subject: Any = None
        self.holds_process: bool = False
        self.outer = context.open_scope() or next((e for e in context.running if e.holds_process), None)
        self.is_open = False
        self.final_closure: Callable[[], ClosureReport] | None = None
        self.at_end = contextlib.ExitStack()  # unwound while calls can still be taped
        self._teardown = contextlib.ExitStack()
        self._states: dict[object, Any] = {}
        self._make_fork = make_fork
        self._handing_on = ForkSafeLock(LockRank.HANDING_ON)
        self.gate = make_gate(self)

    def accepts(self, category: Category | None) -> bool:
        """Return whether the episode handles calls of this category. An evaluation tape takes only evaluations."""
        return self._takes_all or category is Category.EVALUATION

    @property
    def has_tape(self) -> bool:
        """Whether calls are taped or served. In mode `trace` they are taped too, if payloads are exported."""
        return self.mode == "replay" or self.recorder is not None

    def start(self, *, holds_process: bool = False) -> None:
        """Switch the instrumentors on. An episode that `holds_process` takes every call that no other does."""
        self.holds_process = holds_process
        with contextlib.ExitStack() as stack:
            if self.recorder:
                stack.callback(self.recorder.close)
            with unobserved():
                stack.enter_context(formatting_patched())
                # Under a launcher all are on before the program binds any name, for the episodes that it may begin.
                switched_on = instrumented(self.plan.instrument, has_tape=self.has_tape or holds_process)
                for instrumentor in stack.enter_context(switched_on):
                    stack.enter_context(instrumentor.attached_to(self))
            if self.plan.is_isolated:
                stack.enter_context(placeholder_env(placeholder_variables(self.tape.setup)))
            if self.mode != "trace" or holds_process:
                context.running.append(self)
                stack.callback(context.running.remove, self)
            self.is_open = True
            self._teardown = stack.pop_all()

    def on_stop(self, callback: Callable[[], object]) -> None:
        """Have `callback` called when the episode has stopped."""
        self._teardown.callback(callback)

    def wind_up(self) -> None:
        """Tape what the program has left unfinished."""
        self.gate.schedule.close()
        self.at_end.close()
        self.gate.live_calls.finish_open_streams()
        for observer in self.gate.observers:
            observer.wound_up()

    def stop(self) -> None:
        """Tape what is unfinished, and switch the instrumentors off."""
        try:
            self.wind_up()
        finally:
            self.is_open = False
            with unobserved():
                self._teardown.close()

    def state(self, make: Callable[[Episode], T]) -> T:
        """Return `make(episode)`, which is called on first use and then kept for this episode."""
        if make not in self._states:
            self._states.setdefault(make, make(self))
        return self._states[make]  # type: ignore[no-any-return]

    def fail(self, cause: str) -> None:
        """Fail the run at its end, without disturbing the program."""
        self.report.fail(cause)

    def note(self, text: str) -> None:
        """Add a line to the summary."""
        self.report.note(text)

    def activate(self) -> contextlib.AbstractContextManager[None]:
        """Return a context manager inside which calls belong to this episode, whichever others are open."""
        return context.activated(self)

    def fork(self) -> Fork:
        """A point to go back to. Raises UnsupportedForkError unless the episode was given a `subject`."""
        return self._make_fork(self)

    def hand_on(self) -> str:
        """Let other processes join. Returns what they need in RUN_VARIABLE."""
        with self._handing_on, unobserved():
            if self.mode == "replay" and self.plan.tape is None:
                from softprobe_otel.tape.writer import save_tape

                save_tape(path := Path(self.plan.folder) / f"shared-{os.getpid()}.tape", self.tape)
                self.plan.tape = os.fspath(path)
            self.plan.publish()
        return self.plan.folder

    def __repr__(self) -> str:
        return f"<Episode {self.episode_id}: {self.mode}>"


def build_closure_report(episode: Episode) -> ClosureReport:
    """All that the episode has depended on so far, in any of its processes. It also works after the episode."""
    with unobserved():
        return (episode.final_closure or episode.run_state.closure(episode.plan, episode.tape))()
