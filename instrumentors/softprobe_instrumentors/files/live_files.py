"""Checks the data on its way to a real file that a `live` rule lets a replay write."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from softprobe_otel._util import private_copy
from softprobe_otel.instrumentor import Episode

if TYPE_CHECKING:
    import os
else:
    os = private_copy("os")


class WriteCheck(Protocol):
    """What `View.write_check` returns."""

    episode: Episode

    def is_open_as(self, descriptor: int) -> bool:
        """Return whether the descriptor is open on the checked file."""

    def allows(self, data: bytes) -> bool:
        """Return whether the data may be written."""


checks: dict[int, WriteCheck] = {}  # by descriptor


def watch(descriptor: int, check: WriteCheck, switch_descriptor_calls: Callable[[], None]) -> None:
    """Check what is written to a descriptor until its episode ends."""

    def forget() -> None:
        if descriptor in checks and checks[descriptor].episode is check.episode:
            del checks[descriptor]
        switch_descriptor_calls()

    if descriptor not in checks or checks[descriptor].episode is not check.episode:
        check.episode.at_end.callback(forget)
    checks[descriptor] = check
    switch_descriptor_calls()


def _check_of(descriptor: Any) -> WriteCheck | None:
    check = checks.get(descriptor) if type(descriptor) is int else None
    return check if check and check.is_open_as(descriptor) else None


def guard(file: Any) -> None:
    """Check the writes of a new file object, if its descriptor is watched. The guard outlasts the episode."""
    buffer = getattr(file, "buffer", file)
    raw = getattr(buffer, "raw", buffer)
    if hasattr(raw, "closefd") and (check := _check_of(raw.fileno())):
        raw.write = functools.partial(_write, weakref.ref(raw), type(raw).write, check)


def _write(raw: Callable[[], Any], write: Callable[..., Any], check: WriteCheck, data: Any) -> Any:
    # Refused data is dropped. After an error, the buffer above would keep it and try again.
    return write(raw(), data) if check.allows(bytes(data)) else memoryview(data).nbytes


def refused_size(name: str, args: tuple[Any, ...]) -> int | None:
    """Return the size of the data that a call such as `os.write` must not write, or None if it may go ahead."""
    if len(args) < 2 or (check := _check_of(args[0])) is None:
        return None
    if name in ("write", "pwrite"):
        data = bytes(memoryview(args[1]))
    elif name in ("writev", "pwritev"):
        data = b"".join(args[1])
    elif name == "sendfile" and len(args) == 4:
        start = os.lseek(args[1], 0, os.SEEK_CUR) if args[2] is None else args[2]
        data = os.pread(args[1], max(min(args[3], os.fstat(args[1]).st_size - start), 0), start)
    else:
        return None
    return None if check.allows(data) else len(data)
