"""Each piece of work keeps its own draws, although the replay runs the pieces in the opposite order."""

import asyncio
import queue
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
import uvloop

import softprobe_otel as sp

pytestmark = pytest.mark.interpreter

JOBS = range(3)


def draw():
    return uuid.uuid4(), time.time()


class Turns:
    def __init__(self, order):
        self.order = list(order)
        self.drawn = {}
        self.changed = threading.Condition()

    def is_next(self, job):
        return self.order[len(self.drawn)] == job

    def take(self, job):
        with self.changed:
            assert self.changed.wait_for(lambda: self.is_next(job), timeout=60)
            self.drawn[job] = draw()
            self.changed.notify_all()

    async def take_async(self, job):
        while not self.is_next(job):
            await asyncio.sleep(0)
        self.drawn[job] = draw()


def in_threads(turns):
    threads = [threading.Thread(target=turns.take, args=(job,)) for job in JOBS]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def in_pool(turns):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(turns.take, JOBS))


async def gathered(work):
    await asyncio.gather(*map(work, JOBS))


def in_pool_callbacks(turns):
    def finish(job):
        with turns.changed:
            assert turns.changed.wait_for(lambda: turns.is_next(job), timeout=60)

    with ThreadPoolExecutor(3) as pool:
        for job in JOBS:
            pool.submit(finish, job).add_done_callback(lambda _, job=job: turns.take(job))


async def in_task_callbacks(turns, start=asyncio.create_task):
    async def finish(job):
        while not turns.is_next(job):
            await asyncio.sleep(0)

    tasks = [start(finish(job)) for job in JOBS]
    for job, task in enumerate(tasks):
        task.add_done_callback(lambda _, job=job: turns.take(job))
    await asyncio.gather(*tasks)


def past_the_loop(coroutine):
    """As LangGraph starts its nodes, where Python has eager tasks."""
    if sys.version_info < (3, 12):
        return asyncio.Task(coroutine)
    return asyncio.eager_task_factory(asyncio.get_running_loop(), coroutine)


async def in_anyio_tasks(turns):
    asyncio.get_running_loop().set_task_factory(getattr(asyncio, "eager_task_factory", None))
    async with anyio.create_task_group() as group:
        for job in JOBS:
            group.start_soon(turns.take_async, job)


WAYS = {
    "own tasks": lambda turns: asyncio.run(gathered(lambda job: past_the_loop(turns.take_async(job)))),
    "own tasks' callbacks": lambda turns: asyncio.run(in_task_callbacks(turns, past_the_loop)),
    "anyio tasks": lambda turns: asyncio.run(in_anyio_tasks(turns)),
    "pool callbacks": in_pool_callbacks,
    "task callbacks": lambda turns: asyncio.run(in_task_callbacks(turns)),
    "uvloop callbacks": lambda turns: uvloop.run(in_task_callbacks(turns)),
    "threads": in_threads,
    "pool": in_pool,
    "tasks": lambda turns: asyncio.run(gathered(turns.take_async)),
    "uvloop": lambda turns: uvloop.run(gathered(turns.take_async)),
    "to_thread": lambda turns: asyncio.run(gathered(lambda job: asyncio.to_thread(turns.take, job))),
    "anyio": lambda turns: asyncio.run(gathered(lambda job: anyio.to_thread.run_sync(turns.take, job))),
}


@pytest.mark.parametrize("run", WAYS.values(), ids=WAYS)
def test_order_does_not_matter(tape, run):
    recorded, replayed = Turns(JOBS), Turns(reversed(JOBS))
    for turns in (recorded, replayed):
        with sp.episode(tape):
            run(turns)
    assert replayed.drawn == recorded.drawn
    assert len(set(recorded.drawn.values())) == 3


def test_a_task_has_one_name_however_it_is_made(tape):
    recorded, replayed = Turns(JOBS), Turns(reversed(JOBS))
    before = asyncio.Task.__init__
    for turns, way in ((recorded, "tasks"), (replayed, "own tasks")):
        with sp.episode(tape):
            WAYS[way](turns)
            with pytest.raises(TypeError, match="immutable"):
                asyncio.Task.extra = 1
    assert replayed.drawn == recorded.drawn
    assert asyncio.Task.__init__ is before


