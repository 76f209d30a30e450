"""Wraps a function under every name that it has, since `from os import remove` and tarfile bind theirs early."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, ModuleType
from typing import Any

import wrapt

from softprobe_otel.instrumentor import Wrapper

_LEFT_ALONE = ("posix", "nt", "_io", "_sqlite3", "_frozen_importlib", "_frozen_importlib_external", "os", "builtins")
_HOMES = ("posix", "nt", "io", "_io", "_sqlite3")
_bindings: dict[str, tuple[int, list[str]]] = {}  # for each module: its identity, and its names for such functions
wrappers_of: dict[int, Wrapped] = {}  # by the identity of each function that is wrapped now


class Wrapped(wrapt.FunctionWrapper):  # type: ignore[type-arg]
    """It is pickled and copied by name, as the function is."""

    def __reduce_ex__(self, _: object) -> Any:
        function = self.__wrapped__
        home = {"posix": "os", "nt": "os", "_io": "io", "_sqlite3": "sqlite3"}.get(
            function.__module__, function.__module__
        )
        import pkgutil

        return pkgutil.resolve_name, (f"{home}:{function.__name__}",)

    def __deepcopy__(self, _: object) -> Any:
        return self

    def __copy__(self) -> Any:
        return self

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self  # a built-in function that is a class attribute does not become a method


class Patches:
    def __init__(self, on_removal: Callable[[Callable[[], object]], None]) -> None:
        self._on_removal = on_removal

    def wrap(self, module: ModuleType, name: str, wrapper: Wrapper) -> None:
        original = getattr(module, name)
        if not isinstance(original, Wrapped):
            self._replace(module, name, wrapped := Wrapped(original, wrapper))
            wrappers_of.setdefault(id(original), wrapped)
            self._on_removal(functools.partial(wrappers_of.pop, id(original), None))

    def _replace(self, holder: Any, name: str, wrapper: Wrapped) -> None:
        original = vars(holder)[name]
        setattr(holder, name, staticmethod(wrapper) if isinstance(original, staticmethod) else wrapper)
        self._on_removal(functools.partial(_put_back, holder, name, vars(holder)[name], original))

    def reach_early_bindings(self) -> None:
        for name, module in list(sys.modules.items()):
            known = _bindings.get(name)
            if known is None or known[0] != id(module):
                known = (id(module), _bound_in(name, module))
                if name != "__main__" and not getattr(_namespace(module).get("__spec__"), "_initializing", False):
                    _bindings[name] = known
            for alias in known[1]:
                if (wrapper := wrappers_of.get(id(vars(module).get(alias)))) is not None:
                    self._replace(module, alias, wrapper)
        self._reach_into_classes()

    def _reach_into_classes(self) -> None:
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
