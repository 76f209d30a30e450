"""The ways in which a program waits for a command, through Popen and through asyncio."""

from __future__ import annotations

import functools
import os
import select
import subprocess
import weakref
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from softprobe_instrumentors.subprocess.descriptors import CHUNK, ready
from softprobe_instrumentors.subprocess.polling import read_without_blocking
from softprobe_instrumentors.subprocess.registry import Wait
from softprobe_instrumentors.subprocess.running import RunningCommand

_nested = ContextVar("softprobe_nested_wait", default=False)
_reported: weakref.WeakSet[RunningCommand] = weakref.WeakSet()
_FOR_EVER_S = 1e6


def _raise_error_once(running: RunningCommand) -> None:
    """Raise the command's miss the first time only, so that the program can clean up."""
    if running.error and running not in _reported:
        _reported.add(running)
        raise running.error


def _as_nested_wait(function: Callable[..., Any], *args: Any) -> Any:
    token = _nested.set(True)
    try:
        return function(*args)
    finally:
        _nested.reset(token)


def poll(running: RunningCommand, popen: Any, wrapped: Any) -> Any:
    """Handle `Popen.poll` for one of our commands."""
    returncode = popen.returncode
    if returncode is None:
        returncode = running.polled(wrapped, functools.partial(_as_nested_wait, popen.wait))
    _raise_error_once(running)
    return returncode


def wait(running: RunningCommand, popen: Any, wrapped: Any, timeout: float | None = None) -> Any:
    """Handle `Popen.wait` for one of our commands."""
    if _nested.get():
        return wrapped(timeout)
    if popen.returncode is None:
        _timed(running, wrapped, timeout, reads=False)
    _raise_error_once(running)
    return popen.returncode


def _timed(
    running: RunningCommand, attempt: Callable[[float | None], Any], timeout: float | None, *, reads: bool
) -> Any:
    with running.awaited(Wait(blocks=timeout is None, gathers=reads)):
        if timeout is None and running.has_thread:
            return attempt(None)
        try:
            return running.timed(attempt, timeout, subprocess.TimeoutExpired, reads)
        except subprocess.TimeoutExpired as expired:
            expired.timeout = timeout  # type: ignore[assignment]
            raise


def communicate(running: RunningCommand, _: Any, wrapped: Any, input: Any = None, timeout: float | None = None) -> Any:
    """Handle `Popen.communicate` for one of our commands."""
    # With no timeout, Popen may block in a plain read, and with no thread nobody would then move the data.
    return wrapped(input, _FOR_EVER_S if timeout is None and not running.has_thread else timeout)


def communicate_step(
    running: RunningCommand, popen: Any, wrapped: Any, input: Any, _: Any, timeout: float | None
) -> Any:
    """Handle `Popen._communicate`, which may be called again after a timeout and then goes on."""

    def attempt(seconds: float | None) -> Any:
        end = None if seconds is None else subprocess._time() + seconds  # type: ignore[attr-defined]
        try:
            return _as_nested_wait(wrapped, None if popen.stdin and popen.stdin.closed else input, end, timeout)
        finally:
            popen._communication_started = True

    return _timed(running, attempt, timeout, reads=True)


def follow_reads(popen: Any, running: RunningCommand) -> None:
    """Wrap the reads of Popen's pipes, so that they count as waits and raise a miss.

    A miss must not pass for the end of the output, on which a program that awaits a certain line would spin.
    """

    def read(raw: Any, name: str, *args: Any) -> Any:
        name = "readall" if name == "read" and args in ((), (-1,), (None,)) else name
        args = () if name == "readall" else args
        attempt = functools.partial(getattr(type(raw()), name), raw(), *args)
        if not (blocks := os.get_blocking(raw().fileno())) and name == "readall":
            pieces = []
            while piece := read(raw, "read", CHUNK):
                pieces.append(piece)
            return b"".join(pieces) or piece
        if not blocks:
            result = read_without_blocking(lambda _: attempt(), raw().fileno())
        else:
            with running.awaited(Wait(blocks=True, pipe=None if name == "readall" else raw().fileno())):
                if not running.has_thread and name == "readall":
                    return b"".join(iter(functools.partial(read, raw, "read", CHUNK), b""))
                while not running.has_thread and not ready({raw().fileno(): select.POLLIN}, 0.001):
                    running.pump()
                result = attempt()
        if running.error and (not result or name == "readall"):
            _reported.add(running)
            raise running.error
        return result

    for stream in filter(None, (popen.stdout, popen.stderr)) if not running.is_over() else ():
        buffer = getattr(stream, "buffer", stream)
        raw = getattr(buffer, "raw", buffer)
        for name in ("read", "readall", "readinto"):
            setattr(raw, name, functools.partial(read, weakref.ref(raw), name))


async def _awaiting(running: RunningCommand, waiting: Callable[[], Awaitable[Any]]) -> Any:
    from asyncio import CancelledError

    with running.awaited(Wait()):
        try:
            return await waiting()
        except CancelledError:
            running.gave_up()
            raise


async def wait_async(running: RunningCommand, _: Any, wrapped: Any) -> Any:
    """Handle the `_wait` of asyncio's subprocess transport."""
    returncode = await _awaiting(running, wrapped)
    _raise_error_once(running)
    return returncode


async def communicate_async(running: RunningCommand, _: Any, wrapped: Any, *args: Any, **kwargs: Any) -> Any:
    """Handle asyncio's `Process.communicate`."""
    with running.awaited(Wait(gathers=True)):
        return await wrapped(*args, **kwargs)


def connect_readers(running: RunningCommand, protocol: Any, wrapped: Any, transport: Any) -> None:
    """Handle `connection_made`, and make the stream readers' waits for data count as waits for the command."""

    def wait_for_data(reader: Any, name: str) -> Awaitable[Any]:
        return _awaiting(running, functools.partial(type(reader())._wait_for_data, reader(), name))

    wrapped(transport)
    for reader in filter(None, (protocol.stdout, protocol.stderr)):
        reader._wait_for_data = functools.partial(wait_for_data, weakref.ref(reader))


def lose_pipe(running: RunningCommand, _: Any, wrapped: Any, number: int, error: Exception | None) -> None:
    """Handle `pipe_connection_lost`, passing a miss on to the reader of stdout or stderr."""
    wrapped(number, running.error or error if number else error)
