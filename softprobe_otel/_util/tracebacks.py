"""Removes this package's frames from tracebacks."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from types import TracebackType
from typing import Any

from softprobe_otel._util.stack import is_own_frame

# A global of a frame of ours, with the context that the exception had before `raise` replaced it.
KEPT_CONTEXT = "__softprobe_context__"
_BUGS = (AssertionError, AttributeError, IndexError, KeyError, NameError)


def steps_of(trace: TracebackType | None) -> Iterator[TracebackType]:
    """Yield each entry of a traceback, outermost first."""
    while trace is not None:
        yield trace
        trace = trace.tb_next


def chain_of(error: BaseException) -> Iterator[BaseException]:
    """Yield an exception, its causes and contexts, and the members of any group among them, each once."""
    waiting: list[Any] = [error]
    seen = set()
    while waiting:
        if isinstance(one := waiting.pop(), BaseException) and id(one) not in seen:
            seen.add(id(one))
            yield one
            waiting += [
                one.__cause__,
                one.__context__,
                *(one.exceptions if isinstance(one, BaseExceptionGroup) else ()),
            ]


def hide_own_frames(error: BaseException) -> None:
    """Remove our frames from an exception and its chain, in place, and the contexts that only we raised and caught."""
    for one in chain_of(error):
        steps = list(steps_of(one.__traceback__))
        # Set as the interpreter does: a frozen dataclass would refuse plain assignment.
        set_field = functools.partial(BaseException.__setattr__, one)
        for step in steps:
            if KEPT_CONTEXT in step.tb_frame.f_globals:
                set_field("__context__", step.tb_frame.f_globals[KEPT_CONTEXT])
        while (context := one.__context__) is not None and context is not one.__cause__ and _is_internal(context):
            set_field("__context__", context.__context__)
        set_field("__traceback__", without_own_frames(one.__traceback__, one))


class _Boundary:
    """Removes our frames from an exception that leaves the block, the frame of the `with` statement included."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None and not isinstance(error, GeneratorExit):
            hide_own_frames(error)


# For the outermost frame of a wrapper that also runs outside any episode, where nothing is patched.
boundary = _Boundary()


def _is_internal(error: BaseException) -> bool:
    steps = list(steps_of(error.__traceback__))
    return bool(steps) and all(is_own_frame(step.tb_frame) for step in steps) and error.__context__ is not error


def without_own_frames(trace: TracebackType | None, error: BaseException | None = None) -> TracebackType | None:
    """Return a traceback without our frames. The one that is given is not changed."""
    steps = list(steps_of(trace))
    ours = [is_own_frame(step.tb_frame) for step in steps]
    if not any(ours) or (ours[-1] and type(error) in _BUGS):  # our own mistake is shown where it is
        return trace
    kept = None
    for step in reversed(steps):
        if not is_own_frame(step.tb_frame):
            kept = TracebackType(kept, step.tb_frame, step.tb_lasti, step.tb_lineno)
    return kept
