"""The generator behind the functions of `random`, and the program's own `random.Random` objects.

One of its own that was seeded in the episode repeats itself, so its draws need no tape until it is disturbed: drawn
from by a tool's body, which a replay skips, or by another thread or task. The draws of any other generator are taped.
"""

from __future__ import annotations

import functools
import hashlib
import os
import random
import struct
import sys
import weakref
from typing import Any

from softprobe_instrumentors.random.early_seeds import chosen_seed, is_written_down
from softprobe_instrumentors.random.functions import draw, entropy, stores
from softprobe_instrumentors.random.sequences import Draw, Invent, RandomSequences
from softprobe_otel._util import calling_frame
from softprobe_otel.episodes import TaskIdentity, current_strand
from softprobe_otel.instrumentor import Function, unobserved
from softprobe_otel.readings import CallerKind, Numbers, Source, is_library_starting_up, reading_function

_FRACTION = Numbers("random.random", CallerKind.LIBRARY)
_BITS = Numbers("random.getrandbits", CallerKind.LIBRARY)
_GAUSS = Numbers("random.gauss", CallerKind.LIBRARY)
_OWN_SEED = Numbers("random.Random", CallerKind.LIBRARY)
_OWN_DRAWS = Numbers("random.Random.draw", CallerKind.LIBRARY)
_SHARED_SEED = Numbers("random.seed", CallerKind.LIBRARY)
_EARLY_SEED = Numbers("random.Random.seed", CallerKind.LIBRARY)
_FRACTIONS = 2**53
_SHARED = random._inst
_state_of = random.Random.__mro__[1].getstate  # type: ignore[attr-defined]


class _History:
    """What has become of one seeding of a generator of the program's own."""

    __slots__ = ("count", "is_disturbed", "name", "strand", "taped_as", "watcher")

    def __init__(self, generator: random.Random, strand: TaskIdentity) -> None:
        self.strand = strand
        self.name = strand.branch(_seed_name(generator)).name
        self.count = 0  # of the draws that needed no tape
        self.is_disturbed = False
        self.taped_as: str | None = None
        self.watcher = weakref.ref(generator, functools.partial(_histories.pop, id(generator)))


_histories: dict[int, _History] = {}  # by id, since a subclass need not be hashable


def _seed_name(generator: random.Random) -> str:
    return "seed:" + hashlib.sha256(repr(_state_of(generator)[1:5]).encode()).hexdigest()[:8]


def _disturb(generator: random.Random) -> None:
    if history := _histories.get(id(generator)):
        history.is_disturbed = True


def _pick(generator: random.Random, frame: Any, source: Source, real: int, invent: Invent) -> Any:
    """The value that the program gets in place of `real`."""
    history, store = _histories.get(id(generator)), stores.here()
    if not isinstance(store, RandomSequences):
        _disturb(generator)
        return real
    if (
        history is None
        and (generator is not _SHARED or not store.saw_seeding)
        and _is_reseeded(generator, frame, store)
    ):
        return real
    if generator is _SHARED:
        return draw(source, frame, Draw(real, invent, store.shared_seed is not None), store.shared_seed, store)
    name = None
    if history and (strand := current_strand(store.episode)) is not history.strand:
        history.is_disturbed = True
        name = history.name if strand.run == history.strand.run else None
    elif history and (name := history.taped_as) is None:
        # A replay is not disturbed as the recording was. It knows the place by the name on the tape.
        name = f"{history.name}+{history.count}"
        if not (history.is_disturbed and store.recording) and name not in store.recorded_seeds(_OWN_DRAWS):
            history.count += 1
            return real
        history.taped_as = name
    return draw(_OWN_DRAWS, frame, Draw(real, invent, True), name, store)


def _is_reseeded(generator: random.Random, frame: Any, store: RandomSequences) -> bool:
    """Whether the program now gives it another seed before the episode than it did in the recording."""
    if (verdict := store.reseeded.get(id(generator))) is None:
        if reading_function(frame, CallerKind.LIBRARY) is None:
            return False
        source = _SHARED_SEED if generator is _SHARED else _EARLY_SEED
        recorded = store.recorded_seeds(source)
        is_by_test_order = generator is _SHARED and "pytest_randomly" in sys.modules
        seed = None if is_by_test_order or not (recorded or store.recording) else chosen_seed(generator)
        if seed is not None and store.episode.mode != "replay" and is_written_down(seed):
            draw(source, frame, Draw(seed, None), str(seed))
        is_other = seed is not None and bool(recorded) and str(seed) not in recorded
        watcher = weakref.ref(generator, functools.partial(store.reseeded.pop, id(generator)))
        verdict = store.reseeded[id(generator)] = is_other, watcher
    return verdict[0]


def _invent_fraction(generator: random.Random) -> int:
    return generator.getrandbits(53)


def fraction(original: Function) -> Function:
    """Return the replacement for `Random.random`."""

    def method(self: random.Random) -> float:
        value: int = _pick(self, calling_frame(), _FRACTION, int(original(self) * _FRACTIONS), _invent_fraction)
        return value % _FRACTIONS / _FRACTIONS

    return method


def bits(original: Function) -> Function:
    """Return the replacement for `Random.getrandbits`."""

    def method(self: random.Random, count: int, /) -> int:
        value: int = _pick(self, calling_frame(), _BITS, original(self, count), lambda other: other.getrandbits(count))
        return value & ((1 << count.__index__()) - 1)  # the recording may have asked for more

    return method


def _as_number(value: float) -> int:
    return int.from_bytes(struct.pack(">d", value))


def gauss(original: Function) -> Function:
    """Return the replacement for `Random.gauss`.

    It draws two values at a time and keeps one for its next caller, who may be a tool that a replay skips.
    """

    def method(self: random.Random, mu: float = 0.0, sigma: float = 1.0) -> Any:
        if isinstance(self, random.SystemRandom):
            return original(self, mu, sigma)
        history = _histories.get(id(self))
        was_disturbed = history is not None and history.is_disturbed
        with unobserved():
            real = _as_number(original(self, 0.0, 1.0))
        if history:
            history.is_disturbed = was_disturbed
        value = _pick(self, calling_frame(), _GAUSS, real, lambda other: _as_number(other.gauss()))
        return mu + struct.unpack(">d", (value % 2**64).to_bytes(8))[0] * sigma

    return method


def seed(original: Function) -> Function:
    """Return the replacement for `Random.seed`.

    Draws are taped under their seed, so a program that now gives another does not get the old ones.
    """

    def method(self: random.Random, a: Any = None, version: int = 2) -> None:
        frame, store = reading_function(calling_frame(), CallerKind.LIBRARY), stores.here()
        if frame is None or not isinstance(store, RandomSequences):
            original(self, a, version)
            _disturb(self)
        elif self is _SHARED:
            original(self, a, version)
            store.shared_seed, store.saw_seeding = None if a is None else _seed_name(self), True
        elif a is None and is_library_starting_up(frame):  # it would get another seed on replay
            original(self, a, version)
        else:
            original(self, entropy(_OWN_SEED, frame, int.from_bytes(os.urandom(16))) if a is None else a, version)
            _histories[id(self)] = _History(self, current_strand(store.episode))

    return method


def set_state(original: Function) -> Function:
    """Return the replacement for `Random.setstate`."""

    def method(self: random.Random, state: Any) -> None:
        original(self, state)
        _disturb(self)

    return method
