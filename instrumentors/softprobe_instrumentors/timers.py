"""Puts the application's sleeps and timed waits in one order with its calls."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
import math
import operator
import queue
import sys
from collections.abc import Callable, Mapping
from typing import Any

from softprobe_otel._util import PATCH_LAYER, TIMER_PLUMBING, call_in_loop, callers, first_caller_outside, module_of
from softprobe_otel.episodes import owning_episode
from softprobe_otel.instrumentor import Function, Instrumentor
from softprobe_otel.readings import CallerKind, Timer, Timers, name_of, reading_function

Args = tuple[Any, ...]
HasExpired = Callable[[Any, Any], bool]  # is given the object that was waited on, and the result or the exception

_LONGEST_S, _SLICE_S = 1e9, 0.003


class TimersInstrumentor(Instrumentor):
    """Follows sleeps, asyncio's timers, and the timeouts of futures, queues, joins and `threading`'s waits."""

    def patchers(self) -> Mapping[str, Callable[[Any], None]]:
        """Return the patcher for each module that has timers."""
        return {
            "time": lambda time: self.wrap_in_place(time.sleep, "sleep", _sleep),
            "threading": self._patch_threading,
            "queue": lambda module: self._follow(module.Queue, "get", 1, _found_nothing),
            "multiprocessing.queues": lambda queues: self._follow(queues.Queue, "get", 1, _found_nothing),
            "concurrent.futures._base": self._patch_futures,
            "asyncio.events": lambda events: self.replace_method(events.TimerHandle, "__init__", _timer_handle),
            "uvloop": lambda uvloop: self.wrap(uvloop.Loop, "call_later", _call_later),
            "trio._timeouts": lambda timeouts: self.wrap(timeouts, "sleep_until", _sleep_until),
            "gevent": self._patch_gevent,
        }

    def _follow(self, owner: Any, name: str, position: int, has_expired: HasExpired) -> None:
        self.wrap(owner, name, functools.partial(_timed_wait, position, has_expired))

    def _patch_threading(self, threading: Any) -> None:
        self._follow(threading.Event, "wait", 0, lambda _, result: result is False)  # also of futures.wait
        self._follow(threading.Thread, "join", 0, lambda thread, result: result is None and thread.is_alive())
        self._follow(threading.Semaphore, "acquire", 1, lambda _, result: result is False)
        self.wrap(threading.Condition, "wait", _wait_for_notice)
        self.wrap(threading.Condition, "wait_for", _wait_for_predicate)

    def _patch_futures(self, futures: Any) -> None:
        for name in ("result", "exception"):
            self._follow(futures.Future, name, 0, _is_own_timeout)

    def _patch_gevent(self, gevent: Any) -> None:
        self.wrap_in_place(gevent.sleep, "sleep", _sleep)
        for name in ("joinall", "wait"):
            self.wrap(gevent, name, _wait_for_greenlets)


def _found_nothing(_: Any, outcome: Any) -> bool:
    return type(outcome) is queue.Empty


def _is_own_timeout(future: Any, outcome: Any) -> bool:
    return type(outcome) is TimeoutError and outcome is not future._exception


def _start(seconds: Any, *, is_sleep: bool, is_polling: bool = False) -> Timer | None:
    """A library's own timers come and go with its background work, and are left alone. So are a framework's polls."""
    if type(seconds) not in (int, float) or not 0 < seconds < _LONGEST_S:
        return None
    if (episode := owning_episode()) is None or not episode.has_tape:
        return None
    function, may_hurry, is_bare = "", True, is_sleep
    for frame in callers():
        module, name = module_of(frame), frame.f_code.co_name
        if module == "asyncio.events" and name == "_run":  # a task of its own, such as create_task(sleep(1))
            is_bare = may_hurry
            break
        if module not in TIMER_PLUMBING:
            needed = CallerKind.APPLICATION if is_sleep or is_polling else CallerKind.FRAMEWORK
            if reading_function(frame, needed) is not frame:
                return None
            function = ".".join(name_of(frame))
            break
        may_hurry &= not (name == "as_completed" or (module.startswith("anyio.") and name == "_timeout"))
        is_polling &= module != "concurrent.futures._base"
    if not (function or is_bare):
        return None
    return episode.state(Timers).start(function, seconds, is_sleep=is_sleep, may_hurry=may_hurry)


def _sleep(original: Function) -> Function:
    def sleep(*args: Any, **kwargs: Any) -> Any:
        if (timer := _start(args[0] if args else None, is_sleep=True)) is None:
            return original(*args, **kwargs)
        try:
            result = original(timer.seconds, *args[1:], **kwargs)
            timer.wait_for_turn()
            timer.expire()
            return result
        finally:
            timer.cancel()

    return sleep


def _timed_wait(position: int, has_expired: HasExpired, wrapped: Any, owner: Any, args: Args, kwargs: Any) -> Any:
    timeout = args[position] if len(args) > position else kwargs.get("timeout")
    if timeout is None or (timer := _start(timeout, is_sleep=False, is_polling=True)) is None:
        return wrapped(*args, **kwargs)

    def wait(seconds: float) -> Any:
        nonlocal wrapped
        # Other wrappers must see one wait, however often it is drawn out.
        function, wrapped = wrapped, inspect.unwrap(wrapped)
        if len(args) > position:
            return function(*args[:position], seconds, *args[position + 1 :], **kwargs)
        return function(*args, **kwargs | {"timeout": seconds})

    return _wait_in_turn(timer, wait, functools.partial(has_expired, owner))


def _wait_in_turn(timer: Timer, wait: Callable[[float], Any], has_expired: Callable[[Any], bool]) -> Any:
    """Call `wait` with a number of seconds until it succeeds, or until it is the timer's turn to expire."""

    def attempt(seconds: float) -> tuple[Any, bool]:
        try:
            return wait(seconds), False
        except (TimeoutError, queue.Empty) as error:
            return error, True

    try:
        outcome, raised = attempt(timer.seconds)
        expired = has_expired(outcome)
        while expired and timer.is_early():
            outcome, raised = attempt(_SLICE_S)
            expired = has_expired(outcome)
        if expired and timer.sequence is not None and not timer.may_be_early:
            timer.wait_for_turn()
            timer.note_expiry()
            outcome, raised = attempt(0)  # so that the tape has no timeout after the end of what was awaited
            expired = has_expired(outcome)
        if expired:
            timer.wait_for_turn()
            timer.expire()
    finally:
        timer.cancel()
    if raised:
        raise outcome
    return outcome


