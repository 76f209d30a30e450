"""Renews locks and descriptors in a forked child, where the thread that held a lock no longer exists."""

import itertools
import os
import threading
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Protocol

from softprobe_otel._util.clock import real_time
from softprobe_otel._util.packages import OURS
from softprobe_otel._util.stack import module_of, thread_stacks

_PAUSE, _MOST_PAUSES = 0.005, 2000  # an import may be waiting for the thread that forks


class Renewable(Protocol):
    """An object that holds a lock or descriptor which a forked child must replace."""

    def renew_after_fork(self) -> None:
        """Replace what the child must not share with its parent. Called in the child."""


_renewables: weakref.WeakSet[Renewable] = weakref.WeakSet()
renew_in_forked_children = _renewables.add


def wait_for_our_imports() -> None:
    """Wait until no other thread is importing a module for this package.

    Call it before a fork: a half-imported module would stay locked in the child for ever.
    """
    for _ in range(_MOST_PAUSES):
        if not any(
            _is_in_our_import(stack) for thread, stack in thread_stacks().items() if thread != threading.get_ident()
        ):
            return
        real_time.sleep(_PAUSE)


def _is_in_our_import(stack: Iterator[FrameType]) -> bool:
    is_importing = False
    for frame, caller in itertools.pairwise(stack):
        is_importing = frame.f_code.co_name == "_find_and_load" or (
            is_importing and module_of(frame).startswith("importlib")
        )
        if is_importing and module_of(caller) in OURS:
            return True
    return False


def _renew_all() -> None:
    for renewable in list(_renewables):
        renewable.renew_after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_all)
