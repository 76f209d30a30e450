"""Names a class on a tape, and finds it again among the classes that the program has already loaded."""

import functools
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any


def class_name(kind: type) -> str:
    """Return the class's name on a tape, as `module:qualified.name`."""
    module = "__main__" if kind.__module__ == "__mp_main__" else kind.__module__
    return f"{module}:{kind.__qualname__}"


def find_class(name: str, base: type = object) -> type | None:
    """Return the loaded subclass of `base` with this name, or None.

    It never imports, and runs no `__getattr__`: a tape is data.
    """
    module, _, qualified = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in qualified.split("."):
        found = vars(found).get(part) if isinstance(found, types.ModuleType | type) else None
    if not isinstance(found, type) or class_name(found) != name:
        # It was defined inside a function, or is not exported under its own name. The newest is the one in use.
        short = qualified.rpartition(".")[2]
        named = [kind for kind in _subclasses(base) if kind.__name__ == short and class_name(kind) == name]
        found = named[-1] if named else None
    # A finalizer is code that building an object would run.
    return found if found and issubclass(found, base) and not hasattr(found, "__del__") else None


def _subclasses(base: type) -> Iterator[type]:
    seen: set[int] = set()
    waiting: list[Any] = [base]
    while waiting:
        children: list[type] = type.__subclasses__(waiting.pop())
        for kind in children:
            if id(kind) not in seen:
                seen.add(id(kind))
                waiting.append(kind)
                yield kind


def slots_of(kind: type) -> Mapping[str, Any]:
    """Return the descriptors of the fields outside `__dict__`: `__slots__`, and members of built-in exceptions."""
    return _slots_of(kind)


@functools.lru_cache(maxsize=256)
def _slots_of(kind: type) -> Mapping[str, Any]:
    return {
        name: member
        for base in reversed(kind.__mro__)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType) and name not in ("__weakref__", "__suppress_context__")
    }


def state_of(value: object) -> dict[str, Any]:
    """Return an object's fields, from its `__dict__` and its slots. No property runs."""
    state = dict(getattr(value, "__dict__", {}))
    for name, member in slots_of(type(value)).items():
        try:
            state[name] = member.__get__(value)
        except AttributeError:  # the slot is empty
            continue
    return state


def restore_state(value: object, state: dict[str, Any]) -> None:
    """Set fields directly: no constructor, validator, property or `__setattr__` runs."""
    slots = slots_of(type(value))
    for name, field in state.items():
        if name in slots:
            slots[name].__set__(value, field)
        else:
            object.__getattribute__(value, "__dict__")[name] = field
