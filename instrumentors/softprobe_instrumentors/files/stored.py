"""Patches a function that the program stored before `sp.episode()`, as in `TOOLS = {"read": open}`.

No name leads to it, so the built-in is patched in place. A launcher starts before the program, and needs none of this.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from types import BuiltinFunctionType
from typing import Any

from softprobe_instrumentors.files.patching import wrappers_of
from softprobe_instrumentors.files.routing import was_not_taped
from softprobe_otel._util import (
    USERS_OF_REAL_FILES,
    ForkSafeLock,
    InPlacePatch,
    LockRank,
    calling_frame,
    module_of,
    patch_in_place,
)
from softprobe_otel.instrumentor import Function

_CHANGING_THE_TREE = frozenset({"remove", "unlink", "rmdir", "rename", "replace", "mkdir", "symlink"})

_lock = ForkSafeLock(LockRank.STORED_FUNCTIONS)
_patches: dict[int, InPlacePatch] = {}
_users: list[None] = []


@contextlib.contextmanager
def patched_in_place() -> Iterator[None]:
    """Keep the file built-ins patched in place while any such block is running."""
    with _lock:
        if not _users:
            _switch(True)
        _users.append(None)
    try:
        yield
    finally:
        with _lock:
            _users.pop()
            if not _users:
                _switch(False)


def _switch(on: bool) -> None:
    for key, wrapped in list(wrappers_of.items()):
        if key not in _patches and type(wrapped.__wrapped__) is BuiltinFunctionType:
            _patches[key] = patch_in_place(wrapped.__wrapped__, functools.partial(_through_patch, key))
    for patch in _patches.values():
        patch.switch(on)


def _through_patch(key: int, original: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        if module_of(calling_frame()) in USERS_OF_REAL_FILES:
            return original(*args, **kwargs)
        wrapped: Any = wrappers_of.get(key)
        if wrapped is None or (original.__name__ not in _CHANGING_THE_TREE and was_not_taped()):
            return original(*args, **kwargs)
        return wrapped._self_wrapper(original, None, args, kwargs)

    return call
