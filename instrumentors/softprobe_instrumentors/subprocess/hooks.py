"""The wrappers. They are on for every episode, so they import the rest only when a command starts."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Collection
from typing import Any

from softprobe_instrumentors.subprocess.registry import Wait, by_pid, by_popen
from softprobe_otel._util import PATCH_LAYER, TIMER_PLUMBING, callers, first_caller_outside, is_unobserved, module_of
from softprobe_otel.instrumentor import current_episode

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_WRAPPERS = (__name__, "softprobe_otel.instrumentor")


def execute_child(wrapped: Any, popen: Any, args: Args, kwargs: Kwargs) -> Any:
    """Wrap `Popen._execute_child`: inside an episode, record or replay the command."""
    if (episode := current_episode()) is None:
        return wrapped(*args, **kwargs)
    from softprobe_instrumentors.subprocess.start import start

    return start(episode, popen, wrapped, args, kwargs)


def system(wrapped: Any, _: Any, args: Args, kwargs: Kwargs) -> Any:
    """Wrap `os.system`: inside an episode, run the line through Popen."""
    if current_episode() is None:
        return wrapped(*args, **kwargs)
    from softprobe_instrumentors.subprocess.system import system

    return system(*args, **kwargs)


def uvloop_process(method: str, wrapped: Any, loop: Any, args: Args, kwargs: Kwargs) -> Any:
    """Wrap uvloop's subprocess methods: inside an episode, use asyncio's transport."""
    if current_episode() is None:
        return wrapped(*args, **kwargs)
    from softprobe_instrumentors.subprocess.uvloop import start

    return start(method, loop, args, kwargs)


def when_followed(name: str, popen_of: Callable[[Any], Any] = lambda popen: popen) -> Callable[..., Any]:
    """Return a method wrapper that calls the function `name` of waits.py for our commands only."""

    def wrapper(wrapped: Any, instance: Any, args: Args, kwargs: Kwargs) -> Any:
        if not by_popen or (popen := popen_of(instance)) is None or (running := by_popen.get(popen)) is None:
            return wrapped(*args, **kwargs)
        from softprobe_instrumentors.subprocess import waits

        return getattr(waits, name)(running, instance, wrapped, *args, **kwargs)

    return wrapper


def select(wrapped: Any, _: Any, args: Args, kwargs: Kwargs) -> Any:
    """Wrap `select.select`, whose timeout may be a wait for a command's output."""
    if not by_pid or kwargs or len(args) not in (3, 4) or module_of(first_caller_outside(PATCH_LAYER)) == "selectors":
        return wrapped(*args, **kwargs)
    from softprobe_instrumentors.subprocess import polling

    files = args[0] if isinstance(args[0], Collection) else ()
    return polling.select(functools.partial(wrapped, *args[:3]), files, args[3] if args[3:] else None, any)


def poll(wrapped: Any, _: Any, args: Args, kwargs: Kwargs) -> Any:
    """Wrap `select.poll`, whose objects are native and cannot be patched."""
    if not _is_called_by_program():
        return wrapped(*args, **kwargs)
    from softprobe_instrumentors.subprocess import polling

    return polling.Poll(wrapped(*args, **kwargs))


def read(wrapped: Any, _: Any, args: Args, kwargs: Kwargs) -> Any:
    """Wrap `os.read`. A non-blocking read that finds nothing is a poll that has timed out."""
    try:
        return wrapped(*args, **kwargs)
    except BlockingIOError:
        if not by_pid or not _is_called_by_program():
            raise
        from softprobe_instrumentors.subprocess import polling

        def attempt(_: float | None) -> Any:
            with contextlib.suppress(BlockingIOError):
                return wrapped(*args)
            return None

        if (data := polling.read_without_blocking(attempt, args[0])) is None:
            raise
        return data


