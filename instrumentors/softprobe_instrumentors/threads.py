"""Carries the episode, and the call that owns what runs beneath it, into threads and thread pools."""

import functools
import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any

from softprobe_otel.episodes import PropagatedContext, owning_replay_id, scope
from softprobe_otel.guard import work_ended, work_started
from softprobe_otel.instrumentor import Instrumentor

_POOLS = ("concurrent.futures.thread", "multiprocessing.pool")  # whose threads serve whoever gives them work


class ThreadsInstrumentor(Instrumentor):
    """Keeps work in its episode when it moves to another thread."""

    def patchers(self) -> Mapping[str, Callable[[Any], None]]:
        """Return the patcher for each module that starts threads."""
        return {
            "_thread": lambda thread: self.wrap(thread, "start_new_thread", _start_bare),
            "threading": lambda threading: self.wrap(threading.Thread, "start", _start),
            "concurrent.futures._base": lambda futures: self.wrap(futures.Future, "add_done_callback", _call_back),
            "concurrent.futures.thread": lambda futures: self.wrap(futures.ThreadPoolExecutor, "submit", _submit),
            "concurrent.futures.interpreter": lambda futures: self._leave_alone(futures.InterpreterPoolExecutor),
        }

    def _leave_alone(self, pool: Any) -> None:
        """It inherits `submit`, but its jobs run in an interpreter that cannot load us."""
        if "submit" not in vars(pool):
            pool.submit = inspect.unwrap(pool.submit)
            self.on_removal(lambda: delattr(pool, "submit"))


def _start(wrapped: Any, thread: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    module = str(getattr(getattr(thread, "_target", None) or type(thread), "__module__", None))
    if module.startswith(_POOLS) or (thread.daemon and owning_replay_id.get() and _is_known_uploader(module)):
        carried = PropagatedContext.here(ends_with_replay=False)
    else:
        carried = _bound_context(is_service=thread.daemon)
    if carried == PropagatedContext(None) or thread.ident is not None:
        return wrapped(*args, **kwargs)
    run, had_own = thread.run, "run" in vars(thread)

    def run_carried(_: Any) -> None:
        thread.run = run
        if not had_own:
            del thread.run
        try:
            carried.run(run)
        finally:
            work_ended(thread)

    thread.run = types.MethodType(run_carried, thread)  # Sentry calls its function with the thread
    if carried.replay_id:
        work_started(thread)
    return wrapped(*args, **kwargs)


def _is_known_uploader(module: str) -> bool:
    """Its queue is emptied inside the episode, so all that it sends afterwards is later work's.

    OpenTelemetry's exports are let through during a replay as well.
    """
    from softprobe_otel.http import UPLOADER_PACKAGES

    return module.partition(".")[0] in UPLOADER_PACKAGES or module.startswith("opentelemetry.sdk.")


def _start_bare(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return wrapped(*_carrying(args, ends_with_replay=False), **kwargs)


def _submit(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A pool's thread serves whoever submits, not whoever happened to start it."""
    future = wrapped(*_carrying(args, ends_with_replay=True), **kwargs)
    if _bound_context().replay_id:
        work_started(future)
        future.add_done_callback(work_ended)
    return future


def _bound_context(*, is_service: bool = False) -> PropagatedContext:
    """Return the context for work that ends with its replay. What leftover work starts is leftover work too."""
    here = PropagatedContext.for_service() if is_service else PropagatedContext.here(ends_with_replay=True)
    if here.within is None and (ended := owning_replay_id.get()) is not None:
        return here._replace(within=scope.get(), replay_id=ended)
    return here


def _call_back(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return wrapped(*_carrying((*args, kwargs.pop("fn")) if "fn" in kwargs else args, ends_with_replay=True), **kwargs)


def _carrying(args: tuple[Any, ...], *, ends_with_replay: bool) -> tuple[Any, ...]:
    """The same arguments, of which the first is a function that will run in another thread."""
    if not args or not callable(args[0]):
        return args  # the library has its own words for this mistake
    carried = _bound_context() if ends_with_replay else PropagatedContext.here(ends_with_replay=False)
    return functools.partial(carried.run, args[0]), *args[1:]
