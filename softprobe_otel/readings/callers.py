"""Whose readings are taped: the application's, and those of a library that may end up in a request or in print."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import re
import sys
from enum import IntEnum
from types import FrameType
from typing import Any

from softprobe_otel._util.packages import (
    AGENT_FRAMEWORKS,
    EXPIRE_BY_THE_CLOCK,
    OURS,
    READ_FOR_BOOKKEEPING,
    READ_FOR_THEIR_CALLER,
    TRACERS,
)
from softprobe_otel._util.real_os import open_file
from softprobe_otel._util.stack import frames_from, is_library, module_of
from softprobe_otel._util.unobserved import unobserved
from softprobe_otel.bootstrap.roles import invocation


class CallerKind(IntEnum):
    """A source names the lowest of these whose readings of it are taped."""

    HELPER = -1  # reads on behalf of whoever called it
    BOOKKEEPER = 0
    TRACER = 1  # programs print and send its ids, but its spans keep the real clock
    LIBRARY = 2
    FRAMEWORK = 3
    APPLICATION = 4


_RETRYING = ("._base_client", "openai._retry")  # the generated SDKs: jitter and idempotency keys

_known: dict[str, CallerKind] = {}
bookkeepers: set[str] = set()  # files whose readings are never taped, for a quick way out
_clock_followers: set[str] = set()


def _kind_of(module: dict[str, Any]) -> CallerKind:
    """`module` is a frame's globals."""
    file = module.get("__file__")
    if not file:  # a notebook, `python -c`, or what pytest-xdist has sent to its worker
        return CallerKind.BOOKKEEPER if module.get("__name__") == "__channelexec__" else CallerKind.APPLICATION
    kind = _known.get(file)
    if kind is None:
        kind = _known[file] = _judge(str(module.get("__name__")), str(file))
        if str(module.get("__name__")) in EXPIRE_BY_THE_CLOCK or kind >= CallerKind.LIBRARY:
            _clock_followers.add(file)
        elif kind is CallerKind.BOOKKEEPER:
            bookkeepers.add(file)
    return kind


def _judge(name: str, file: str) -> CallerKind:
    if not is_library(file):
        return CallerKind.APPLICATION
    package = name.partition(".")[0]
    if name in READ_FOR_THEIR_CALLER:
        return CallerKind.HELPER
    if name == "__main__":
        package = name = _installed_program()
    if package in sys.stdlib_module_names or name in READ_FOR_BOOKKEEPING or name.endswith(_RETRYING):
        return CallerKind.BOOKKEEPER
    if package == _installed_program():
        return CallerKind.APPLICATION
    if name in TRACERS:
        return CallerKind.TRACER
    return CallerKind.FRAMEWORK if name in AGENT_FRAMEWORKS else CallerKind.LIBRARY


def _installed_program() -> str:
    """The package that `python -m` or a console script runs. It is the application, though it is installed."""
    if spec := getattr(sys.modules.get("__main__"), "__spec__", None):
        return str(spec.name.partition(".")[0])
    script = sys.argv[0] if getattr(sys, "argv", None) else ""
    if script == "-m":  # the package is still being imported
        return invocation()[1].partition(".")[0]
    return _imported_by(script) if os.path.dirname(script) == os.path.dirname(sys.executable) else ""


@functools.cache
def _imported_by(script: str) -> str:
    with contextlib.suppress(OSError), unobserved(), io.TextIOWrapper(open_file(script), errors="replace") as file:
        return "".join(re.findall(r"(?m)^from (\w+)", file.read(4096))[-1:])
    return ""


def reading_function(first: FrameType | None, needed: CallerKind) -> FrameType | None:
    """The frame that a reading made in `first` belongs to, or None if it is not to be taped."""
    for frame in frames_from(first):
        kind = _known.get(frame.f_globals.get("__file__", ""))
        if kind is None:
            kind = _kind_of(frame.f_globals)
        if kind >= needed:
            return frame
        # Our wrappers stand between others' frames; what they read themselves is their own.
        if kind >= 0 or (frame is first and module_of(frame) in OURS):
            return None
        # Such as a model's default, which is data whichever library builds the model.
        needed = min(needed, CallerKind.LIBRARY)
    return None


def follows_the_clock(frame: FrameType | None) -> bool:
    """Return whether the library in a frame, which `reading_function` has seen, may decide things by the time."""
    return frame is not None and frame.f_globals.get("__file__") in _clock_followers


def is_library_starting_up(frame: FrameType) -> bool:
    """Return whether a library reads this while it is being imported.

    A replay may import it at another time, or never.
    """
    for outer in frames_from(frame):
        if _kind_of(outer.f_globals) is CallerKind.APPLICATION:
            break
        if outer.f_code.co_name == "_call_with_frames_removed":  # importlib's, around the module's body
            return True
    return False


def name_of(frame: FrameType) -> tuple[str, str]:
    """The reader's module and function, as every checkout and Python version names them."""
    module = module_of(frame).replace("__mp_main__", "__main__")
    return module, _function_name(frame.f_code.co_qualname)


@functools.lru_cache(maxsize=1024)
def _function_name(qualified: str) -> str:
    """Comprehensions have no frame of their own since Python 3.12."""
    return re.sub(r"(^|\.<locals>\.|\.)<(list|set|dict)comp>", "", qualified) or "<module>"