def test_wait_for_names_no_task_since_only_some_pythons_make_one(tape):
    async def drawn():
        return draw()

    async def main(waiting):
        return [await drawn(), await waiting(drawn()), await waiting(drawn()), await drawn()]

    with sp.episode(tape):
        recorded = asyncio.run(main(lambda coroutine: asyncio.wait_for(coroutine, 60)))
    with sp.episode(tape):
        assert asyncio.run(main(lambda coroutine: coroutine)) == recorded


def test_work_that_a_tool_starts_shifts_no_names(round_trip):
    def pooled():
        with ThreadPoolExecutor() as pool:
            return pool.submit(draw).result()

    tool = sp.tool("pooled")(pooled)
    recorded, replayed = round_trip(lambda: (pooled(), tool(), pooled()))
    assert replayed == recorded


def test_an_item_keeps_its_draws_whichever_task_takes_it(tape):
    async def work(items, drawn, yields):
        while not items.empty():
            item = await items.get()
            drawn[item] = draw()
            if yields:
                await asyncio.sleep(0)

    async def main(yields):
        items, drawn = asyncio.Queue(), {}
        for item in range(6):
            items.put_nowait(item)
        await asyncio.gather(*(work(items, drawn, yields) for _ in JOBS))
        return drawn

    with sp.episode(tape):
        recorded = asyncio.run(main(yields=True))
    with sp.episode(tape):
        assert asyncio.run(main(yields=False)) == recorded


def test_an_item_keeps_its_draws_whichever_thread_takes_it(tape):
    def run(shares):
        items, drawn = queue.Queue(), {}
        for item in range(4):
            items.put(item)

        def work(share):
            for _ in range(share):
                item = items.get()
                drawn[item] = draw()

        for share in shares:
            (thread := threading.Thread(target=work, args=(share,))).start()
            thread.join()
        return drawn

    with sp.episode(tape):
        recorded = run((1, 3))
    with sp.episode(tape):
        assert run((3, 1)) == recorded


def test_concurrent_episodes_keep_their_readings_apart(tmp_path):
    async def one(name):
        async with sp.episode(tmp_path / f"{name}.tape"):
            first = draw()
            await asyncio.sleep(0)
            return name, (first, draw())

    async def both(*names):
        return dict(await asyncio.gather(*map(one, names)))

    assert asyncio.run(both("a", "b")) == asyncio.run(both("b", "a"))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_worker_processes(program, method):
    app = program(f"""
        import multiprocessing, os, random, time, uuid
        from concurrent.futures import ProcessPoolExecutor

        def draw(job):
            return job, uuid.uuid4().hex, random.random(), time.time()

        def report(job, results):
            results.put(draw(job))

        if __name__ == "__main__":
            print(draw("before"))
            context, workers = multiprocessing.get_context("{method}"), int(os.environ["WORKERS"])
            with context.Pool(workers) as pool:
                print(pool.map(draw, range(4), chunksize=1), pool.apply(draw, [9]))
            with ProcessPoolExecutor(workers, context) as pool:
                print(list(pool.map(draw, range(4))))
            results = context.SimpleQueue()
            (child := context.Process(target=report, args=(5, results))).start()
            print(results.get(), draw("after"), flush=True)
            child.join()
    """)
    recorded, replayed = app.record(env={"WORKERS": 2}), app.replay(env={"WORKERS": 1})
    assert (recorded.returncode, replayed.returncode) == (0, 0), recorded.stderr + replayed.stderr
    assert replayed.stdout == recorded.stdout
    assert "simulated" not in replayed.stderr


def test_readings_before_a_hard_exit_are_kept(program, world):
    app = program("""
        import os, time
        print(time.time(), flush=True)
        os._exit(0)
    """)
    assert float(app.round_trip(world))
