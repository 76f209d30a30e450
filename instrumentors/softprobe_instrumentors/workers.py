"""Carries the episode into multiprocessing's workers, under every start method, and with each task of a pool.

A worker starts in the episode that started it. A pool's worker may be older than an episode and outlive it, so each
task also brings its own.
"""

import functools
import os
import stat
import sys
from collections.abc import Callable, Mapping
from typing import Any

from softprobe_otel import runs  # its names load at their first use
from softprobe_otel._util import (
    PROCESS_POOLS,
    QUEUE_PLUMBING,
    calling_frame,
    frames_from,
    module_of,
    wait_for_our_imports,
)
from softprobe_otel.episodes import PropagatedContext, open_scope, running
from softprobe_otel.instrumentor import Episode, Function, Instrumentor, unobserved
from softprobe_otel.runs import Joined

# The methods of multiprocessing.Pool that take work, and where each takes its first callback. `apply` uses the first.
_POOL_METHODS = {"apply_async": 3, "map_async": 3, "starmap_async": 3}
_POOL_METHODS |= dict.fromkeys(["map", "starmap", "imap", "imap_unordered"], sys.maxsize)
_LOKY = ("loky", "joblib.externals.loky")


class WorkersInstrumentor(Instrumentor):
    """Makes worker processes and their tasks join the episode."""

    def patchers(self) -> Mapping[str, Callable[[Any], None]]:
        """Return the patcher for each module of multiprocessing, loky and os."""
        patchers: dict[str, Callable[[Any], None]] = {
            "multiprocessing.process": lambda process: self.wrap(process.BaseProcess, "_bootstrap", _live_as_worker),
            "multiprocessing.spawn": self._patch_spawn,
            "multiprocessing.util": lambda util: self.wrap(util, "spawnv_passfds", _start_python),
            "multiprocessing.reduction": self._patch_reduction,
            "multiprocessing.pool": self._patch_pool,
            "multiprocessing.queues": self._patch_queues,
            "multiprocessing.connection": lambda module: self.wrap_in_place(
                module._ConnectionBase.send, "send", _giving_jobs
            ),
            "multiprocessing.managers": lambda module: self.wrap(module.BaseProxy, "_callmethod", _give_to_manager),
            "concurrent.futures.process": self._patch_executor,
            "os": self._patch_os,
        }
        for loky in _LOKY:
            patchers[f"{loky}.backend.spawn"] = self._patch_spawn
            patchers[f"{loky}.backend.fork_exec"] = lambda module: self.wrap(module, "fork_exec", _unguarded)
            patchers[f"{loky}.process_executor"] = self._patch_executor
        return patchers

    def _patch_spawn(self, spawn: Any) -> None:
        self.wrap(spawn, "get_preparation_data", _prepare)

    def _patch_executor(self, module: Any) -> None:
        self.wrap(module.ProcessPoolExecutor, "submit", _submit)

    def _patch_pool(self, pool: Any) -> None:
        for name, callbacks_from in _POOL_METHODS.items():
            self.wrap(pool.Pool, name, functools.partial(_give_to_pool, pool.ThreadPool, callbacks_from))

    def _patch_queues(self, queues: Any) -> None:
        for kind in (queues.Queue, queues.JoinableQueue, queues.SimpleQueue):
            self.wrap_in_place(kind.put, "put", _giving_jobs)

    def _patch_reduction(self, reduction: Any) -> None:
        """Have a worker leave ended episodes whenever it unpickles a task.

        A task given after the last episode passes no patch in the parent, so its arrival is all that a worker sees.
        """
        loads = reduction.ForkingPickler.loads

        def loads_after_leaving(*args: Any, **kwargs: Any) -> Any:
            if _serves_others() or _is_hand_made_worker():
                runs.leave_ended_episodes()
            return loads(*args, **kwargs)

        reduction.ForkingPickler.loads = staticmethod(loads_after_leaving)
        self.on_removal(lambda: setattr(reduction.ForkingPickler, "loads", loads))

    def _patch_os(self, os: Any) -> None:
        if hasattr(os, "fork"):  # a hook of `register_at_fork` would wait with logging's lock held
            self.wrap(os, "fork", _fork)
        for name in ("execv", "execve"):  # the others call these
            self.wrap(os, name, _exec)


def _episodes_here() -> list[Episode]:
    """Return the running episodes, and the current one even if it has no tape: it may have spans to send."""
    around = open_scope()
    return list(dict.fromkeys([*running, *([around.episode] if around and around.episode else [])]))


def _count_forked_child() -> None:
    """Count a forked child as a joined process. It learns secrets of its own, which sealing must know."""
    for episode in _episodes_here():
        if episode.recorder:
            with unobserved():
                episode.run_state.post(Joined())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_parent=_count_forked_child)


