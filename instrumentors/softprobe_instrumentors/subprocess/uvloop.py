"""uvloop starts processes in C. Inside an episode it runs asyncio's transport instead, which goes through Popen."""

from __future__ import annotations

import asyncio
import contextlib
import os
import threading
from asyncio import unix_events
from typing import Any


class _DetachedPipe:
    """A duplicate of a pipe's descriptor that only uvloop closes.

    uvloop closes a pipe's descriptor and then the pipe, by when another thread may have been given that number.
    """

    def __init__(self, pipe: Any) -> None:
        with pipe:
            self._number = os.dup(pipe.fileno())

    def fileno(self) -> int:
        return self._number

    def close(self) -> None:
        pass


class _LoopAdapter:
    """Gives a uvloop loop the methods that asyncio's subprocess_exec and subprocess_shell expect."""

    _debug = False

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loop, name)

    def connect_read_pipe(self, factory: Any, pipe: Any) -> Any:
        return self._loop.connect_read_pipe(factory, _DetachedPipe(pipe))

    def connect_write_pipe(self, factory: Any, pipe: Any) -> Any:
        return self._loop.connect_write_pipe(factory, _DetachedPipe(pipe))

    async def _make_subprocess_transport(self, *args: Any, **kwargs: Any) -> Any:
        connected = self._loop.create_future()
        transport = unix_events._UnixSubprocessTransport(self, *args, waiter=connected, **kwargs)  # type: ignore[attr-defined]
        threading.Thread(target=self._watch, args=(transport,), daemon=True).start()
        try:
            await connected
        except (Exception, asyncio.CancelledError):
            transport.close()
            await transport._wait()
            raise
        return transport

    def _watch(self, transport: Any) -> None:
        popen = transport.get_extra_info("subprocess")
        try:
            returncode = os.waitstatus_to_exitcode(os.waitpid(popen.pid, 0)[1])
        except ChildProcessError:  # Popen.poll was quicker
            returncode = 255 if popen.returncode is None else popen.returncode
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(_exited, transport, returncode)


def _exited(transport: Any, returncode: int) -> None:
    """Report the exit and wake the waiters at once, as uvloop does.

    Older asyncio waits for the pipes too, which a background job may hold open.
    """
    transport._process_exited(returncode)
    while transport._exit_waiters:
        if not (waiter := transport._exit_waiters.pop()).done():
            waiter.set_result(returncode)


def start(method: str, loop: asyncio.AbstractEventLoop, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run asyncio's `method`, subprocess_exec or subprocess_shell, on a uvloop loop."""
    return getattr(asyncio.BaseEventLoop, method)(_LoopAdapter(loop), *args, **kwargs)