def _condition_timer(condition: Any, timeout: Any) -> Timer | None:
    """Events, queues, futures and semaphores wait on a condition too, and have their own timers."""
    if timeout is None or module_of(first_caller_outside(PATCH_LAYER)) in TIMER_PLUMBING or not condition._is_owned():
        return None
    return _start(timeout, is_sleep=False, is_polling=True)


def _wait_for_notice(wrapped: Any, condition: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    """Do what `Condition.wait` does. Calling it repeatedly could lose a notice, and would hold the lock between."""
    if (timer := _condition_timer(condition, args[0] if args else kwargs.get("timeout"))) is None:
        return wrapped(*args, **kwargs)
    (waiter := sys.modules["threading"]._allocate_lock()).acquire()
    condition._waiters.append(waiter)
    state = condition._release_save()
    try:
        return _wait_in_turn(timer, lambda seconds: waiter.acquire(True, seconds), operator.not_)
    finally:
        condition._acquire_restore(state)
        with contextlib.suppress(ValueError):
            condition._waiters.remove(waiter)


def _wait_for_predicate(wrapped: Any, condition: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    """Wrap `Condition.wait_for`. The lock is free while the timer waits for its turn, since other threads need it."""
    if (timer := _condition_timer(condition, args[1] if args[1:] else kwargs.get("timeout"))) is None:
        return wrapped(*args, **kwargs)
    released: list[Any] = []

    def wait(seconds: float) -> Any:
        if released:
            condition._acquire_restore(released.pop())
        if not (result := wrapped(*args[:1], **kwargs | {"timeout": seconds})):
            released.append(condition._release_save())
        return result

    try:
        return _wait_in_turn(timer, wait, operator.not_)
    finally:
        if released:
            condition._acquire_restore(released.pop())


def _wait_for_greenlets(wrapped: Any, _: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    if not args or type(args[0]) not in (list, tuple, set):
        return wrapped(*args, **kwargs)
    wanted = min(kwargs.get("count") or len(args[0]), len(args[0]))
    return _timed_wait(1, lambda _, ready: type(ready) is list and len(ready) < wanted, wrapped, None, args, kwargs)


def _is_sleep(callback: Any) -> bool:
    return getattr(callback, "__name__", "") == "_set_result_unless_cancelled"


def _in_turn(timer: Timer, loop: Any, callback: Function) -> Function:
    """The loop calls this in place of `callback`, which it puts off until the timer's turn."""

    def fire(*args: Any) -> None:
        context = contextvars.copy_context()
        if timer.is_gone():
            timer.cancel()
        elif timer.is_due(lambda: call_in_loop(loop, functools.partial(fire, *args), context)):
            timer.expire()
            callback(*args)

    return fire


def _timer_handle(initialise: Function) -> Function:
    def initialise_in_turn(handle: Any, when: Any, callback: Any, args: Any, loop: Any, context: Any = None) -> None:
        seconds = when - loop.time() if type(when) is float else None
        if timer := _start(seconds, is_sleep=_is_sleep(callback)):
            when, callback = when - (seconds or 0) + timer.seconds, _in_turn(timer, loop, callback)
        initialise(handle, when, callback, args, loop, context)
        if timer:
            timer.is_gone = handle.cancelled

    return initialise_in_turn


def _call_later(wrapped: Any, loop: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    if len(args) < 2 or (timer := _start(args[0], is_sleep=_is_sleep(args[1]))) is None:
        return wrapped(*args, **kwargs)
    handle = wrapped(timer.seconds, _in_turn(timer, loop, args[1]), *args[2:], **kwargs)
    timer.is_gone = handle.cancelled
    return handle


async def _sleep_until(wrapped: Any, _: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    now = sys.modules["trio"].current_time()
    if not args or not math.isfinite(args[0]) or (timer := _start(args[0] - now, is_sleep=True)) is None:
        return await wrapped(*args, **kwargs)
    try:
        await wrapped(now + timer.seconds)
        await timer.wait_for_turn_async()
        timer.expire()
    finally:
        timer.cancel()
