"""Deadlines that the application gives to asyncio, whose clock stays real while `time.monotonic()` is replayed."""

from __future__ import annotations

import math
from types import FrameType
from typing import Any

from softprobe_instrumentors.clock.functions import stores
from softprobe_instrumentors.clock.sequences import DEADLINE
from softprobe_otel._util import calling_frame
from softprobe_otel.instrumentor import Function


def timeout_at(original: Function) -> Function:
    """Return `asyncio.timeout_at` with its deadline moved to the real clock."""
    return lambda when: original(_on_real_clock(when, calling_frame(1)))  # past the function's own frame


def method(original: Function) -> Function:
    """Return `Timeout.reschedule` or a loop's `call_at` with its deadline moved to the real clock."""

    def at(self: Any, when: Any, *args: Any, **kwargs: Any) -> Any:
        return original(self, _on_real_clock(when, calling_frame()), *args, **kwargs)

    return at


def _on_real_clock(when: Any, frame: FrameType | None) -> Any:
    if type(when) is not float or not math.isfinite(when * 1e9):
        return when
    ticks = round(when * 1e9)
    moved = stores.read(DEADLINE, frame, ticks)
    return when if moved == ticks else moved / 1e9
