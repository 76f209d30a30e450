"""What the clock and random instrumentors share: finding the sequence that a reading belongs to."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Container, Iterator
from types import FrameType
from typing import Any

from softprobe_otel.episodes import strands
from softprobe_otel.episodes.call_site import call_site
from softprobe_otel.episodes.episode import Episode
from softprobe_otel.readings import callers
from softprobe_otel.readings.reader import Reader
from softprobe_otel.readings.recording import ReadingsRecorder, RecordedSequence
from softprobe_otel.readings.replaying import Replaying
from softprobe_otel.readings.sources import Source

Read = Callable[[Any], Any]  # given the real value, returns the one that the program gets


class SequenceStore:
    """One episode's sequences of one instrumentor's sources."""

    def __init__(self, episode: Episode) -> None:
        self.episode = episode
        self.recording = episode.state(ReadingsRecorder) if episode.recorder else None

    def begin(self, reader: Reader) -> Read:
        """Called at a reader's first reading."""
        raise NotImplementedError

    def untaped(self, source: Source, real: Any) -> Any:
        """Return what a library gets for a reading that is not taped."""
        return real

    def taping(self, reader: Reader) -> Read:
        return RecordedSequence(reader, self.recording).read if self.recording else lambda real: real

    def recorded(self, reader: Reader) -> list[Any]:
        return self.episode.state(Replaying).claim(reader) if self.episode.mode == "replay" else []

    def recorded_seeds(self, source: Source) -> Container[str]:
        return self.episode.state(Replaying).seeds(source.operation) if self.episode.mode == "replay" else ()


class SequenceStores:
    """The keeper of each episode that has an instrumentor on."""

    def __init__(self) -> None:
        self._of: dict[Episode, SequenceStore] = {}

    @contextlib.contextmanager
    def including(self, keeper: SequenceStore) -> Iterator[None]:
        self._of[keeper.episode] = keeper
        try:
            yield
        finally:
            del self._of[keeper.episode]

    def here(self) -> SequenceStore | None:
        return self._of.get(strands.owning_episode())  # type: ignore[arg-type]

    def read(
        self,
        source: Source,
        frame: FrameType | None,
        real: Any,
        seed: str | None = None,
        keeper: SequenceStore | None = None,
    ) -> Any:
        """The value that code running in `frame` gets in place of `real`. Each `seed` has its own sequence.

        `keeper` is what `here` gives, for a caller that has asked already.
        """
        first, frame = frame, callers.reading_function(frame, source.needs)
        if frame is None and not callers.follows_the_clock(first):
            return real
        if (keeper := keeper or self.here()) is None:
            return real
        if frame is None:
            return keeper.untaped(source, real)
        strand, code = strands.current_strand(keeper.episode), frame.f_code
        # Hashing a code object would go through all its constants.
        key = (source, code.co_filename, code.co_qualname, seed)
        read = strand.sequences.get(key)
        if read is None:
            if sys.is_finalizing() or callers.is_library_starting_up(frame):
                return real
            module, function = callers.name_of(frame)
            name = (source, module, function if seed is None else f"{function} {seed}")
            read = strand.sequences.get(name) or keeper.begin(Reader(*name, strand.name, call_site()))
            strand.sequences[key] = strand.sequences[name] = read
        return read(real)
