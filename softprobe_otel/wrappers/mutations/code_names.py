"""Finds the attribute names that a tool's code can use, to tell its changes from those of work that runs beside it."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from softprobe_otel._util.stack import is_library
from softprobe_otel.wrappers.mutations.contents import ATOMS, Inputs, is_applications

_ANY_NAME = {"getattr", "setattr", "delattr", "vars", "__dict__", "__setattr__", "attrgetter", "exec", "eval"}
_STARTING_WORK = frozenset(
    "gather wait wait_for as_completed shield create_task ensure_future start start_soon to_thread run_sync "  # noqa: SIM905
    "run_in_executor submit call_soon call_later add_done_callback".split()
)


class CodeNames:
    """The names in a tool's function, and in each function of the application that it can reach by name.

    `objects` are those that the call can see, whose methods it may call.
    """

    def __init__(self, inputs: Inputs, objects: Iterable[Any]) -> None:
        self._package = inputs.package
        self._names = {"__init__", "__call__", "__enter__", "__exit__", "__aenter__", "__aexit__", "__setitem__"}
        self._seen: dict[int, object] = {}
        self._namespaces: list[Any] = []
        for value in (inputs.function, *inputs.values.values(), *objects):
            self._add(value)
        size = None
        while size != (size := (len(self._names), len(self._namespaces))):
            for namespace in list(self._namespaces):
                for name in self._names.intersection(list(namespace)):
                    if name != "__init__" or id(namespace) in self._seen:  # of a class that the code names
                        self._add(namespace.get(name))

    def __contains__(self, name: object) -> bool:
        return name in self._names or str(name).startswith("__") or not self._names.isdisjoint(_ANY_NAME)

    @property
    def starts_work(self) -> bool:
        """Whether the code may start a task or thread, which goes on while the tool is suspended."""
        return not self._names.isdisjoint(_STARTING_WORK)

    def _add(self, value: Any) -> None:
        kind = type(value)
        if kind in ATOMS or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        for inner in self._inside(value, kind):
            self._add(inner)

    def _inside(self, value: Any, kind: type) -> Iterator[Any]:
        if kind is FunctionType:
            yield vars(value).get("__wrapped__")
            if is_applications(value, self._package):
                self._names.update(_names_in(value.__code__))
                self._look_in(value.__globals__, is_named=True)
                yield from (_content_of(cell) for cell in value.__closure__ or ())
        elif kind in (MethodType, staticmethod, classmethod):
            yield value.__func__
        elif kind is property:
            yield from (value.fget, value.fset, value.fdel)
        elif kind in (functools.partial, functools.cached_property):
            yield value.func
        elif kind in (dict, list, tuple):  # a table of handlers
            yield from (one for one in list(value.values() if kind is dict else value) if callable(one))
        elif kind is ModuleType:
            if isinstance(file := vars(value).get("__file__"), str) and not is_library(file):
                self._look_in(vars(value), is_named=True)
        elif issubclass(kind, type):
            self._look_in_class(value, is_named=True)
        elif is_applications(kind, self._package):
            self._look_in_class(kind, is_named=False)
            self._look_in(getattr(value, "__dict__", {}), is_named=False)

    def _look_in_class(self, kind: type, *, is_named: bool) -> None:
        """An object that exists has been initialised, so only a class that the code names brings its `__init__`."""
        if (key := -id(kind) - is_named) not in self._seen:
            self._seen[key] = kind
            for base in kind.__mro__:
                if is_applications(base, self._package):
                    self._look_in(dict(vars(base)), is_named=is_named)

    def _look_in(self, namespace: Any, *, is_named: bool) -> None:
        if id(namespace) not in self._seen:
            self._namespaces.append(namespace)
            if is_named:
                self._seen[id(namespace)] = namespace


def _content_of(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # it is empty
        return None


@functools.lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> frozenset[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return frozenset(code.co_names).union(*inner)
