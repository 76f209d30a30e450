"""Sets attributes of a class that is written in C, which `setattr` refuses."""

import ctypes
import gc
from collections.abc import Callable
from typing import Any

_IMMUTABLE = 1 << 8
_HASH_AT = object.__basicsize__ + 13 * ctypes.sizeof(ctypes.c_void_p)
_FLAGS_AT = object.__basicsize__ + 19 * ctypes.sizeof(ctypes.c_void_p)


class Unlocked:
    """A writable view of a native class's attributes."""

    __slots__ = ("__dict__", "_kind")
    _kind: type

    def __init__(self, kind: type) -> None:
        object.__setattr__(self, "_kind", kind)
        object.__setattr__(self, "__dict__", gc.get_referents(kind.__dict__)[0])

    def __setattr__(self, name: str, value: Any) -> None:
        replaced = vars(self).get(name)  # kept alive until the interpreter's caches have let go of it
        vars(self)[name] = value
        ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyType_Modified", ctypes.pythonapi))(self._kind)
        del replaced


def hash_method_switch(kind: type, method: Any) -> Callable[[bool], None]:
    """Return a function that makes `method` the `__hash__` of a class that is written in C, or puts its own back."""
    slot = ctypes.c_void_p.from_address(id(kind) + _HASH_AT)
    in_python = type("InPython", (), {"__hash__": method})
    slots = slot.value, ctypes.c_void_p.from_address(id(in_python) + _HASH_AT).value
    methods, unlocked = (vars(kind)["__hash__"], method), Unlocked(kind)
    if ctypes.c_ulong.from_address(id(kind) + _FLAGS_AT).value != kind.__flags__:
        raise AttributeError("this Python lays out its classes in an unknown way")

    def switch(on: bool) -> None:
        slot.value = slots[on]
        setattr(unlocked, "__hash__", methods[on])  # noqa: B010

    return switch


def set_special_method(kind: type, name: str, value: Any) -> None:
    """Set a method such as `__init__` on an extension class, and update its slot. Not for core classes."""
    flags = ctypes.c_ulong.from_address(id(kind) + _FLAGS_AT)
    if flags.value != kind.__flags__:
        raise AttributeError("this Python lays out its classes in an unknown way")
    immutable = flags.value & _IMMUTABLE
    flags.value &= ~_IMMUTABLE
    try:
        setattr(kind, name, value)
    finally:
        flags.value |= immutable
