"""The generator behind `numpy.random.rand` and its kin. Its draws are native, so its state at the start is taped."""

from __future__ import annotations

import functools
import os
import struct
from collections.abc import Callable
from typing import Any

from softprobe_instrumentors.random.functions import entropy, stores
from softprobe_instrumentors.random.sequences import RandomSequences
from softprobe_otel._util import calling_frame
from softprobe_otel.episodes import current_strand
from softprobe_otel.instrumentor import Answer, Call, Live, Observer, Served
from softprobe_otel.readings import CallerKind, Numbers, Reader

_STATE = Numbers("numpy.random.get_state", CallerKind.APPLICATION)
_SEED = Numbers("numpy.random.seed", CallerKind.APPLICATION)
_LEFT_STATE = "numpy.random"
_WORDS = 624
_LAYOUT = struct.Struct(f">{_WORDS}I H?d")  # the words, the place among them, and a spare normal draw
_before_seeding: dict[RandomSequences, Callable[[], None]] = {}


def follow(module: Any, store: RandomSequences) -> None:
    """Tape or restore the state of `numpy.random`'s shared generator, unless the program has seeded it."""
    episode = store.episode
    episode.gate.observers.append(_DrawsOfTools(module))
    if not _is_unseeded(module):
        return
    reader = Reader(_STATE, module.__name__, "<module>", current_strand(episode).name, "library")
    for number in store.recorded(reader)[:1]:
        episode.at_end.callback(functools.partial(_put_back, module, _state(module)))
        _set_state(module, number)
    first = _state(module)

    def tape_if_drawn_from() -> None:
        if _before_seeding.pop(store, None) and _is_unseeded(module) and _state(module) != first:
            store.taping(reader)(first)

    if store.recording:
        _before_seeding[store] = tape_if_drawn_from
        episode.at_end.callback(tape_if_drawn_from)


class _DrawsOfTools(Observer):
    """A replay skips a tool's body. If that drew from the shared generator, its entry holds the state that it left."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._before: dict[Live, int | None] = {}

    def _current(self) -> int | None:
        return _state(self._module) if _is_mersenne_twister(self._module) else None

    def began(self, live: Live) -> None:
        if live.taped and "args" in live.call.request:
            self._before[live] = self._current()

    def finishing(self, live: Live, answer: Answer | None) -> None:
        if live in self._before and self._before.pop(live) != (state := self._current()) and answer and state:
            answer.attachments = (answer.attachments or {}) | {_LEFT_STATE: state.to_bytes(_LAYOUT.size)}

    def served(self, call: Call, served: Served) -> None:
        if (state := (served.response.attachments or {}).get(_LEFT_STATE)) and _is_mersenne_twister(self._module):
            _set_state(self._module, int.from_bytes(served.read(state)))


def seed(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Wrap `numpy.random.seed`.

    Seeding hides the draws before it. With no seed given, the one that numpy would take is taped.
    """
    for tape_if_drawn_from in list(_before_seeding.values()):
        tape_if_drawn_from()
    if [*args, *kwargs.values(), None][0] is not None or stores.here() is None:
        return wrapped(*args, **kwargs)
    number = entropy(_SEED, calling_frame(), int.from_bytes(os.urandom(16))) % 2**128
    return wrapped(struct.unpack(">4I", number.to_bytes(16)))


def _is_mersenne_twister(module: Any) -> bool:
    return type(module.mtrand._rand._bit_generator).__name__ == "MT19937"


def _is_unseeded(module: Any) -> bool:
    return _is_mersenne_twister(module) and module.mtrand._rand._bit_generator._seed_seq is not None


def _state(module: Any) -> int:
    _, words, *rest = module.mtrand._rand.get_state()
    return int.from_bytes(words.astype(">u4").tobytes() + struct.pack(">H?d", *rest))


def _set_state(module: Any, number: int) -> None:
    *words, place, has_spare, spare = _LAYOUT.unpack((number % 256**_LAYOUT.size).to_bytes(_LAYOUT.size))
    module.mtrand._rand.set_state(("MT19937", words, min(place, _WORDS), has_spare, spare))  # numpy trusts the place


def _put_back(module: Any, number: int) -> None:
    if _is_unseeded(module):
        _set_state(module, number)
