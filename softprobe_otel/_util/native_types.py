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


def set_hash_method(kind: type, method: Any) -> Callable[[], None]:
    """Set `__hash__` on any class that is written in C, and return the function that undoes it."""
    slot = ctypes.c_void_p.from_address(id(kind) + _HASH_AT)
    in_python = type("InPython", (), {"__hash__": method})
    original, original_slot = vars(kind)["__hash__"], slot.value
    if ctypes.c_ulong.from_address(id(kind) + _FLAGS_AT).value != kind.__flags__:
        raise AttributeError("this Python lays out its classes in an unknown way")

    def undo() -> None:
        slot.value = original_slot
        setattr(unlocked, "__hash__", original)  # noqa: B010

    setattr(unlocked := Unlocked(kind), "__hash__", method)  # noqa: B010
    slot.value = ctypes.c_void_p.from_address(id(in_python) + _HASH_AT).value
    return undo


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
