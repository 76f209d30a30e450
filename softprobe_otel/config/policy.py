"""Which calls a run's options let go live, and which they mute."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from softprobe_otel.config.options import Options
from softprobe_otel.config.rules import Rules


class Policy(Struct, frozen=True):
    """A run's `live`, `fallback` and `mute` rules."""

    live: Rules
    fallback: Rules
    mute: Rules

    @classmethod
    def of(cls, options: Options) -> Policy:
        """Parse the rules in `options`. Raises UsageError."""
        return cls(Rules(options.get("live", ())), Rules(options.get("fallback", ())), Rules(options.get("mute", ())))

    @property
    def live_and_fallback(self) -> list[str]:
        """The rules, as they were given, under which a replay may make a real call."""
        return [*self.live.given, *self.fallback.given]

    def for_untaped(
        self, covers: Callable[[Rules], bool], *, replaying: bool
    ) -> Literal["simulated", "live", "unsupported"]:
        """Return what becomes of a connection or process that no tape can answer.

        `covers` tells whether any of some rules applies to it.
        """
        if covers(self.mute):
            return "simulated"
        return "live" if covers(self.live) or (replaying and covers(self.fallback)) else "unsupported"
