"""The local time zone. A recording made in one must give the same `datetime.now()` and `date.today()` in another."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import time
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
from msgspec import Struct

from softprobe_otel._util.clock import wall_ns

_NAME = re.compile(r"[A-Za-z][\w+-]*(/[\w+-]+){0,2}", re.ASCII)
_overrides: list[tuple[str, str | None]] = []  # a recorded zone, and the TZ that the program sees meanwhile


class Zone(Struct, frozen=True):
    """A time zone, as a tape holds it."""

    name: str  # in the tz database, if that is known
    abbreviation: str
    offset: int  # seconds east of UTC
    at: int  # the hour since 1970 in which that was so

    def is_local(self) -> bool:
        """Return whether this process's zone agrees with this one."""
        local = time.localtime(self.at * 3600)
        return bool(local.tm_gmtoff == self.offset and local.tm_zone == self.abbreviation)

    def tz_values(self) -> Iterator[str]:
        """Values for TZ: the name, then a fixed offset for a machine that lacks that zone. Never a path."""
        if _NAME.fullmatch(self.name):
            yield self.name
        abbreviation = self.abbreviation if re.fullmatch(r"[A-Za-z0-9+-]{3,9}", self.abbreviation) else "LOCAL"
        minutes, seconds = divmod(abs(self.offset), 60)
        yield f"<{abbreviation}>{'-' if self.offset > 0 else '+'}{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def local_zone() -> Zone:
    """Return this process's time zone."""
    hour = wall_ns() // (3600 * 10**9)
    local = time.localtime(hour * 3600)
    name = os.environ.get("TZ", _system_zone()).rpartition("zoneinfo/")[2].lstrip(":")
    return Zone(name if _NAME.fullmatch(name) else "", local.tm_zone, local.tm_gmtoff, hour)


@functools.cache
def _system_zone() -> str:
    return os.path.realpath("/etc/localtime")


@contextlib.contextmanager
def in_zone(recorded: Any) -> Iterator[None]:
    """Put the whole process in the recorded zone, if it is in another. `os.environ` does not show it."""
    try:
        zone = msgspec.convert(recorded, Zone)
        stays = zone.is_local() or not hasattr(time, "tzset")
    except (ValueError, OverflowError, OSError):
        stays = True
    if stays:
        yield
        return
    outer, _overrides[:] = _overrides[:], []  # so that `restore_zone` does not undo this
    for tz_value in zone.tz_values():
        _set(tz_value)
        if zone.is_local():
            break
    _overrides[:] = [*outer, override := (tz_value, os.environ.get("TZ"))]
    try:
        yield
    finally:
        _overrides.remove(override)
        _set(_overrides[-1][0] if _overrides else os.environ.get("TZ"))


def restore_zone(tzset: Callable[[], None]) -> Callable[[], None]:
    """Wrap `time.tzset`, so that a program which goes back to its first TZ is in the recorded zone again."""

    def in_recorded_zone() -> None:
        if _overrides and os.environ.get("TZ") == _overrides[-1][1]:
            os.putenv("TZ", _overrides[-1][0])
        tzset()

    return in_recorded_zone


def _set(tz_value: str | None) -> None:
    if tz_value is None:
        os.unsetenv("TZ")
    else:
        os.putenv("TZ", tz_value)
    time.tzset()
