"""Names the arguments of a decorated call, whether they were passed by position or by keyword."""

from __future__ import annotations

import contextlib
import enum
import inspect
import pathlib
import uuid
import weakref
from collections.abc import Callable
from typing import Any

from softprobe_otel.episodes.episode import Episode
from softprobe_otel.serialization.classes import class_name, state_of
from softprobe_otel.serialization.values import UNKEYABLE, key_of
from softprobe_otel.tape.format import digest_of, encode_sorted

_Parameter = inspect.Parameter
_IDENTIFYING = (str, int, enum.Enum, uuid.UUID, pathlib.PurePath)
_receivers: dict[int, dict[str, Any]] = {}


class Arguments:
    """Turns the arguments of one function's calls into the values that they are matched by."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._signature = inspect.signature(function)
        parameters = self._signature.parameters.values()
        self._names = tuple(self._signature.parameters)
        is_simple = all(p.kind is _Parameter.POSITIONAL_OR_KEYWORD for p in parameters)
        self._count = len(self._names) if is_simple else -1  # how many arguments fill it in order
        self._defaults = {p.name: p.default for p in parameters if p.default is not _Parameter.empty}
        self._receiver = self._names[0] if self._names[:1] in (("self",), ("cls",)) else None
        self._bound_to = getattr(function, "__self__", None) if inspect.ismethod(function) else None

    def read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the arguments by name, defaults and `self` included: encoded for matching, and as they are.

        Raises TypeError if they do not fit.
        """
        named = dict(zip(self._names, args))  # noqa: B905 - `strict=False` doubles the cost
        if kwargs or len(args) != self._count:
            named = self._by_name(named, args, kwargs)
        receiver = named.pop(self._receiver) if self._receiver else self._bound_to
        key = {}
        for name, value in named.items():
            key[name] = encoded = key_of(value)
            if type(encoded) is dict and UNKEYABLE in encoded and self._defaults.get(name, _Parameter.empty) is value:
                del key[name]  # a sentinel, or a client: leaving it out says all there is to say
        if receiver is not None and (identity := _identity(receiver)):
            key["self"] = identity
        return key, named if receiver is None else {"self": receiver} | named

    def _by_name(self, positional: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Bind the arguments to their names. `Signature.bind` is slow, so it is the last resort."""
        named = self._defaults | positional | kwargs
        if (
            len(args) <= self._count
            and named.keys() == self._signature.parameters.keys()
            and kwargs.keys().isdisjoint(positional)
        ):
            return named
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.arguments


def _identity(receiver: object) -> dict[str, Any]:
    """Return what tells one `self` from another: its public strings, integers and ids, as first seen.

    Later changes do not count, so a counter that the object keeps cannot cause a miss.
    """
    if isinstance(receiver, type):
        return {"class": class_name(receiver)}
    if (identity := _receivers.get(id(receiver))) is None:
        identity = _identifying(receiver)
        with contextlib.suppress(TypeError):  # it has __slots__ and no weak references
            weakref.finalize(receiver, _receivers.pop, id(receiver), None)
            _receivers[id(receiver)] = identity
    return identity


def _identifying(receiver: object) -> dict[str, Any]:
    return {
        name: key_of(value)
        for name, value in state_of(receiver).items()
        if not name.startswith("_") and isinstance(value, _IDENTIFYING) and not isinstance(value, bool)
    }


def changed_identity(episode: Episode, receiver: object) -> list[str] | None:
    """Return `NAME DIGEST` for each identifying field that has changed since the first call, and so is not matched.

    Integers are left out, since most are counters.
    """
    if (first := _receivers.get(id(receiver))) is None:
        return None
    return [
        f"{name} {digest_of(episode.keys.name(encode_sorted(value).decode()).encode())[-8:]}"
        for name, value in _identifying(receiver).items()
        if value != first.get(name) and not isinstance(value, int)
    ]
