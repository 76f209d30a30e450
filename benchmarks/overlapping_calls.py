"""What it costs to record and replay calls that overlap, in tasks and in threads."""

import asyncio
import functools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import softprobe_otel as sp
from benchmarks.harness import Row, side_by_side


@sp.tool
async def wait(number: int) -> int:
    await asyncio.sleep(number % 7 / 100)
    return number


@sp.tool
def block(number: int) -> int:
    time.sleep(number % 7 / 1000)
    return number


def in_tasks(count: int) -> None:
    async def main() -> None:
        await asyncio.gather(*map(wait, range(count)))

    asyncio.run(main())


def in_threads(count: int) -> None:
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(block, range(count)))


def run(program: Callable[[int], None], count: int, tape: sp.Tape, mode: str) -> None:
    with sp.episode(tape, mode=mode):
        program(count)


def rows() -> Iterator[Row]:
    for name, program in (("tasks", in_tasks), ("16 threads", in_threads)):
        tapes = {count: sp.empty_tape() for count in (100, 1000)}
        times = side_by_side(
            {
                f"{mode} {count}": functools.partial(run, program, count, tape, mode)
                for count, tape in tapes.items()
                for mode in ("record", "replay")
            },
            rounds=3,
        )
        for mode in ("record", "replay"):
            large, small = (times[f"{mode} {count}"] / count * 1e6 for count in (1000, 100))
            yield Row(f"1,000 overlapping calls in {name}: {mode}, per call", large, "µs", "ours on 100", small, 1.5)