def _is_called_by_program() -> bool:
    """Our own code polls too, and so do event loops, whose waits are followed elsewhere."""
    module = next(
        (name for name in map(module_of, callers()) if name.partition(".")[0] != "wrapt" and name not in _WRAPPERS), ""
    )
    return module not in PATCH_LAYER and module not in TIMER_PLUMBING and module != "selectors"


def selector_select(wrapped: Any, selector: Any, args: Args, kwargs: Kwargs) -> Any:
    """Wrap a selector's `select`. The timeouts of asyncio and of Popen's own methods are followed elsewhere."""
    if not by_pid or len(args) + len(kwargs) > 1 or kwargs.keys() - {"timeout"}:
        return wrapped(*args, **kwargs)
    from softprobe_instrumentors.subprocess import polling

    is_followed = module_of(first_caller_outside(PATCH_LAYER)).partition(".")[0] in ("asyncio", "subprocess")
    files = () if is_followed else list(selector.get_map() or ())
    return polling.select(wrapped, files, args[0] if args else kwargs.get("timeout"), bool)


def thread_wait(has_timed_out: Callable[[Any, Any], bool], timeout_at: int = 0) -> Callable[..., Any]:
    """Return a wrapper for a wait on another thread. `has_timed_out` gets the object and the result or error class."""

    def wrapper(wrapped: Any, instance: Any, args: Args, kwargs: Kwargs) -> Any:
        if not by_pid or is_unobserved():
            return wrapped(*args, **kwargs)
        from softprobe_instrumentors.subprocess import polling

        timeout = args[timeout_at] if args[timeout_at:] else kwargs.get("timeout")
        for retries_left in (2, 1, 0):
            again = None
            note = functools.partial(polling.thread_wait_timed_out, may_retry=bool(timeout and retries_left))
            try:
                result = wrapped(*args, **kwargs)
            except Exception as error:
                if not has_timed_out(instance, type(error)) or (again := note()) is None:
                    raise
            if again is None and (not has_timed_out(instance, result) or (again := note()) is None):
                break
            args, kwargs = args[:timeout_at], kwargs | {"timeout": min(again, timeout or again)}
        return result

    return wrapper


def _reaped(pid: int, status: int) -> int:
    running = by_pid.get(pid)
    has_ended = os.WIFEXITED(status) or os.WIFSIGNALED(status)
    return running.reaped(status) if running and has_ended else status


def handle_exit_status(wrapped: Any, popen: Any, args: Args, kwargs: Kwargs) -> Any:
    """Wrap `Popen._handle_exitstatus`, so that Popen gets the recorded status."""
    return wrapped(_reaped(popen.pid, args[0]), *args[1:], **kwargs)


def wait_for_process(wrapped: Any, _: Any, args: Args, kwargs: Kwargs) -> Any:
    """Wrap `os.waitpid` and its relatives, through which asyncio learns of an exit."""
    running = by_pid.get(args[0]) if len(args) == 2 and not args[1] & os.WNOHANG else None
    if running is None:
        pid, status, *usage = wrapped(*args, **kwargs)
    else:
        with running.awaited(Wait()):
            pid, status, *usage = wrapped(*args, **kwargs)
    return pid, _reaped(pid, status) if pid else status, *usage


def kill(wrapped: Any, _: Any, args: Args, kwargs: Kwargs) -> Any:
    """Wrap `os.kill` and `os.killpg`, to tell each command that the signal reaches."""
    if not by_pid or len(args) != 2 or not all(isinstance(argument, int) for argument in args):
        return wrapped(*args, **kwargs)
    target, number = args
    group = target if wrapped.__name__ == "killpg" else -target
    reached = [
        running
        for running in list(by_pid.values())
        if (running.group == group > 0) or (running.pid == -group and not running.is_reaped)
    ]
    # Every one of them is told. A dummy process is not signalled: it ends when its recording says so.
    to_send = [running.signalled(int(number)) for running in reached]
    return wrapped(target, number) if any(to_send) or not reached else None
