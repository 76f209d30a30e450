"""Who reads: each function has its own sequence of each source, in each strand."""

from __future__ import annotations

from typing import NamedTuple

from softprobe_otel.episodes.calls import Call
from softprobe_otel.episodes.episode import Episode
from softprobe_otel.readings.sources import Source
from softprobe_otel.shared_state.closure import Provider


class Reader(NamedTuple):
    """One function that reads one source in one strand."""

    source: Source
    module: str
    function: str
    strand: str
    call_site: str

    def call(self) -> Call:
        """Return the call under which this reader's module is taped."""
        return Call(
            self.source.category, self.source.operation, {"module": self.module}, self.call_site, piecewise=True
        )

    def report(self, episode: Episode, provider: Provider) -> None:
        """Name the source in the closure report, as one that the tape does not answer."""
        episode.gate.touch(self.source.category.value, self.source.operation, provider, self.call_site)
