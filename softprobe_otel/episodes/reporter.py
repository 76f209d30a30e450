"""Tells the run of all that its tape does not cover: misses, untaped dependencies and notes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import msgspec

from softprobe_otel.diagnostics import MissDiagnostic
from softprobe_otel.episodes.calls import Call
from softprobe_otel.episodes.canonicaliser import Canonicaliser
from softprobe_otel.episodes.misses import RECORD_AGAIN, live_remedy
from softprobe_otel.episodes.observer import Observer
from softprobe_otel.errors import ReplayMissError
from softprobe_otel.redaction import outgoing
from softprobe_otel.shared_state.closure import Dependency, Provider
from softprobe_otel.shared_state.run_state import Missed, UntapedDependency

if TYPE_CHECKING:
    from softprobe_otel.episodes.episode import Episode
    from softprobe_otel.episodes.recorder import Recorder


class Reporter(Canonicaliser):
    def __init__(self, episode: Episode, recorder: Recorder | None) -> None:
        self.observers: list[Observer] = []
        super().__init__(episode, recorder)
        self._touched: set[Dependency] = set()
        self._noted: set[str] = set()

    def unexplained_miss(self, call: Call, canonical: bytes) -> MissDiagnostic:
        return MissDiagnostic(
            category=call.category.value,
            operation=call.operation,
            call_site=call.call_site or "",
            canonical_request_digest=self.keys.digest(canonical),
            canonical_request=msgspec.json.decode(canonical),
            reason="never recorded",
            remedies=[RECORD_AGAIN, *live_remedy(call.category, call.operation, call.model_call)],
        )

    def latch(self, diagnostic: MissDiagnostic, *, always_fails: bool = False) -> ReplayMissError:
        """Fail the run, whatever the program does with the error that this returns."""
        error = ReplayMissError(diagnostic)
        self._episode.run_state.post(Missed(diagnostic, always_fails))
        self._episode.raised_misses.append(error)
        for observer in self.observers:
            observer.missed(diagnostic)
        return error

    def refuse(self, call: Call, placeholders: Iterable[str]) -> None:
        """Raise if a call that is about to run for real would send placeholders as its credentials."""
        if missing := outgoing.what_is_missing(placeholders):
            miss = self.unexplained_miss(call, b"{}")
            miss.reason, (miss.detail, miss.remedies) = "unsupported", missing
            raise self.latch(miss, always_fails=True)

    def touch(
        self, category: str, operation: str, provider: Provider, site: str, digest: str = "", *capabilities: str
    ) -> None:
        """Name in the closure report a dependency that is not on the tape."""
        dependency = Dependency(category, self._name(operation), provider, self._name(site), digest, capabilities)
        if dependency not in self._touched:
            self._touched.add(dependency)
            self._episode.run_state.post(UntapedDependency(dependency))

    def _note_once(self, text: str) -> None:
        if text not in self._noted:
            self._noted.add(text)
            self._episode.note(text)
