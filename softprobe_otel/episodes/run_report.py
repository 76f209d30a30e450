"""Tells the run of all that its tape does not cover: misses, failures, untaped dependencies and notes."""

from __future__ import annotations

from collections.abc import Callable

from softprobe_otel.diagnostics import MissDiagnostic
from softprobe_otel.episodes.observer import Observers
from softprobe_otel.errors import ReplayMissError
from softprobe_otel.shared_state.closure import Dependency, Provider
from softprobe_otel.shared_state.run_state import Failed, Missed, Noted, SharedRunState, UntapedDependency


class RunReport:
    """One process's contributions to the run's verdict, summary and closure report.

    `scrub` removes credentials from a message, and `clean` also local paths from a name.
    """

    def __init__(
        self,
        run_state: SharedRunState,
        observers: Observers,
        scrub: Callable[[str], str],
        clean: Callable[[str], str],
        *,
        allows_misses: bool,
    ) -> None:
        self.allows_misses = allows_misses
        self._run_state, self._observers, self._scrub, self._clean = run_state, observers, scrub, clean
        self.raised_misses: list[ReplayMissError] = []
        self.untaped: set[Dependency] = set()
        self._notes: set[str] = set()

    def record_miss(
        self, diagnostic: MissDiagnostic, *, always_fails: bool = False, message: str | None = None
    ) -> ReplayMissError:
        """Fail the run, whatever the program does with the error that this returns.

        `always_fails` holds even under `allow_misses`. The text of an allowed miss is `message`, or else a neutral one.
        """
        is_allowed = self.allows_misses and not always_fails
        error = ReplayMissError(diagnostic, (message or diagnostic.neutral_message()) if is_allowed else None)
        self._run_state.post(Missed(diagnostic, always_fails))
        self.raised_misses.append(error)
        self._observers.notify("missed", diagnostic)
        return error

    def add_untaped(
        self, category: str, operation: str, provider: Provider, site: str, digest: str = "", *capabilities: str
    ) -> None:
        """Name in the closure report a dependency that is not on the tape."""
        dependency = Dependency(category, self._clean(operation), provider, self._clean(site), digest, capabilities)
        if dependency not in self.untaped:
            self.untaped.add(dependency)
            self._run_state.post(UntapedDependency(dependency))

    def fail(self, cause: str) -> None:
        """Fail the run at its end, without disturbing the program."""
        self._run_state.post(Failed(self._scrub(cause)))

    def note(self, text: str) -> None:
        """Add a line to the summary, once."""
        if text not in self._notes:
            self._notes.add(text)
            self._run_state.post(Noted(self._scrub(text)))
