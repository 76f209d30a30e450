"""One episode's draws: taped, served, or made from a seed."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from softprobe_otel.instrumentor import Episode, unobserved
from softprobe_otel.readings import Read, Reader, SequenceStore

Invent = Callable[[random.Random], Any]


class Draw(Struct, gc=False):
    """A real random value, and how to make another like it from a seed."""

    real: Any
    invent: Invent | None  # None for an id that sorts by time, which no seed can give
    is_seeded: bool = False  # by the program, whose generator then goes on where the tape ends


class RandomSequences(SequenceStore):
    """One episode's random draws."""

    def __init__(self, episode: Episode) -> None:
        super().__init__(episode)
        self._seed = episode.plan.options.get("random_seed")
        self.shared_seed: str | None = None  # names what the program gave to `random.seed`
        self.saw_seeding = False
        self.reseeded: dict[int, tuple[bool, object]] = {}  # by id, each with the weak reference that removes it
        self._generators: dict[tuple[str, ...], random.Random] = {}
        self._ran_out_of_sorted_ids = False

    def begin(self, reader: Reader) -> Read:
        """Return the function that tapes, serves or makes up a reader's draws."""
        episode = self.episode
        values, tape = iter(self.recorded(reader)), self.taping(reader)
        invents = episode.mode == "replay" or self._seed is not None
        reported = False

        def read(draw: Draw) -> Any:
            nonlocal reported
            if not invents:
                return tape(draw.real)
            # After a fresh id, a recorded one would sort too early.
            value = None if draw.invent is None and self._ran_out_of_sorted_ids else next(values, None)
            if value is not None:
                return tape(value)
            if not reported and (draw.invent or episode.mode == "replay"):
                reported = True
                reader.report(episode, "seeded" if draw.invent else "simulated")
            if draw.invent is None:
                self._ran_out_of_sorted_ids = True
            elif not draw.is_seeded:
                with unobserved():
                    value = draw.invent(self._generator(reader))
                return tape(value)
            return tape(draw.real)

        return read

    def _generator(self, reader: Reader) -> random.Random:
        key = (reader.source.operation, reader.module, reader.strand)
        if key not in self._generators:
            seed = self.episode.tape.setup.episode_id if self._seed is None else self._seed
            self._generators.setdefault(key, random.Random(repr((seed, key))))
        return self._generators[key]
