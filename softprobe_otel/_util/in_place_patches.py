"""Changes what a function object does, in place.

Replacing `time.time` would miss `from time import time` and `default_factory=datetime.now`, when they ran first. The
object itself is all that those share, and pydantic keeps it where no Python code can rebind it.
"""

from __future__ import annotations

import _thread
import ctypes
import sys
import weakref
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import wrapt

from softprobe_otel._util.native_types import hash_method_switch

Function = Callable[..., Any]

_FASTCALL_WITH_KEYWORDS = 0x80 | 0x02
_HEADER = object.__basicsize__
_address = ctypes.c_void_p
# Prototypes of our own: setting `argtypes` on those of `pythonapi` would change them for the whole program.
_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, _address, _address, _address)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)
_keep_for_ever = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))


class _MethodDef(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", _address), ("flags", ctypes.c_int), ("doc", _address))


def _fields(target: object) -> Any:
    """The five pointers that follow an object's header."""
    return (_address * 5).from_address(id(target) + _HEADER)


class InPlacePatch:
    """A switchable patch of a function object. While it is on, calling `function` calls `replace(original)`."""

    def switch(self, on: bool) -> None:
        """Turn the patch on or off."""
        raise NotImplementedError


def _switch_all_off(_: object) -> None:
    if sys.is_finalizing():
        for patch in _all:
            patch.switch(False)
        _switch_hash(False)


# As Python shuts down it blanks our modules, and a finalizer may read the clock later than that. It first empties
# sys.modules, which frees this module. An exit handler would come before those of the program.
_all: list[InPlacePatch] = []
_shutdown = weakref.ref(sys.modules.setdefault(f"{__name__}_end", ModuleType(f"{__name__}_end")), _switch_all_off)


def patch_in_place(function: Any, replace: Callable[[Function], Function]) -> InPlacePatch:
    """Return a new patch, switched off, of a built-in, a bound method or a Python function that is no closure."""
    kind = {BuiltinFunctionType: _OfBuiltin, MethodType: _OfMethod, FunctionType: _OfFunction}[type(function)]
    patch: InPlacePatch = kind(function, replace)
    _all.append(patch)
    return patch


_patches: dict[int, InPlacePatch] = {}


def patch_for(function: Any, name: str, replace: Callable[[Function], Function]) -> InPlacePatch | None:
    """Return the one patch of `function`, or None if it is of a kind that cannot be patched or is not named `name`."""
    kind = type(function)
    is_plain = kind in (BuiltinFunctionType, MethodType) or (kind is FunctionType and not function.__closure__)
    if not is_plain or function.__name__ != name:
        return None
    if id(function) not in _patches:
        _patches[id(function)] = patch_in_place(function, replace)
    return _patches[id(function)]


class _OfBuiltin(InPlacePatch):
    """CPython runs a built-in as `code(self, args, count, names)`, which is also how PyObject_Vectorcall is called.

    With that as its code and the replacement as its self, no ctypes callback is in the way to swallow an exception.
    """

    def __init__(self, function: Any, replace: Callable[[Function], Function]) -> None:
        self._function = function
        self._fields = fields = _fields(function)
        _hashes.setdefault(id(function), hash(function))
        definition, owner, module, _, vectorcall = fields
        if owner != id(function.__self__) or BuiltinFunctionType.__basicsize__ != ctypes.sizeof(fields) + _HEADER:
            raise AttributeError("this Python lays out its built-in functions in an unknown way")
        receiver = _receiver(function.__self__, replace(_new_builtin(definition, owner, module)))
        real = _MethodDef.from_address(definition)
        code = ctypes.cast(ctypes.pythonapi.PyObject_Vectorcall, _address)
        ours = _MethodDef(real.name, code, _FASTCALL_WITH_KEYWORDS, real.doc)
        for needed in (ours, receiver, receiver):  # one of these is the reference that `function` will own
            _keep_for_ever(needed)
        self._states = (definition, owner, vectorcall), (ctypes.addressof(ours), id(receiver), _fields(sorted)[4])

    def switch(self, on: bool) -> None:
        fields = self._fields
        fields[0], fields[1], fields[4] = self._states[on]  # no other thread runs within this statement


_hashes: dict[int, int] = {}  # by the identity of each built-in that has a patch


def _hash(function: Any, real: Any = BuiltinFunctionType.__hash__) -> Any:
    """A built-in's hash is made of the fields that a patch changes, so sets and dictionaries would lose it."""
    return _hashes.get(id(function)) or real(function)


_switch_hash = hash_method_switch(BuiltinFunctionType, _hash)
_switch_hash(True)


def _receiver(owner: Any, replacement: Function) -> object:
    """Return the object that replaces `__self__`. The function is still printed and pickled as it was."""
    members = {
        "__call__": staticmethod(replacement),
        "__getattr__": staticmethod(lambda name: getattr(owner, name)),
        "__reduce__": staticmethod(lambda: (next, (iter((owner,)),))),
    }
    if isinstance(owner, ModuleType):
        return type("module", (ModuleType,), members)(owner.__name__)
    return type(getattr(owner, "__name__", type(owner).__name__), (), members)()


class _OfMethod(InPlacePatch):
    def __init__(self, method: MethodType, replace: Callable[[Function], Function]) -> None:
        self._method = method
        self._fields = _fields(method)
        original: Any = method.__func__
        if self._fields[0] != id(original):
            raise AttributeError("this Python lays out its bound methods in an unknown way")
        replacement: Any = replace(original)
        replacement.__name__, replacement.__wrapped__ = original.__name__, original
        for needed in (replacement, replacement):
            _keep_for_ever(needed)
        self._states = id(original), id(replacement)

    def switch(self, on: bool) -> None:
        self._fields[0] = self._states[on]


def _forward(*args: Any, **kwargs: Any) -> Any:
    replacement: Any = "the replacement"
    return replacement.call(*args, **kwargs)


class _Constant:
    def __init__(self, call: Function) -> None:
        self.call = call


class _OfFunction(InPlacePatch):
    def __init__(self, function: FunctionType, replace: Callable[[Function], Function]) -> None:
        self._function = function
        original = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__)
        original.__kwdefaults__, original.__annotations__ = function.__kwdefaults__, function.__annotations__
        self._original = original
        code, constant = _forward.__code__, _Constant(replace(original))
        constants = tuple(constant if known == "the replacement" else known for known in code.co_consts)
        self._states = function.__code__, code.replace(co_consts=constants, co_name=function.__name__)

    def switch(self, on: bool) -> None:
        self._function.__code__ = self._states[on]
        if on:
            vars(self._function)["__wrapped__"] = self._original  # for inspect.signature
        else:
            vars(self._function).pop("__wrapped__", None)


_creating = _thread.allocate_lock()


def _with_native_hash(create: Function) -> Function:
    """A new interpreter makes its `__hash__` from the slot that all share, and with ours there would call itself."""

    def created(*args: Any, **kwargs: Any) -> Any:
        with _creating:
            _switch_hash(False)
            try:
                return create(*args, **kwargs)
            finally:
                _switch_hash(True)

    return created


def _patch_interpreters(module: Any) -> None:
    if patch := patch_for(getattr(module.create, "__wrapped__", module.create), "create", _with_native_hash):
        patch.switch(True)


for _name in ("_interpreters", "_xxsubinterpreters"):  # the second is its name before Python 3.13
    wrapt.register_post_import_hook(_patch_interpreters, _name)
