"""How a feature follows the calls of an episode without taking part in the gate's decision."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from softprobe_otel.diagnostics import MissDiagnostic
    from softprobe_otel.episodes.calls import Answer, Call
    from softprobe_otel.episodes.turns import Live, Served


class Observer:
    """Add one to `episode.gate.observers`. Each method runs in the thread that made or finished the call."""

    def began(self, live: Live) -> None:
        """A call is about to run for real."""

    def finishing(self, live: Live, answer: Answer | None) -> None:
        """It has ended, and is about to be taped. Attachments may be added to `answer`."""

    def served(self, call: Call, served: Served) -> None:
        """An entry is about to answer a call."""

    def missed(self, diagnostic: MissDiagnostic) -> None:
        """A miss is about to be raised."""

    def forked(self) -> Callable[[], object] | None:
        """The episode is being forked. What this returns is called whenever a replay goes back to here on the tape."""
        return None

    def wound_up(self) -> None:
        """The episode or its process is ending, and its open streams are finished. It may be called twice."""
