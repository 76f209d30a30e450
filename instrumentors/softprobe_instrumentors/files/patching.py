"""Wraps a function under every name that it has, since `from os import remove` and tarfile bind theirs early."""

from __future__ import annotations

import contextlib
import functools
import sys
from types import BuiltinFunctionType, ModuleType
from typing import Any

from softprobe_otel.instrumentor import Instrumentor, Wrapper

_LEFT_ALONE = ("posix", "nt", "_io", "_sqlite3", "_frozen_importlib", "_frozen_importlib_external", "os", "builtins")
_HOMES = ("posix", "nt", "io", "_io", "_sqlite3")
_bindings: dict[str, tuple[int, list[str]]] = {}  # for each module: its identity, and its names for such functions
wrappers_of: dict[int, Any] = {}  # by the identity of each function that is wrapped now


class Patches:
    """Wraps file functions, and replaces the references to them that modules already hold."""

    def __init__(self, instrumentor: Instrumentor) -> None:
        self._instrumentor = instrumentor
        self._on_removal = instrumentor.on_removal

    def wrap(self, module: ModuleType, name: str, wrapper: Wrapper) -> None:
        """Wrap a module's function, unless it is wrapped already."""
        original = getattr(module, name)
        # A test's monkeypatch may have put back our wrapper from an earlier episode.
        if getattr(original, "_self_place", None) != (module, name):
            self._instrumentor.wrap(module, name, wrapper)
            wrappers_of.setdefault(id(original), getattr(module, name))
            self._on_removal(functools.partial(wrappers_of.pop, id(original), None))

    def _replace(self, holder: Any, name: str, wrapper: Any) -> None:
        original = vars(holder)[name]
        setattr(holder, name, staticmethod(wrapper) if isinstance(original, staticmethod) else wrapper)
        self._on_removal(functools.partial(_put_back, holder, name, vars(holder)[name], original))

    def patch_early_bindings(self) -> None:
        """Replace the names under which loaded modules imported a wrapped function."""
        for name, module in list(sys.modules.items()):
            known = _bindings.get(name)
            if known is None or known[0] != id(module):
                known = (id(module), _bound_in(name, module))
                if name != "__main__" and not getattr(_namespace(module).get("__spec__"), "_initializing", False):
                    _bindings[name] = known
            for alias in known[1]:
                if (wrapper := wrappers_of.get(id(vars(module).get(alias)))) is not None:
                    self._replace(module, alias, wrapper)
        self._patch_class_attributes()

    def _patch_class_attributes(self) -> None:
        globber = getattr(sys.modules.get("glob"), "_StringGlobber", None)
        for name, method in list(vars(globber).items()) if globber else ():
            if (wrapper := wrappers_of.get(id(getattr(method, "__func__", None)))) is not None:
                self._replace(globber, name, wrapper)
        closer = getattr(sys.modules.get("tempfile"), "_TemporaryFileCloser", None)
        for method in vars(closer).values() if closer else ():
            if defaults := getattr(method, "__defaults__", None):
                method.__defaults__ = tuple(wrappers_of.get(id(default), default) for default in defaults)
                self._on_removal(functools.partial(setattr, method, "__defaults__", defaults))


def _namespace(module: object) -> dict[str, Any]:
    with contextlib.suppress(AttributeError):  # without waking a lazy module
        namespace: dict[str, Any] = object.__getattribute__(module, "__dict__")
        return namespace
    return {}


def _bound_in(name: str, module: object) -> list[str]:
    if name in _LEFT_ALONE or name.startswith(("softprobe_instrumentors", "softprobe_otel.")):
        return []
    return [
        alias
        for alias, value in list(_namespace(module).items())
        if (type(value) is BuiltinFunctionType and value.__module__ in _HOMES) or (alias == "FileIO" and name != "io")
    ]


def _put_back(holder: Any, name: str, ours: object, original: object) -> None:
    # Under another library's patch ours cannot be taken out. With no episode it only passes calls on.
    if vars(holder).get(name) is ours:
        setattr(holder, name, original)
