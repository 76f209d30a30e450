"""Suspends the calling thread, greenlet or task until another thread wakes it, whatever the program runs on."""

from __future__ import annotations

import _queue
import _thread
import contextlib
import sys
import threading
from collections.abc import Callable
from typing import Any

Wake = Callable[[], object]
IsDue = Callable[[Wake], bool]  # True to go on at once; otherwise it calls the Wake later, from any thread

_GREEN_POLL_S = 0.002


def real_thread_function(name: str) -> Any:
    """Return a function of `_thread` as it was before gevent or eventlet replaced it."""
    if monkey := sys.modules.get("gevent.monkey"):
        return monkey.get_original("_thread", name)
    if patcher := sys.modules.get("eventlet.patcher"):
        return getattr(patcher.original("_thread"), name)
    return getattr(_thread, name)


def running_loop() -> Any:
    """Return this thread's running asyncio loop, or None."""
    asyncio = sys.modules.get("_asyncio")
    return asyncio and asyncio._get_running_loop()


def trio_task() -> Any:
    """Return the trio task that is running, or None."""
    if run := sys.modules.get("trio._core._run"):
        return getattr(getattr(run, "GLOBAL_RUN_CONTEXT", None), "task", None)
    return None


def _gevent_hub() -> Any:
    hubs = sys.modules.get("gevent._hub_local")
    return hubs and hubs.get_hub_if_exists()


def _eventlet_hub() -> Any:
    hubs = sys.modules.get("eventlet.hubs")
    return hubs and getattr(hubs._threadlocal, "hub", None)


def has_green_threads() -> bool:
    """Return whether gevent or eventlet schedules this thread's work."""
    return _gevent_hub() is not None or _eventlet_hub() is not None


def has_other_threads() -> bool:
    """Return whether the program has a thread or greenlet that could run while the caller is blocked."""
    return threading.active_count() > 1 or has_green_threads()


def has_other_tasks() -> bool:
    """Return whether another task or a callback could run while the calling task is suspended."""
    if loop := running_loop():
        return bool(getattr(loop, "_ready", None)) or len(sys.modules["asyncio"].all_tasks(loop)) > 1
    # Besides the main task, trio has two of its own.
    return trio_task() is not None and sys.modules["trio"].lowlevel.current_statistics().tasks_living > 3


def block_until(is_due: IsDue) -> None:
    """Block the calling thread, or only its greenlet, unless or until it is due."""
    woken: _queue.SimpleQueue[None] = _queue.SimpleQueue()  # gevent and eventlet replace only the one in `queue`
    if (hub := _gevent_hub()) is not None:
        waiter = sys.modules["gevent.hub"].Waiter()
        with hub.loop.async_() as watcher:
            watcher.start(waiter.switch, None)
            if not is_due(watcher.send):
                waiter.get()
    elif not is_due(lambda: woken.put(None)):
        while _eventlet_hub() is not None and woken.empty():  # its hub cannot be woken from another thread
            sys.modules["eventlet"].sleep(_GREEN_POLL_S)
        woken.get()


async def suspend_until(is_due: IsDue) -> None:
    """Suspend the calling asyncio or trio task unless or until it is due."""
    if loop := running_loop():
        future = loop.create_future()
        if not is_due(lambda: call_in_loop(loop, lambda: future.done() or future.set_result(None))):
            await future
    else:
        trio = sys.modules["trio"]
        event, token = trio.Event(), trio.lowlevel.current_trio_token()
        if not is_due(lambda: token.run_sync_soon(event.set)):
            await event.wait()


def call_in_loop(loop: Any, callback: Wake, context: Any = None) -> None:
    """Have an asyncio loop call `callback`, from any thread. A loop that has closed does not."""
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(callback, context=context)
