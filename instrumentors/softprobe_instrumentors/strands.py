"""Gives each thread, task, pool job and process a name that does not depend on scheduling.

Equal calls are told apart by it, and each name has its own clock readings and random draws.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from types import GeneratorType
from typing import Any

from softprobe_otel._util import (
    QUEUE_PLUMBING,
    calling_frame,
    first_caller_outside,
    frames_from,
    module_of,
    running_loop,
    set_special_method,
)
from softprobe_otel.episodes import (
    STRAND_ATTRIBUTE,
    TaskIdentity,
    branch_strand,
    continue_in_strand,
    current_strand,
    owning_episode,
    root_strand,
    run_in_strand,
    running,
    strand_of_task,
)
from softprobe_otel.instrumentor import Function, Instrumentor
from softprobe_otel.readings import CallerKind, ReadingsRecorder, has_every_task, reading_function

Args = tuple[Any, ...]
_HASH = "_softprobe_hash"
_being_named: dict[int, TaskIdentity] = {}  # by id, the coroutines that are inside `create_task`


class StrandsInstrumentor(Instrumentor):
    """Names each thread, task, greenlet, pool job and process as it is started."""

    def patchers(self) -> Mapping[str, Callable[[Any], None]]:
        """Return the patcher for each module that starts work."""
        return {
            "os": self._patch_os,
            "threading": self._patch_threading,
            "queue": lambda queue: self.wrap(queue.Queue, "_get", _take_item),
            "asyncio.queues": lambda queues: self.wrap(queues.Queue, "_get", _take_item),
            "asyncio.tasks": self._patch_tasks,
            "asyncio.base_events": lambda events: self.wrap(events.BaseEventLoop, "create_task", _create_task),
            "uvloop": lambda uvloop: self.wrap(uvloop.Loop, "create_task", _create_task),
            "anyio._backends._asyncio": lambda anyio: self.wrap(
                anyio.AsyncIOBackend, "run_sync_in_worker_thread", _to_thread
            ),
            "trio": self._patch_trio,
            "gevent": self._patch_gevent,
            "eventlet.greenthread": lambda green: self.wrap(green.GreenThread, "__init__", _make_green_thread),
            "concurrent.futures._base": self._patch_futures,
            "concurrent.futures.thread": lambda futures: self.wrap(
                futures.ThreadPoolExecutor, "submit", _submit_to_thread
            ),
            "concurrent.futures.process": lambda futures: self.wrap(
                futures.ProcessPoolExecutor, "submit", _submit_to_process
            ),
            "multiprocessing.process": self._patch_processes,
            "multiprocessing.pool": self._patch_pools,
        }

    def _patch_os(self, os: Any) -> None:
        self.wrap(os, "_exit", _exit)
        if hasattr(os, "fork"):
            self.wrap(os, "fork", _fork)

    def _patch_threading(self, threading: Any) -> None:
        self.wrap(threading.Thread, "start", _start)
        self.wrap(threading.Thread, "_bootstrap_inner", _bootstrap)

    def _patch_tasks(self, tasks: Any) -> None:
        for kind in {tasks.Task, getattr(tasks, "_CTask", tasks.Task)}:  # nest_asyncio replaces the first
            self.on_removal(functools.partial(set_special_method, kind, "__init__", kind.__init__))
            set_special_method(kind, "__init__", _naming(kind.__init__))
            _hash_by_strand(kind)
        self.wrap_in_place(tasks.as_completed, "as_completed", _starting_in_order)

    def _patch_futures(self, futures: Any) -> None:
        self.wrap(futures.Future, "add_done_callback", _to_thread)
        _hash_by_strand(futures.Future)

    def _patch_trio(self, trio: Any) -> None:
        self.wrap(trio._core._run.Runner, "spawn_impl", _spawn_in_trio)
        self.wrap(trio.to_thread, "run_sync", _trio_to_thread)

    def _patch_gevent(self, gevent: Any) -> None:
        gevent.Greenlet.add_spawn_callback(_name_greenlet)
        self.on_removal(lambda: gevent.Greenlet.remove_spawn_callback(_name_greenlet))

    def _patch_processes(self, process: Any) -> None:
        self.wrap(process.BaseProcess, "start", _start)
        self.wrap(process.BaseProcess, "_bootstrap", _bootstrap)

    def _patch_pools(self, pool: Any) -> None:
        self.wrap(pool.Pool, "apply_async", _to_process)
        self.wrap(pool.Pool, "_guarded_task_generation", _generate_jobs)


def _label(work: Any) -> str:
    """What some work runs. Work of another kind, started in only one of two runs, then shifts no names."""
    while isinstance(work, functools.partial):
        work = next(filter(callable, work.args), work.func)  # such as partial(context.run, function)
    name = getattr(work, "__qualname__", None)
    return name if isinstance(name, str) else type(work).__qualname__


def _start(wrapped: Any, worker: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    if strand := branch_strand(_label(getattr(worker, "_target", None) or type(worker))):
        vars(worker)[STRAND_ATTRIBUTE] = strand
    return wrapped(*args, **kwargs)


def _bootstrap(wrapped: Any, worker: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    if strand := vars(worker).pop(STRAND_ATTRIBUTE, None):
        continue_in_strand(strand)
    return wrapped(*args, **kwargs)


def _branch_if_ordered(label: str) -> TaskIdentity | None:
    """On an older tape, trio's tasks and greenlets share the strand of their thread."""
    episode = owning_episode()
    is_ordered = episode is not None and (episode.mode != "replay" or episode.tape.setup.has_order)
    return branch_strand(label) if is_ordered else None


