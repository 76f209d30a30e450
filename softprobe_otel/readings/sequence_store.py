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
from softprobe_otel.readings.replaying import RecordedReadings
from softprobe_otel.readings.sources import Source

Read = Callable[[Any], Any]  # given the real value, returns the one that the program gets


class SequenceStore:
    """One episode's sequences of one instrumentor's sources."""

    def __init__(self, episode: Episode) -> None:
        self.episode = episode
        self.recording = episode.state(ReadingsRecorder) if episode.recorder else None

    def begin(self, reader: Reader) -> Read:
        """Return the function that gives a reader its values. It is called at the reader's first reading."""
        raise NotImplementedError

    def untaped(self, source: Source, real: Any) -> Any:
        """Return what a library gets for a reading that is not taped."""
        return real

    def taping(self, reader: Reader) -> Read:
        """Return a function that tapes a reader's values and passes them on."""
        return RecordedSequence(reader, self.recording).read if self.recording else lambda real: real

    def recorded(self, reader: Reader) -> list[Any]:
        """Claim and return a reader's recorded values."""
        return self.episode.state(RecordedReadings).claim(reader) if self.episode.mode == "replay" else []

    def recorded_seeds(self, source: Source) -> Container[str]:
        """Return the seeds under which the tape has draws of a source."""
        return self.episode.state(RecordedReadings).seeds(source.operation) if self.episode.mode == "replay" else ()


class SequenceStores:
    """The store of each episode that has an instrumentor on."""

    def __init__(self) -> None:
        self._of: dict[Episode, SequenceStore] = {}

    @contextlib.contextmanager
    def including(self, store: SequenceStore) -> Iterator[None]:
        """Register a store for the length of a block."""
        self._of[store.episode] = store
        try:
            yield
        finally:
            del self._of[store.episode]

    def here(self) -> SequenceStore | None:
        """Return the store of the episode that owns the caller, if there is one."""
        return self._of.get(strands.owning_episode())  # type: ignore[arg-type]

    def read(
        self,
        source: Source,
        frame: FrameType | None,
        real: Any,
        seed: str | None = None,
        store: SequenceStore | None = None,
    ) -> Any:
        """The value that code running in `frame` gets in place of `real`. Each `seed` has its own sequence.

        `store` is what `here` gives, for a caller that has asked already.
        """
        first, frame = frame, callers.reading_function(frame, source.needs)
        if frame is None and not callers.follows_the_clock(first):
            return real
        if (store := store or self.here()) is None:
            return real
        if frame is None:
            return store.untaped(source, real)
        strand, code = strands.current_strand(store.episode), frame.f_code
        # Hashing a code object would go through all its constants.
        key = (source, code.co_filename, code.co_qualname, seed)
        read = strand.sequences.get(key)
        if read is None:
            if sys.is_finalizing() or callers.is_library_starting_up(frame):
                return real
            module, function = callers.name_of(frame)
            name = (source, module, function if seed is None else f"{function} {seed}")
            read = strand.sequences.get(name) or store.begin(Reader(*name, strand.name, call_site()))
            strand.sequences[key] = strand.sequences[name] = read
        return read(real)
