"""Finds the objects through which a process can read a clock, including those that it has bound already."""

from __future__ import annotations

import datetime
import gc
import time
from types import BuiltinFunctionType
from typing import Any

from softprobe_instrumentors.clock.functions import METHODS, WALL_FUNCTIONS, genuine, other_functions
from softprobe_otel._util import ForkSafeLock, InPlacePatch, LockRank, Unlocked, patch_in_place


class ClockPatches:
    """The patches of all clock functions. Making one searches the heap, so a process makes only one."""

    def __init__(self) -> None:
        self._lock = ForkSafeLock(LockRank.CLOCK_PATCHES)
        self._wall: list[InPlacePatch] = []
        self._others: list[InPlacePatch] = []
        self._wall_is_on = False
        date, moment = genuine(datetime.date, "date"), genuine(datetime.datetime, "datetime")
        kinds = _with_subclasses(date)
        others = other_functions()
        # The module's own attributes may be mocks by now, and each `datetime.now` so far was an object of its own.
        found = [*gc.get_referrers(time, *kinds), *vars(time).values()]  # gc.freeze() hides objects from the search
        for function in {id(f): f for f in found if type(f) is BuiltinFunctionType}.values():
            name = function.__name__
            if function.__self__ is time and name in others:
                self._others.append(patch_in_place(function, others[name]))
            elif function.__self__ is time and name in WALL_FUNCTIONS:
                self._wall.append(patch_in_place(function, WALL_FUNCTIONS[name]))
            elif name in METHODS and any(function.__self__ is kind for kind in kinds):
                self.add_method(function)
        for kind, name in ((moment, "now"), (moment, "utcnow"), (date, "today")):
            setattr(Unlocked(kind), name, _SharedMethod(vars(kind)[name], self))

    def add_method(self, method: Any) -> None:
        """Patch one more bound method of `datetime` or `date`."""
        with self._lock:
            self._wall.append(patch := patch_in_place(method, METHODS[method.__name__]))
            patch.switch(self._wall_is_on)

    def switch(self, *, wall: bool, others: bool) -> None:
        """Switch the patches of the wall clock, and those of the other clocks, on or off."""
        with self._lock:
            self._wall_is_on = wall
            for patch in self._wall:
                patch.switch(wall)
            for patch in self._others:
                patch.switch(others)


def _with_subclasses(kind: type) -> list[type]:
    children: list[type] = type.__subclasses__(kind)
    return [kind, *(below for child in children for below in _with_subclasses(child))]


class _SharedMethod:
    """Gives out the genuine class method, but the same object each time, so that it can be patched later.

    It stays in the class for good. Otherwise each episode would have to search the heap again.
    """

    def __init__(self, descriptor: Any, patches: ClockPatches) -> None:
        self._descriptor = descriptor
        self._patches = patches
        self._methods: dict[type, Any] = {}

    def __get__(self, instance: object, kind: type) -> Any:
        method = self._methods.get(kind)
        if method is None:
            method = self._methods[kind] = self._descriptor.__get__(None, kind)
            self._patches.add_method(method)
        return method
