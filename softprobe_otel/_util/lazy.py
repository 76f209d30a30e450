"""Keeps start-up short: puts off a pattern's compilation, a library's own heavy imports, and garbage collection."""

from __future__ import annotations

import builtins
import contextlib
import functools
import gc
import importlib
import re
import types
from collections.abc import Callable, Iterator
from typing import Any, AnyStr, cast

# For each module of a library, names that it imports at its top and uses only in functions that we do not call.
_SELDOM_USED = {
    "wrapt.synchronization": {"asyncio"},
    "importlib.metadata": {"_adapters"},  # which imports email
    "opentelemetry.sdk.resources": {"psutil"},
    "opentelemetry.instrumentation.instrumentor": {
        "_OpenTelemetrySemanticConventionStability",
        "DependencyConflict",
        "DependencyConflictError",
        "get_dependency_conflicts",
    },
}


def lazy_pattern(pattern: AnyStr, flags: int = 0) -> re.Pattern[AnyStr]:
    """Has the methods of `re.compile(pattern)`, and is compiled at its first use. It is no argument for `re.sub`."""
    return cast("re.Pattern[AnyStr]", _Pattern(pattern, flags))


class _Pattern:
    def __init__(self, pattern: str | bytes, flags: int) -> None:
        self.pattern, self._flags = pattern, flags

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # a tool that looks through every module's objects
            raise AttributeError(name)
        setattr(self, name, value := getattr(re.compile(self.pattern, self._flags), name))
        return value


@contextlib.contextmanager
def lean_imports() -> Iterator[None]:
    """A library that is imported in here gets its seldom used names when it first uses them.

    No other importer is affected, in any thread, and `sys.modules` holds nothing but real modules.
    """
    real: Callable[..., Any] = builtins.__import__

    def lean(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        seldom = _SELDOM_USED.get(globals.get("__name__", "")) if isinstance(globals, dict) else None
        if not seldom or seldom.isdisjoint(fromlist or [name]):
            return real(name, globals, locals, fromlist, level)
        if not fromlist:
            return _StandIn(globals, functools.partial(real, name))

        def load(member: str) -> Any:
            if not name:  # `from . import member` would find the stand-in in its package, and import nothing
                return importlib.import_module(f".{member}", globals["__package__"])
            return getattr(real(name, globals, None, [member], level), member)

        return types.SimpleNamespace(
            **{one: _StandIn(globals, functools.partial(load, one)) if one in seldom else load(one) for one in fromlist}
        )

    builtins.__import__ = lean
    try:
        yield
    finally:
        if builtins.__import__ is lean:  # or else another hook lies over ours, and still calls it
            builtins.__import__ = real


class _StandIn:
    """At its first use it gives way to the real thing."""

    def __init__(self, namespace: dict[str, Any], load: Callable[[], Any]) -> None:
        self._namespace, self._load = namespace, load

    def _real(self) -> Any:
        real = self._load()
        self._namespace.update({name: real for name, value in self._namespace.copy().items() if value is self})
        return real

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._real(), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._real()(*args, **kwargs)


@contextlib.contextmanager
def collector_paused(*, all_will_last: bool = False) -> Iterator[None]:
    """Imports make many objects and no garbage, so each collection among them is wasted.

    Before a program has started, `all_will_last`: they go straight to the oldest generation.
    """
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if all_will_last and not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
        if was_on:
            gc.enable()
