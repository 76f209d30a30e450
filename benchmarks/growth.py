"""Each program of workloads.py at its usual size and at ten times it: CPU, that of commands included, and memory."""

import contextlib
import functools
import gc
import multiprocessing
import os
import resource
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

import cassetter
import vcr

import softprobe_otel as sp
from benchmarks.harness import Row, loopback_server
from benchmarks.workloads import WORKS, Program, Work

T = TypeVar("T")
Around = Callable[[], contextlib.AbstractContextManager[object]]
MODES = ("record", "replay")
MOST_GROWTH = 1.5


class Cost(NamedTuple):
    seconds: float
    megabytes: float  # at the peak, above what the process began with


def _in_child(action: Callable[[], T]) -> T:
    """A process has one peak of memory, and so does one thing."""
    results, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=lambda: sender.send(action()))
    child.start()
    sender.close()
    try:
        return results.recv()
    finally:
        child.join()


def _so_far() -> Cost:
    own, children = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return Cost(sum(used.ru_utime + used.ru_stime for used in (own, children)), own.ru_maxrss / 1000)


def _cost(around: Around, program: Program) -> Cost:
    before = _so_far()
    with around():
        program()
    return Cost(*(after - start for after, start in zip(_so_far(), before, strict=True)))


def _contestants(folder: Path, *, peers: bool) -> dict[str, Around]:
    found: dict[str, Around] = {"plain": contextlib.nullcontext}
    for mode, theirs in zip(MODES, ("all", "none"), strict=True):
        found[f"ours {mode}"] = functools.partial(sp.episode, folder / "ours.tape", mode=mode)
        if peers:
            found[f"vcrpy {mode}"] = functools.partial(vcr.use_cassette, folder / "vcr.yaml", record_mode=theirs)
            found[f"cassetter {mode}"] = functools.partial(
                cassetter.use_cassette, folder / "cassetter.yaml", record_mode=theirs, intercept=["httpx2"]
            )
    return found


def _costs(work: Work, count: int, url: str, rounds: int, *, peers: bool) -> dict[str, Cost]:
    """Each contestant's best. A short run comes first, since the cost of a first use would hide growth."""
    _take_turns(work, max(work.count // 10, 1), url, 1, lambda run: run(), peers=peers)
    gc.freeze()
    return _take_turns(work, count, url, rounds, _in_child, peers=peers)


def _take_turns(
    work: Work, count: int, url: str, rounds: int, measure: Callable[[Callable[[], Cost]], Cost], *, peers: bool
) -> dict[str, Cost]:
    """Every run finds the working folder as it was prepared, and no earlier round's recording."""
    costs: dict[str, list[Cost]] = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        program, prepared = work.prepare(count, url), set(Path().iterdir())
        for _ in range(rounds):
            with tempfile.TemporaryDirectory() as tapes:
                for name, around in _contestants(Path(tapes), peers=peers).items():
                    costs.setdefault(name, []).append(measure(functools.partial(_cost, around, program)))
                    for made in set(Path().iterdir()) - prepared:
                        shutil.rmtree(made) if made.is_dir() else os.remove(made)
    return {name: min(taken) for name, taken in costs.items()}


def _rows_of(work: Work, url: str) -> Iterator[Row]:
    usual = _in_child(lambda: _costs(work, work.count, url, 3, peers=work.has_peers))
    large = _in_child(lambda: _costs(work, 10 * work.count, url, 1, peers=False))
    each = {name: cost.seconds / work.count * 1e6 for name, cost in usual.items()}
    for mode in MODES:
        if work.has_peers:
            peer = min(("cassetter", "vcrpy"), key=lambda name: each[f"{name} {mode}"])
            floor, what = (each["plain"], "added to") if mode == "record" else (0, "all of")
            ours, theirs = each[f"ours {mode}"] - floor, each[f"{peer} {mode}"] - floor
            yield Row(f"{work.title}: {mode}, {what} each {work.unit}", ours, "µs", peer, theirs, 0.5)
        else:
            yield Row(f"{work.title}: {mode}, per {work.unit}", each[f"ours {mode}"], "µs", "plain", each["plain"])
    worse = max((f"ours {mode}" for mode in MODES), key=lambda name: large[name].seconds / usual[name].seconds)
    added = max(large[f"ours {mode}"].megabytes for mode in MODES) - large["plain"].megabytes
    title = f"the same, ten times as much (memory: {added:+.0f} MB): {worse.removeprefix('ours ')}"
    ours = large[worse].seconds / work.count * 1e5
    yield Row(title, ours, "µs", f"ours on {work.count:,}", each[worse], MOST_GROWTH)


def rows() -> Iterator[Row]:
    with loopback_server() as url:
        for work in WORKS:
            yield from _rows_of(work, url)
