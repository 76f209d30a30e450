"""What every benchmark uses. A module of this package takes part by defining `rows()`, which yields `Row`s."""

import contextlib
import gc
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

Name = TypeVar("Name")

ROUNDS = 7


@dataclass
class Row:
    work: str
    ours: float
    unit: str
    peer: str = ""  # or whatever else we are compared with
    theirs: float | None = None
    most_ratio: float | None = None  # the target, as ours over theirs
    most: float | None = None  # or as a figure

    @property
    def ratio(self) -> float | None:
        return self.ours / self.theirs if self.theirs else None

    @property
    def met(self) -> bool | None:
        if self.most_ratio is not None and self.ratio is not None:
            return self.ratio <= self.most_ratio
        return None if self.most is None else self.ours <= self.most


def cpu_seconds(action: Callable[[], object]) -> float:
    gc.collect()
    start = time.process_time()
    action()
    return time.process_time() - start


def child_cpu_seconds(action: Callable[[], object]) -> float:
    """The CPU time of the processes that the action starts and waits for, and of their own children."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    action()
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def wall_seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def side_by_side(
    contestants: dict[Name, Callable[[], object]],
    measure: Callable[[Callable[[], object]], float] = cpu_seconds,
    rounds: int = ROUNDS,
    prepare: Callable[[Callable[[], object]], object] = lambda action: None,
    rivals: Callable[[Name], object] = lambda name: name,
) -> dict[Name, float]:
    """Each contestant's best time. They take turns, in the given order, so a busy machine burdens all alike.

    `prepare` is not timed. After two turns, one drops out if it is twice as slow as another with the same `rivals`.
    """
    times: dict[Name, list[float]] = {name: [] for name in contestants}
    for turn in range(rounds):
        for name, action in contestants.items():
            best = min(
                (min(taken) for other, taken in times.items() if taken and rivals(other) == rivals(name)), default=0
            )
            if turn < 2 or min(times[name]) < 2 * best:
                prepare(action)
                times[name].append(measure(action))
    return {name: min(taken) for name, taken in times.items()}


@contextlib.contextmanager
def loopback_server() -> Iterator[str]:
    """The URL of benchmarks/server.py, in a process of its own so that its CPU is not counted."""
    with subprocess.Popen([sys.executable, "-m", "benchmarks.server"], stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.kill()
