"""Renews locks and descriptors in a forked child, where the thread that held a lock no longer exists."""

import os
import sys
import weakref
from types import FrameType
from typing import Protocol

from softprobe_otel._util.clock import real_time

_PAUSE, _MOST_PAUSES = 0.005, 2000  # an import may be waiting for the thread that forks


class Renewable(Protocol):
    def renew_after_fork(self) -> None: ...


_renewables: weakref.WeakSet[Renewable] = weakref.WeakSet()
renew_in_forked_children = _renewables.add


def wait_for_our_imports() -> None:
    """Before a fork. A module that another thread has half imported would stay locked in the child for ever."""
    for _ in range(_MOST_PAUSES):
        if not any(
            _is_in_our_import(frame) for frame in sys._current_frames().values() if frame.f_globals is not globals()
        ):
            return
        real_time.sleep(_PAUSE)


def _is_in_our_import(frame: FrameType) -> bool:
    is_importing = False
    while caller := frame.f_back:
        is_importing = frame.f_code.co_name == "_find_and_load" or (is_importing and _module(frame) == "importlib")
        if is_importing and _module(caller).startswith("softprobe_"):
            return True
        frame = caller
    return False


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _renew_all() -> None:
    for renewable in list(_renewables):
        renewable.renew_after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_all)
