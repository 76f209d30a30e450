"""Catches a change that was taken for a tool's, though another thread made it during the call.

A replay makes such a change twice: from the tape, and in that thread. Python does not say who changed an object, so the
recording notes how each one that is in doubt ended, and the replay checks that its own ended the same.
"""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any

from softprobe_otel.episodes.episode import Episode
from softprobe_otel.tape.format import Setup
from softprobe_otel.wrappers.mutations.contents import contents_of


@dataclass
class _Tracked:
    value: Any
    package: str
    place: str
    changes: int = 0
    counters: set[Any] = field(default_factory=set)

    def totals(self) -> list[int]:
        """Return how many changes calls have made, and the length of a list or else the sum of the counters."""
        contents = contents_of(self.value, self.package)
        if contents is None or contents.kind == "items":
            return [self.changes, len(contents.held) if contents else 0]
        numbers = (contents.held.get(key) for key in self.counters)
        return [self.changes, sum(number for number in numbers if type(number) is int) % 2**53]


class FinalTotals:
    """The lists and counters that an episode's tools changed while other threads ran, by their labels."""

    def __init__(self, episode: Episode) -> None:
        self._episode = episode
        self._tracked: dict[str, _Tracked] = {}
        self._labels: dict[int, str] = {}
        episode.at_end.callback(self._finish)

    def label_for(self, value: Any) -> str:
        """Return an object's label, which is unique among the run's processes."""
        return self._labels.setdefault(id(value), f"{os.getpid()}-{len(self._labels)}")

    def add(self, label: str, value: Any, package: str, place: str, counters: list[Any]) -> None:
        """Count one change to an object."""
        tracked = self._tracked.setdefault(label, _Tracked(value, package, place))
        tracked.changes += 1
        tracked.counters.update(counters)

    def _finish(self) -> None:
        episode = self._episode
        totals = {label: tracked.totals() for label, tracked in list(self._tracked.items())}
        if episode.recorder is not None:
            episode.recorder.remember(Setup(final_totals=totals))
        if episode.mode != "replay" or episode.policy.live_and_fallback:  # which may take another route
            return
        for label, now in totals.items():
            recorded = episode.tape.setup.final_totals.get(label, [])
            if recorded[:1] == now[:1] and recorded != now:
                episode.fail(
                    f"{self._tracked[label].place} did not end as in the recording. If another thread changes it while "
                    "a tool does, that cannot be replayed: have the tool return its part. Otherwise record again"
                )