def _spawn_in_trio(wrapped: Any, _: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    task = wrapped(*args, **kwargs)
    if args and (strand := _branch_if_ordered(_label(args[0]))):
        strand_of_task[task] = strand
    return task


def _trio_to_thread(wrapped: Any, _: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    if args and (strand := _branch_if_ordered(_label(args[0]))):
        args = (functools.partial(run_in_strand, strand, args[0]), *args[1:])
    return wrapped(*args, **kwargs)


def _name_greenlet(greenlet: Any) -> None:
    if strand := _branch_if_ordered(_label(getattr(greenlet, "_run", greenlet))):
        setattr(greenlet, STRAND_ATTRIBUTE, strand)


def _make_green_thread(wrapped: Any, greenlet: Any, args: Args, kwargs: dict[str, Any]) -> None:
    wrapped(*args, **kwargs)
    _name_greenlet(greenlet)


def _create_task(wrapped: Any, _: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    coroutine = args[0] if args else None
    if (episode := owning_episode()) is None:
        return wrapped(*args, **kwargs)
    strand = current_strand(episode)
    if not (_is_for_wait_for() and episode.state(has_every_task)):
        strand = strand.branch(_label(coroutine))
    _being_named[id(coroutine)] = strand
    try:
        task = run_in_strand(strand, wrapped, *args, **kwargs)  # an eager task takes its first step in here
    finally:
        _being_named.pop(id(coroutine), None)
    strand_of_task.setdefault(task, strand)
    return task


def _is_for_wait_for() -> bool:
    """From Python 3.12 it makes no task, so on 3.11 its task goes on with the waiting one's strand."""
    if sys.version_info >= (3, 12):
        return False
    frame = next(
        (one for one in frames_from(calling_frame(1)) if not one.f_code.co_name.endswith("ensure_future")), None
    )
    return frame is not None and (module_of(frame), frame.f_code.co_qualname) == ("asyncio.tasks", "wait_for")


def _naming(initialise: Callable[..., None]) -> Callable[..., None]:
    """For a task that is made past its loop's `create_task`, as LangGraph's eager ones are."""

    @functools.wraps(initialise)
    def named(task: Any, /, coro: Any, *args: Any, **kwargs: Any) -> None:
        if strand := _being_named.get(id(coro)):
            _set_hash(task, strand)
        elif (episode := owning_episode()) is not None and episode.state(has_every_task):
            _set_hash(task, strand := current_strand(episode).branch(_label(coro)))
            strand_of_task[task] = strand
        initialise(task, coro, *args, **kwargs)

    return named


@functools.cache
def _hash_by_strand(kind: type) -> None:
    """`wait` and `as_completed` keep futures in sets, whose order would follow their addresses in memory.

    This stays on for good, since a future may be in a set when its episode ends.
    """
    set_special_method(kind, "__hash__", lambda future: getattr(future, _HASH, None) or object.__hash__(future))


def _set_hash(future: Any, strand: TaskIdentity) -> None:
    setattr(future, _HASH, int(strand.name or "0", 16))


def _starting_in_order(as_completed: Function) -> Function:
    """asyncio would start the coroutines in the order of a set, and so give them each other's strands."""

    def start(fs: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(fs, list | tuple | GeneratorType) and running_loop() and owning_episode():
            fs = list(map(sys.modules["asyncio"].ensure_future, dict.fromkeys(fs)))
        return as_completed(fs, *args, **kwargs)

    return start


def _submit_to_thread(wrapped: Any, _: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    return _submit(wrapped, run_in_strand, args and branch_strand(_label(args[0])), args, kwargs)


def _submit_to_process(wrapped: Any, _: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    return _submit(wrapped, _run_job, args and branch_strand("job"), args, kwargs)


def _submit(submit: Any, run: Function, strand: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    if not strand:
        return submit(*args, **kwargs)
    future = submit(functools.partial(run, strand, args[0]), *args[1:], **kwargs)
    _set_hash(future, strand)
    return future


def _to_thread(wrapped: Any, _: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    if args and (strand := branch_strand(_label(args[0]))):
        args = (functools.partial(run_in_strand, strand, args[0]), *args[1:])
    return wrapped(*args, **kwargs)


def _to_process(wrapped: Any, _: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    if args and (strand := branch_strand("job")):
        args = (functools.partial(_run_job, strand, args[0]), *args[1:])
    return wrapped(*args, **kwargs)


def _generate_jobs(wrapped: Any, _: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    batch, jobs = branch_strand("jobs"), wrapped(*args, **kwargs)

    def named(batch: TaskIdentity) -> Iterator[Args]:
        for job, index, function, *rest in jobs:
            yield job, index, functools.partial(_run_job, batch.branch("job"), function), *rest

    return jobs if batch is None else named(batch)


def _run_job(strand: TaskIdentity, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return run_in_strand(strand, function, *args, **kwargs)
    finally:
        _flush()  # a pool may kill its workers as soon as it has their results


def _flush() -> None:
    for episode in list(running):
        if episode.recorder:
            episode.state(ReadingsRecorder).flush()


def _exit(wrapped: Any, _: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    _flush()
    return wrapped(*args, **kwargs)


def _fork(wrapped: Any, _: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    strand = branch_strand("fork")
    child = wrapped(*args, **kwargs)
    if strand and not child:
        continue_in_strand(strand)
    return child


def _take_item(wrapped: Any, queue: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    """Which worker gets an item varies, so the work on an item is named for the item's place in the queue."""
    frame = first_caller_outside(QUEUE_PLUMBING)
    if frame and reading_function(frame, CallerKind.APPLICATION) and (episode := owning_episode()):
        continue_in_strand(root_strand(episode).branch(f"item {frame.f_code.co_qualname}"))
    return wrapped(*args, **kwargs)
