"""UUIDs, temporary names and seeds. Each is always made for real too, as it would be without us."""

from __future__ import annotations

import functools
import random
import sys
from typing import Any

from softprobe_instrumentors.random.sequences import Draw
from softprobe_otel._util import calling_frame
from softprobe_otel.instrumentor import Function, unobserved
from softprobe_otel.readings import (
    CallerKind,
    Names,
    Numbers,
    SequenceStore,
    SequenceStores,
    Source,
    reading_function,
)

stores = SequenceStores()

_NUMPY_SEED = Numbers("numpy.random.default_rng", CallerKind.APPLICATION)
_TEMPORARY = Names("tempfile.name", CallerKind.LIBRARY, "[a-z0-9_]{8}")
_NAME_LETTERS = "abcdefghijklmnopqrstuvwxyz0123456789_"


def draw(source: Source, frame: Any, drawn: Draw, seed: str | None = None, store: SequenceStore | None = None) -> Any:
    """Return the value that the code in `frame` gets for a draw."""
    value = stores.read(source, frame, drawn, seed, store)
    return drawn.real if value is drawn else value


def entropy(source: Source, frame: Any, real: int) -> int:
    """Return the seed that a generator gets in place of one from the system."""
    return draw(source, frame, Draw(real, lambda generator: generator.getrandbits(128)))  # type: ignore[no-any-return]


def numpy_entropy(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Wrap the function that gives numpy's generators their seeds."""
    return entropy(_NUMPY_SEED, calling_frame(), wrapped(*args, **kwargs))


def temporary_name(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Wrap the function that makes up the names of `tempfile`."""
    with unobserved():
        real = wrapped(*args, **kwargs)
    frame = calling_frame()
    if frame is None or frame.f_code.co_name == "_get_default_tempdir":  # a probe, made once in a process
        return real
    return draw(_TEMPORARY, frame, Draw(real, lambda generator: "".join(generator.choices(_NAME_LETTERS, k=8))))


@functools.cache
def _uuids(name: str) -> Source:
    return Names(f"uuid.{name}", CallerKind.TRACER, "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def _invent_uuid4(generator: random.Random) -> str:
    return str(sys.modules["uuid"].UUID(int=generator.getrandbits(128), version=4))


def uuid_maker(name: str, original: Function) -> Function:
    """Return the replacement for a function that makes UUIDs."""
    source, invent = _uuids(name), _invent_uuid4 if name == "uuid4" else None

    def make(*args: Any, **kwargs: Any) -> Any:
        frame = reading_function(calling_frame(1), source.needs)  # past the function's own frame
        if frame is None:
            return original(*args, **kwargs)
        with unobserved():
            real = original(*args, **kwargs)
        value = draw(source, frame, Draw(encoded := str(real), invent))
        return real if value == encoded else type(real)(value)

    return make
