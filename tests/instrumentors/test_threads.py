import _thread
import asyncio
import contextvars
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import httpx
import pytest

import softprobe_otel as sp
from support.world import token

pytestmark = pytest.mark.interpreter

reached = []


@sp.tool("draw")
def draw(label):
    reached.append(label)
    return f"{label}:{token()}"


@pytest.fixture(autouse=True)
def forget_reached():
    reached.clear()


def in_thread(start):
    def run(function, *args):
        results = queue.Queue()
        start(lambda: results.put(function(*args)))
        return results.get(timeout=60)

    return run


@pytest.fixture(params=["thread", "timer", "bare", "executor", "callback", "pool", "pool callback", "to_thread"])
def elsewhere(request):
    """Runs a function in another thread. The pools are older than any episode."""
    with ThreadPoolExecutor(2) as executor, ThreadPool(2) as pool:
        executor.submit(int).result()

        def call_back(work):
            added = threading.Event()
            executor.submit(added.wait).add_done_callback(lambda _: work())
            added.set()

        yield {
            "thread": in_thread(lambda work: threading.Thread(target=work).start()),
            "timer": in_thread(lambda work: threading.Timer(0, work).start()),
            "bare": in_thread(lambda work: _thread.start_new_thread(work, ())),
            "executor": lambda function, *args: executor.submit(function, *args).result(),
            "callback": in_thread(call_back),
            "pool": lambda function, *args: pool.starmap(function, [args])[0],
            "pool callback": in_thread(lambda work: pool.apply_async(int, callback=lambda _: work())),
            "to_thread": lambda function, *args: asyncio.run(asyncio.to_thread(function, *args)),
        }[request.param]


def side_by_side(tapes, mode, action, **options):
    """Runs `action(name)` in an episode for each tape, all of them open throughout."""
    together = threading.Barrier(len(tapes), timeout=60)

    def run(name):
        with sp.episode(tapes[name], mode=mode, **options):
            together.wait()
            try:
                return action(name)
            finally:
                together.wait()

    with ThreadPoolExecutor(len(tapes)) as threads:
        return [threads.submit(run, name) for name in tapes]


def test_concurrent_episodes_stay_apart_though_they_share_threads(elsewhere):
    tapes = {"a": sp.empty_tape(), "b": sp.empty_tape()}

    def action(name):
        return elsewhere(draw, "same"), elsewhere(draw, name)

    recorded = [future.result() for future in side_by_side(tapes, "record", action, instrument=False)]
    assert [len(tape.entries) for tape in tapes.values()] == [2, 2]
    replayed = [future.result() for future in side_by_side(tapes, "replay", action, instrument=False, strict=True)]
    assert replayed == recorded
    assert len(reached) == 4


def test_a_tool_owns_what_it_does_in_other_threads(elsewhere):
    outer = sp.tool("outer")(lambda: elsewhere(draw, "inner"))
    with sp.episode(tape := sp.empty_tape(), instrument=False):
        outer()
    assert [entry.operation for entry in tape.entries] == ["outer"]


@pytest.fixture
def old_thread():
    """Runs a function in a thread that no episode started and no pool manages. Gives its result or its error."""
    jobs, results = queue.Queue(), queue.Queue()

    def serve():
        for job in iter(jobs.get, None):
            try:
                results.put(job())
            except sp.ReplayMissError as error:
                results.put(error)

    thread, one_at_a_time = threading.Thread(target=serve), threading.Lock()
    thread.start()

    def run(job):
        with one_at_a_time:
            jobs.put(job)
            return results.get(timeout=60)

    yield run
    jobs.put(None)
    thread.join()


def test_a_thread_older_than_the_only_episode_is_in_it(old_thread, round_trip, world):
    recorded, replayed = round_trip(lambda: old_thread(lambda: httpx.get(world.url, verify=False).json()))
    assert replayed == recorded


def test_a_call_whose_episode_cannot_be_told_is_reported_and_then_refused(old_thread):
    tapes = {"a": sp.empty_tape(), "b": sp.empty_tape()}

    def action(_):
        old_thread(lambda: draw("whose"))
        return sp.build_closure_report(sp.get_episode_context())

    for future in side_by_side(tapes, "record", action, instrument=False):
        assert [dependency.provider for dependency in future.result().dependencies] == ["unsupported"]
    reached.clear()
    for future in side_by_side(tapes, "replay", action, instrument=False):
        assert "cannot be told which one" in str(future.exception())
    assert reached == []


def test_concurrent_tasks_keep_their_episodes():
    async def run(tape, together):
        async with sp.episode(tape, instrument=False):
            await together.wait()
            drawn = await asyncio.get_running_loop().run_in_executor(None, draw, "same")
            await together.wait()
            return drawn

    async def both(*tapes):
        together = asyncio.Barrier(2)
        return await asyncio.gather(*(run(tape, together) for tape in tapes))

    first, second = sp.empty_tape(), sp.empty_tape()
    recorded = asyncio.run(both(first, second))
    assert asyncio.run(both(second, first)) == recorded[::-1]
    assert len(reached) == 2


def test_a_miss_in_a_thread_fails_the_episode_though_nobody_asks_for_the_result(tape):
    with sp.episode(tape):
        pass
    with pytest.raises(sp.ReplayMissError, match="draw"), sp.episode(tape), ThreadPoolExecutor() as pool:
        pool.submit(draw, "new")
    assert reached == []


def test_work_that_outlives_a_replay_does_not_go_live_but_its_pool_is_free_again(tape, world):
    with sp.episode(tape):
        pass
    ended = threading.Event()
    with ThreadPoolExecutor(2) as pool:
        with sp.episode(tape):
            tool = pool.submit(lambda: ended.wait() and draw("late"))
            request = pool.submit(lambda: ended.wait() and httpx.get(world.url, verify=False))
        with world.unreached():
            ended.set()
            assert "outlived its episode" in str(tool.exception())
            assert "outlived its episode" in str(request.exception())
        assert reached == []
        assert pool.submit(draw, "after").result().startswith("after:")


def test_the_programs_own_context_is_not_copied_into_threads(tape):
    variable = contextvars.ContextVar("variable", default="unset")
    with sp.episode(tape), ThreadPoolExecutor() as pool:
        variable.set("set")
        assert pool.submit(variable.get).result() == "unset"
