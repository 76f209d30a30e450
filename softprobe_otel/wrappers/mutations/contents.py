"""Reads what an object holds, one level deep, without running any of its code."""

from __future__ import annotations

import array
import collections
import enum
import functools
import io
import operator
import sys
import zlib
from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct

from softprobe_otel._util.stack import is_library
from softprobe_otel.serialization.classes import state_of
from softprobe_otel.serialization.values import is_record

# `bytes` is an array or a file in memory, of which only a checksum is taken.
Kind = Literal["keys", "attributes", "items", "members", "bytes"]

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_PLAIN_HOLDERS = ("collections", "argparse")  # UserDict, ChainMap, Namespace and the like
_SEQUENCES: tuple[Any, ...] = (list, tuple, collections.deque, bytearray)
_LARGEST_SUMMED = 16 << 20


class Inputs(Struct):
    """The objects that a call can change: its arguments by name, `self` among them."""

    values: dict[str, Any]
    function: Callable[..., Any]
    package: str = ""  # the tool's own, whose classes are looked into even if it is installed


class Contents(Struct, gc=False):
    """A shallow copy of an object: a list for `items`, and else a dict."""

    kind: Kind
    held: Any


def contents_of(value: Any, package: str) -> Contents | None:
    """Return what an object holds, or None for one that cannot change or is a library's own affair."""
    kind: type = type(value)
    return _reader_for(kind, package)(value)


@functools.lru_cache(maxsize=256)
def _reader_for(kind: type, package: str) -> Callable[[Any], Contents | None]:
    if kind in ATOMS or issubclass(kind, enum.Enum):
        return lambda _: None
    if issubclass(kind, dict):
        return lambda value: Contents("keys", dict(dict_base(value).items(value)))
    if bases := [base for base in _SEQUENCES if issubclass(kind, base)]:
        return lambda value: Contents("items", list(bases[0].__iter__(value)))
    if issubclass(kind, set):
        return lambda value: Contents("members", dict.fromkeys(set.copy(value)))
    if issubclass(kind, type):
        return lambda cls: Contents("attributes", _class_variables(cls)) if is_applications(cls, package) else None
    if kind in (io.StringIO, io.BytesIO, array.array) or (kind.__module__, kind.__name__) == ("numpy", "ndarray"):
        return lambda value: Contents("bytes", {"checksum": _checksum(value)})
    if is_applications(kind, package):
        return lambda value: Contents("attributes", state_of(value) | {"__class__": kind})
    if is_record(kind) or kind.__module__ in _PLAIN_HOLDERS:
        return lambda value: Contents("attributes", state_of(value))
    return lambda _: None


def dict_base(value: dict[Any, Any]) -> Any:
    """Return the built-in class whose methods work on this dict."""
    return collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict


def is_applications(defined: Any, package: str) -> bool:
    """Return whether a class or function is the application's, and not Python's or an installed library's."""
    module = getattr(defined, "__module__", None)
    if not isinstance(module, str) or module.partition(".")[0] in sys.stdlib_module_names:
        return False
    if module in ("__main__", "__mp_main__") or module.partition(".")[0] == package:
        return True
    if module not in sys.modules:  # it was loaded by its path, or made up by an extension
        members = vars(defined).values() if isinstance(defined, type) else [defined]
        codes = [member.__code__ for member in members if type(member) is type(contents_of)]
        return any(not is_library(code.co_filename) for code in codes)
    file = object.__getattribute__(sys.modules[module], "__dict__").get("__file__")
    return isinstance(file, str) and not is_library(file)


def _class_variables(kind: type) -> dict[str, Any]:
    variables = {
        name: value
        for name, value in list(vars(kind).items())
        if not name.startswith(("__", "_abc_")) and not hasattr(type(value), "__get__")
    }
    return variables | {"__bases__": kind.__bases__}


def _checksum(value: Any) -> int:
    kind = type(value)
    try:
        if kind is io.StringIO:
            return hash(value.getvalue())
        if kind is io.BytesIO:
            return zlib.crc32(value.getvalue())
        with memoryview(value) as view:
            return zlib.crc32(view.tobytes()) if view.nbytes <= _LARGEST_SUMMED else view.nbytes
    except ValueError:  # it is closed, or has a type of item that no buffer has
        return -1


def is_same(one: Any, other: Any) -> bool:
    """Return whether two held values are one object, or equal plain values."""
    return one is other or (type(one) is type(other) and type(one) in ATOMS and one == other)


def changed_keys(before: dict[Any, Any], after: dict[Any, Any]) -> list[Any]:
    """Return the keys that were set, and then those that were removed."""
    changed = [key for key, value in after.items() if key not in before or not is_same(before[key], value)]
    return changed + [key for key in before if key not in after]


def is_unchanged(before: Contents, after: Contents) -> bool:
    """Return whether two copies of one object agree. The order of a dict's keys counts."""
    old, new = before.held, after.held
    if len(old) != len(new):
        return False
    is_identical = all(map(operator.is_, old, new))
    if before.kind == "items":
        return is_identical or all(map(is_same, old, new))
    if is_identical and all(map(operator.is_, old.values(), new.values())):
        return True
    return not changed_keys(old, new) and (before.kind != "keys" or all(map(is_same, old, new)))
