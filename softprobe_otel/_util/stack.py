"""The one walker of the call stack. `packages.py` says what the modules that it finds are to us."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Container, Iterator
from pathlib import PurePath
from types import FrameType

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_OWN = ("softprobe_otel", "softprobe_instrumentors", "wrapt")
_INSTALLED = {"site-packages", "dist-packages", "softprobe_otel", "softprobe_instrumentors"}


@functools.cache
def is_library(filename: str) -> bool:
    """Return whether code is Python's own, an installed package's or ours, and so not the application's."""
    path = PurePath(filename)
    if path.parts[-3:-1] == ("softprobe_otel", "demo"):
        return False
    return filename.startswith((_STANDARD_LIBRARY, "<frozen ")) or not _INSTALLED.isdisjoint(path.parts)


def calling_frame(skip: int = 0) -> FrameType | None:
    """Return the frame that called the function which calls this, or the one `skip` further out.

    There is none if C code made that call, as it does for an exit handler.
    """
    try:
        return sys._getframe(skip + 2)
    except ValueError:
        return None


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield a frame and then each of its callers."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def callers() -> Iterator[FrameType]:
    """Yield the callers of the function which calls this, innermost first."""
    return frames_from(calling_frame(1))


def library_callers() -> Iterator[FrameType]:
    """Yield the frames from here up to the application's own code, innermost first."""
    for frame in callers():
        if not is_library(frame.f_code.co_filename):
            return
        yield frame


def first_caller_outside(packages: Container[str]) -> FrameType | None:
    """Return the innermost caller whose module is not in `packages`. The function which calls this does not count."""
    return next((frame for frame in frames_from(calling_frame(1)) if module_of(frame) not in packages), None)


def thread_stacks() -> dict[int, Iterator[FrameType]]:
    """Return each thread's frames, innermost first, by the thread's id."""
    return {thread: frames_from(top) for thread, top in sys._current_frames().items()}


def module_of(frame: FrameType | None) -> str:
    """Return the name of the module whose code a frame runs, or "" if there is none."""
    return "" if frame is None else str(frame.f_globals.get("__name__") or "")


def is_own_frame(frame: FrameType) -> bool:
    """Return whether a frame runs this package's code, or that of wrapt, which calls our patches."""
    module = frame.f_globals.get("__name__")
    return type(module) is str and module.partition(".")[0] in _OWN and not module.startswith("softprobe_otel.demo.")