def _serves_others() -> bool:
    """Whether this process is a pool's worker or a daemon, and so not bound to the episode that started it."""
    process = sys.modules["multiprocessing.process"].current_process()
    return bool(process.daemon) or getattr(getattr(process, "_target", None), "__name__", "") == "_process_worker"


def _live_as_worker(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run the worker, and then tape the streams that it left open. It ends by os._exit, with no exit handlers."""
    try:
        return wrapped(*args, **kwargs)
    finally:
        for episode in _episodes_here():
            episode.wind_up()


def _prepare(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Add the episode to the data that a new worker unpickles before it imports any of the program."""
    return wrapped(*args, **kwargs) | {"softprobe_otel": runs.JoinOnUnpickle()}


def _start_python(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Starts a worker, the resource tracker or the fork server. The last may preload modules of the program."""
    path, command, *rest = args
    at = command.index("-c") + 1 if "-c" in command else len(command) - 1  # newer releases put sys.argv after the code
    if "from multiprocessing.forkserver import main" in os.fsdecode(command[at]):
        command = [
            *command[:at],
            f"{runs.JoinOnUnpickle().for_fork_server()}; {command[at]}",
            *command[at + 1 :],
        ]
    return _unguarded(wrapped, None, (path, command, *rest), kwargs)


def _unguarded(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with unobserved():
        return wrapped(*args, **kwargs)


def _submit(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not args:
        return wrapped(*args, **kwargs)
    return wrapped(_for_process(args[0]), *args[1:], **kwargs)


def _give_to_pool(
    thread_pool: type, callbacks_from: int, wrapped: Any, pool: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    for_worker = _for_thread if isinstance(pool, thread_pool) else _for_process
    carriers = {"func": for_worker, "callback": _for_thread, "error_callback": _for_thread}
    args = (*map(for_worker, args[:1]), *args[1:callbacks_from], *map(_for_thread, args[callbacks_from:]))
    return wrapped(*args, **{name: carriers[name](v) if name in carriers else v for name, v in kwargs.items()})


def _giving_jobs(send: Function) -> Function:
    """Return a `put` or `send` that attaches the episode to what goes to a worker of the program's own making."""

    def give(channel: Any, obj: Any, *args: Any, **kwargs: Any) -> Any:
        if _may_be_job(obj):
            callers = map(module_of, frames_from(calling_frame(1)))  # from the caller of the patched method
            caller = next((module for module in callers if module not in QUEUE_PLUMBING), "")
            if caller not in PROCESS_POOLS and _is_private(channel):
                obj = runs.JobWithContext(obj)
        return send(channel, obj, *args, **kwargs)

    return give


def _give_to_manager(wrapped: Any, proxy: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Attach the episode to a job for a queue in a manager that this program started."""
    is_put = len(args) > 1 and args[0] in ("put", "put_nowait") and proxy._token.typeid in ("Queue", "JoinableQueue")
    is_ours = getattr(proxy._manager, "_process", None) is not None and proxy._serializer == "pickle"
    if is_put and is_ours and args[1] and _may_be_job(args[1][0]):
        args = (args[0], (runs.JobWithContext(args[1][0], relayed=True), *args[1][1:]), *args[2:])
    return wrapped(*args, **kwargs)


def _may_be_job(message: object) -> bool:
    """Return whether a worker that is outside the episode may get this. A launcher's workers have all joined."""
    if message is None or all(episode.holds_process for episode in running):
        return False
    return _is_hand_made_worker() or bool(getattr(sys.modules.get("multiprocessing.process"), "_children", None))


def _is_hand_made_worker() -> bool:
    return bool(getattr(sys.modules.get("softprobe_otel.runs.propagation"), "employer", None))


def _is_private(channel: Any) -> bool:
    """Return whether the channel has no address. One that has may lead to a Python that lacks this package."""
    import socket

    if not hasattr(channel, "fileno") or os.name != "posix" or stat.S_ISFIFO(os.fstat(channel.fileno()).st_mode):
        return True
    with socket.socket(fileno=os.dup(channel.fileno())) as copy:
        return copy.family == socket.AF_UNIX and not (copy.getsockname() or copy.getpeername())


def _for_thread(function: Any) -> Any:
    return function and functools.partial(PropagatedContext.here(ends_with_replay=True).run, function)


def _for_process(function: Any) -> Any:
    return runs.WorkerContext.here().carrying(function)


def _fork(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    wait_for_our_imports()
    return wrapped(*args, **kwargs)


def _exec(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (joined := sys.modules.get("softprobe_otel.runs.joined_process")) and len(args) >= 2:
        joined.exec_within_run(*args, **kwargs)
    return wrapped(*args, **kwargs)
