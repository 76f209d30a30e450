"""Timeouts of a program that waits for a command's output through `select`, or through a thread that reads it.

A replayed command is fast, so such a wait would never time out. Each timeout is therefore a step of the recording, and
a replay holds the next output back until the wait has timed out again.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar, cast

from softprobe_instrumentors.subprocess.registry import Wait, by_pid, by_popen
from softprobe_instrumentors.subprocess.running import RunningCommand, now

T = TypeVar("T")

_SLICE_S = 0.005
_HANDOVER_S = 0.02  # how long a reader thread is given to pass on what it has just been sent


def _commands() -> list[tuple[Any, RunningCommand]]:
    """Return each command with its Popen."""
    known = ((popen, by_popen.get(popen)) for reference in by_popen.keyrefs() if (popen := reference()) is not None)
    return [(popen, command) for popen, command in known if isinstance(command, RunningCommand)]


def _output_descriptors(popen: Any) -> set[int]:
    return {pipe.fileno() for pipe in (popen.stdout, popen.stderr) if pipe is not None and not pipe.closed}


def _descriptors(files: Iterable[Any]) -> set[int]:
    with contextlib.suppress(AttributeError, OSError, TypeError, ValueError):  # `select` raises its own error
        return {file if isinstance(file, int) else file.fileno() for file in files}
    return set()


def select(
    attempt: Callable[[float | None], T], files: Collection[Any], timeout: float | None, is_ready: Callable[[T], bool]
) -> T:
    """Make a `select` that reads `files`, and tell the commands whose pipes they are if it times out."""
    numbers = _descriptors(files)
    commands = [
        command for popen, command in _commands() if not command.is_over() and numbers & _output_descriptors(popen)
    ]
    with contextlib.ExitStack() as stack:
        for command in commands:
            stack.enter_context(command.awaited(Wait()))
        result = _pumping(attempt, timeout, is_ready)
    for command in commands if timeout is not None and not is_ready(result) else ():
        with command.lock:  # output, or the end, may have come since, and the timeout could not be put before it
            if is_ready(result := attempt(0)):
                break
            command.poll_timed_out()
    return result


def read_without_blocking(attempt: Callable[[float | None], T], descriptor: int) -> T:
    """Make a read that gives None if there is no output yet, which counts as a timeout."""
    return select(attempt, [descriptor], 0, lambda result: result is not None)


class Poll:
    """Stands for the object that `select.poll` returns, and follows its timeouts."""

    def __init__(self, poller: Any) -> None:
        self._poller = poller
        self._registered: set[int] = set()
        self.modify = poller.modify

    def register(self, file: Any, /, *events: int) -> None:
        """Watch a file."""
        self._poller.register(file, *events)
        self._registered |= _descriptors([file])

    def unregister(self, file: Any, /) -> None:
        """Stop watching a file."""
        self._poller.unregister(file)
        self._registered -= _descriptors([file])

    def poll(self, milliseconds: float | None = None, /) -> Any:
        """Wait for events."""
        if not by_pid or not isinstance(milliseconds, int | float) or milliseconds < 0:
            return self._poller.poll(milliseconds)
        return select(lambda left: self._poller.poll((left or 0) * 1000), self._registered, milliseconds / 1000, bool)


def _pumping(attempt: Callable[[float | None], T], timeout: float | None, is_ready: Callable[[T], bool]) -> T:
    """Wait, and meanwhile do the work of the commands that have no thread, as during Python's shutdown."""
    known = cast("list[RunningCommand]", list(by_pid.values()))
    if not (threadless := [command for command in known if not command.has_thread and not command.is_over()]):
        return attempt(timeout)
    deadline = None if timeout is None else now() + timeout
    while True:
        for command in threadless:
            command.pump()
        left = _SLICE_S if deadline is None else max(deadline - now(), 0)
        if is_ready(result := attempt(min(left, _SLICE_S))) or not left:
            return result


def thread_wait_timed_out(*, may_retry: bool) -> float | None:
    """Note that this thread gave up on a queue, an event or a thread, which may stand for a command's output.

    That is likely if it started the command with pipes, and some thread has been started since. If output may be on its
    way through that thread, nothing is noted, and the seconds for which to wait once more are returned.
    """
    for popen, command in _commands():
        if command.starter == threading.get_ident() and (popen.stdout or popen.stderr):
            with command.lock:
                if may_retry and any(now() - outlet.active_at < _HANDOVER_S for outlet in command.outlets.values()):
                    return _HANDOVER_S
                if not command.is_over() and _output_descriptors(popen) and command.has_newer_threads():
                    command.poll_timed_out()
    return None
