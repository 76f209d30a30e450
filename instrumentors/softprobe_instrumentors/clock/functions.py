"""What each function of `time` and `datetime` does while it is patched."""

from __future__ import annotations

import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

from softprobe_otel._util import calling_frame, real_time
from softprobe_otel.instrumentor import Function
from softprobe_otel.readings import WALL, CallerKind, Clock, SequenceStores, bookkeepers

stores = SequenceStores()
_read = stores.read

_FLOAT_TICKS = 2**22  # all that a float holds of today's time; finer ticks would only add noise to the tape
_UTCNOW_IS_DEPRECATED = (
    "datetime.datetime.utcnow() is deprecated and scheduled for removal in a future version. "
    "Use timezone-aware objects to represent datetimes in UTC: datetime.datetime.now(datetime.UTC)."
)

# A library takes a date to show or send it, and a number of seconds to time something of its own.
_TIME = Clock("time.time", CallerKind.FRAMEWORK, WALL, _FLOAT_TICKS)
_TIME_NS = Clock("time.time_ns", CallerKind.FRAMEWORK, WALL)
_CALENDAR = Clock("time.localtime", CallerKind.LIBRARY, WALL, 1)
_NOW = Clock("datetime.now", CallerKind.LIBRARY, WALL, 10**6)


def _time(original: Function) -> Function:
    def read() -> float:
        return _read(_TIME, calling_frame(), int(original() * _FLOAT_TICKS)) / _FLOAT_TICKS  # type: ignore[no-any-return]

    return read


def _nanoseconds(clock: Clock, original: Function) -> Function:
    return lambda: _read(clock, calling_frame(), original())


def _seconds(clock: Clock, real_ns: Function, _: Function) -> Function:
    def read() -> float:
        frame = calling_frame()
        if (
            frame is None or frame.f_globals.get("__file__") in bookkeepers
        ):  # every HTTP call and loop turn times itself
            return real_ns() / 1e9  # type: ignore[no-any-return]
        return _read(clock, frame, real_ns()) / 1e9  # type: ignore[no-any-return]

    return read


def _clock_gettime(as_float: bool, original: Function) -> Function:
    clocks: dict[int, Clock] = {}

    def read(number: int, /) -> Any:
        real = real_time.clock_gettime_ns(number)
        if number not in clocks:
            timeline = {time.CLOCK_REALTIME: WALL, time.CLOCK_MONOTONIC: "monotonic"}.get(number, str(number))
            clocks[number] = Clock(f"time.clock_gettime({number})", CallerKind.APPLICATION, timeline)
        value = _read(clocks[number], calling_frame(), real)
        return value // 10**9 + value % 10**9 * 1e-9 if as_float else value

    return read


def _second(frame: FrameType | None) -> int:
    return _read(_CALENDAR, frame, int(real_time.time()))  # type: ignore[no-any-return]


def _of_seconds(original: Function) -> Function:
    """localtime, gmtime and ctime."""
    return lambda seconds=None, /: original(_second(calling_frame()) if seconds is None else seconds)


def _of_struct(position: int, original: Function) -> Function:
    """asctime and strftime."""
    return lambda *args: original(*args, *([time.localtime(_second(calling_frame()))] if len(args) == position else ()))


def _moment(frame: FrameType | None) -> float:
    return _read(_NOW, frame, real_time.time_ns() // 1000) / 1e6  # type: ignore[no-any-return]


def _now(original: Any) -> Function:
    from_timestamp = _unbound(original.__self__, "fromtimestamp")
    return lambda tz=None: from_timestamp(_moment(calling_frame()), tz)


def _today(original: Any) -> Function:
    return lambda: original.__self__.fromtimestamp(_moment(calling_frame()))


def _utcnow(original: Any) -> Function:
    kind = original.__self__

    def utcnow() -> Any:
        if sys.version_info >= (3, 12):
            warnings.warn(_UTCNOW_IS_DEPRECATED, DeprecationWarning, stacklevel=2)
        seconds, microseconds = divmod(round(_moment(calling_frame()) * 1e6), 10**6)
        return kind(*time.gmtime(seconds)[:6], microseconds)

    return utcnow


def genuine(kind: type, name: str) -> type:
    """Return the `datetime` class of this name, for which freezegun may have put in a subclass."""
    return next(base for base in kind.__mro__ if (base.__module__, base.__name__) == ("datetime", name))


def _unbound(kind: type, name: str) -> Function:
    """The C method, whatever a subclass has made of it."""
    return vars(genuine(kind, "datetime"))[name].__get__(None, kind)  # type: ignore[no-any-return]


_Replace = Callable[[Function], Function]
WALL_FUNCTIONS: dict[str, _Replace] = {
    "time": _time,
    "time_ns": partial(_nanoseconds, _TIME_NS),
    "clock_gettime": partial(_clock_gettime, True),
    "clock_gettime_ns": partial(_clock_gettime, False),
    "localtime": _of_seconds,
    "gmtime": _of_seconds,
    "ctime": _of_seconds,
    "asctime": partial(_of_struct, 0),
    "strftime": partial(_of_struct, 1),
}
METHODS: dict[str, _Replace] = {"now": _now, "utcnow": _utcnow, "today": _today}


def other_functions() -> dict[str, _Replace]:
    """Return the replacement for each function that reads another clock than the wall clock."""
    functions: dict[str, _Replace] = {}
    for name in ("perf_counter", "monotonic", "process_time", "thread_time"):
        if real_ns := getattr(real_time, f"{name}_ns", None):
            # Frameworks report durations by the first, and set timers by the others.
            clock = Clock(
                f"time.{name}", CallerKind.FRAMEWORK if name == "perf_counter" else CallerKind.APPLICATION, name
            )
            functions[name], functions[f"{name}_ns"] = partial(_seconds, clock, real_ns), partial(_nanoseconds, clock)
    return functions
