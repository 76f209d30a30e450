"""The application's random draws, UUIDs and temporary names. `secrets` and os.urandom are left alone."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from types import BuiltinFunctionType, MethodType
from typing import Any

from softprobe_instrumentors.random import functions, generators
from softprobe_instrumentors.random.sequences import RandomSequences
from softprobe_otel.instrumentor import Episode, Function, Instrumentor

# Each is taped as a whole, since they take their bits from os.urandom or from native code.
_UUID_MAKERS = {
    "uuid": ("uuid1", "uuid4", "uuid6", "uuid7"),
    "uuid_utils.compat": ("uuid1", "uuid4", "uuid6", "uuid7"),
    "pydantic_ai._uuid": ("uuid7",),
    "langgraph.checkpoint.base.id": ("uuid6",),
}
Replace = Callable[[Function], Function]
_METHODS: dict[str, Replace] = {
    "random": generators.fraction,
    "getrandbits": generators.bits,
    "gauss": generators.gauss,
    "seed": generators.seed,
    "setstate": generators.set_state,
}
_awaiting_numpy: list[RandomSequences] = []


class RandomInstrumentor(Instrumentor):
    """Records and replays random draws, UUIDs and temporary names."""

    def patchers(self) -> Mapping[str, Callable[[Any], None]]:
        """Return the patcher for each module that draws."""
        return {
            "random": self._patch_random,
            "tempfile": lambda tempfile: self.wrap(tempfile._RandomNameSequence, "__next__", functions.temporary_name),
            "numpy.random.bit_generator": lambda module: self.wrap(module, "randbits", functions.numpy_entropy),
            "numpy.random": self._patch_numpy,
            **{module: functools.partial(self._patch_uuids, names) for module, names in _UUID_MAKERS.items()},
        }

    @contextlib.contextmanager
    def attached_to(self, episode: Episode) -> Iterator[None]:
        """Give an episode its sequences of draws."""
        if not episode.has_tape and "random_seed" not in episode.plan.options:
            yield
            return
        with functions.stores.including(store := RandomSequences(episode)), contextlib.ExitStack() as stack:
            if "numpy.random" in self._patched:
                _follow_numpy(sys.modules["numpy.random"], [store])
            else:
                _awaiting_numpy.append(store)
                stack.callback(_awaiting_numpy.remove, store)
            yield

    def _patch_random(self, random: Any) -> None:
        for name, replace in _METHODS.items():
            self.replace_method(random.Random, name, replace)
            # The module's functions are methods that were bound as it was imported.
            self.wrap_in_place(getattr(random, name), name, functools.partial(_bound, random, name, replace))

    def _patch_numpy(self, module: Any) -> None:
        from softprobe_instrumentors.random import numpy_state

        self.wrap(module, "seed", numpy_state.seed)
        _follow_numpy(module, _awaiting_numpy)

    def _patch_uuids(self, names: tuple[str, ...], module: Any) -> None:
        for name in names:
            self.wrap_in_place(getattr(module, name, None), name, functools.partial(functions.uuid_maker, name))


def _follow_numpy(module: Any, waiting: list[RandomSequences]) -> None:
    from softprobe_instrumentors.random import numpy_state

    for store in waiting:
        numpy_state.follow(module, store)


def _bound(random: Any, name: str, replace: Replace, original: Function) -> Function:
    if isinstance(original, BuiltinFunctionType):
        return MethodType(replace(getattr(random.Random.__mro__[1], name)), random._inst)
    return replace(original)
