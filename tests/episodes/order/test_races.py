"""Calls that overlapped end in the recorded order, and each answer goes to whoever got it."""

import asyncio
import queue
import select
import subprocess
import threading
import time
import urllib.request
import uuid
from concurrent import futures

import httpx
import msgspec
import pytest

import softprobe_otel as sp
from softprobe_otel.episodes.order import schedule
from support.world import token

RACE = (("slow", 0.2), ("middle", 0.1), ("quick", 0))


@sp.tool
def work(name, seconds):
    time.sleep(seconds)
    return f"{name}-{token()}"


@sp.tool
async def work_async(name, seconds):
    import anyio

    await anyio.sleep(seconds)
    return f"{name}-{token()}"


def names(answers):
    return [answer.partition("-")[0] for answer in answers]


def is_reordered(found):
    """On a busy machine the middle one may come last, but the calls do not end in the order in which they began."""
    return sorted(found) == ["middle", "quick", "slow"] and found[0] != "slow"


def shell(name, seconds):
    return f"sleep {seconds}; echo {name}-$$"


@pytest.fixture
def blocking(slow):
    import requests

    client = httpx.Client()
    yield {
        "httpx": lambda *job: client.get(slow(*job)).text,
        "requests": lambda *job: requests.get(slow(*job)).text,
        "urllib": lambda *job: urllib.request.urlopen(slow(*job)).read().decode(),
        "tool": work,
        "command": lambda *job: subprocess.check_output(shell(*job), shell=True, text=True),
    }
    client.close()


@pytest.fixture
def awaitable(slow):
    import aiohttp

    async def with_httpx(*job):
        async with httpx.AsyncClient(verify=False) as client:
            return (await client.get(slow(*job))).text

    async def with_aiohttp(*job):
        async with aiohttp.request("GET", slow(*job)) as response:
            return await response.text()

    async def command(*job):
        process = await asyncio.create_subprocess_shell(shell(*job), stdout=subprocess.PIPE)
        return (await process.communicate())[0].decode()

    return {
        "httpx": with_httpx,
        "aiohttp": with_aiohttp,
        "tool": work_async,
        "command": command,
        "thread": lambda *job: asyncio.to_thread(work, *job),
    }


def as_released(tape):
    """Leaves on a tape only what release 0.2.0 wrote."""
    loaded = sp.load_tape(tape).in_memory()
    loaded.setup.has_order = False
    kept = [entry for entry in loaded.entries if entry.operation != "timer"]
    loaded.entries[:] = [
        msgspec.structs.replace(entry, sequence=number, strand="", timeline_us=None)
        for number, entry in enumerate(kept, 1)
    ]
    return loaded


@pytest.fixture
def same_on_replay(round_trip, world, tape):
    """Returns what the recording gave, after checking replays of its tape, of an older form of it, and of `out`."""

    def check(action, *, older=True):
        recorded, replayed = round_trip(action)
        assert replayed == recorded
        with world.unreached():
            with sp.episode(tape, out=(out := tape.with_name("out.tape"))):
                assert action() == recorded
            for other in (out, *([as_released(tape)] if older else [])):
                with sp.episode(other, strict=True):
                    assert action() == recorded
        return recorded

    return check


@pytest.mark.parametrize("kind", ["httpx", "requests", "urllib", "tool", "command"])
def test_pool_jobs_complete_in_the_recorded_order(kind, blocking, same_on_replay):
    def race():
        with futures.ThreadPoolExecutor(3) as pool:
            return [done.result() for done in futures.as_completed([pool.submit(blocking[kind], *job) for job in RACE])]

    assert is_reordered(names(same_on_replay(race)))


@pytest.mark.parametrize("kind", ["httpx", "aiohttp", "tool", "command", "thread"])
@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
def test_only_the_first_task_is_done_when_the_wait_ends(kind, loop, awaitable, same_on_replay):
    async def race():
        pending, rounds = {asyncio.ensure_future(awaitable[kind](*job)) for job in RACE}, []
        while pending:
            done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            rounds.append(sorted(task.result() for task in done))
        return rounds

    rounds = same_on_replay(lambda: __import__(loop).run(race()))
    assert is_reordered(names(answer for done in rounds for answer in done))


@pytest.mark.parametrize("kind", ["httpx", "tool"])
def test_trio_tasks_end_in_order_and_draw_their_own_values(kind, awaitable, same_on_replay):
    import trio

    async def race():
        found = []

        async def job(name, seconds):
            mine = uuid.uuid4()
            found.append((await awaitable[kind](name, seconds), mine, await work_async("equal", 0)))

        async with trio.open_nursery() as nursery:
            for one in RACE:
                nursery.start_soon(job, *one)
        return found

    assert is_reordered(names(answer for answer, *_ in same_on_replay(lambda: trio.run(race), older=False)))


@pytest.mark.parametrize("kind", ["httpx", "requests", "tool", "command"])
def test_threads_that_ask_the_same_at_once_each_get_their_own_answer(kind, blocking, round_trip):
    delays = iter(([0, 0.01, 0.02, 0.03], [0.03, 0.02, 0.01, 0]))

    def ask_all():
        def ask(delay):
            select.select([], [], [], delay)  # as a scheduler might hold it up
            return blocking[kind]("equal", 0.04)

        with futures.ThreadPoolExecutor(4) as pool:
            return list(pool.map(ask, next(delays)))

    recorded, replayed = round_trip(ask_all)
    assert replayed == recorded
    assert len(set(recorded)) == 4


@pytest.mark.parametrize("kind", ["httpx", "aiohttp", "generator"])
def test_streams_interleave_as_they_did(kind, slow, same_on_replay):
    import aiohttp

    @sp.tool
    async def generate(name, seconds):
        for _ in range(3):
            await asyncio.sleep(seconds)
            yield f"{name}-{token()}".encode()

    async def pieces(name, seconds):
        if kind == "generator":
            async for piece in generate(name, seconds):
                yield piece
        elif kind == "httpx":
            async with httpx.AsyncClient(verify=False) as client, client.stream("GET", slow(name, seconds, 3)) as got:
                async for piece in got.aiter_raw():
                    yield piece
        else:
            async with aiohttp.request("GET", slow(name, seconds, 3)) as got:
                async for piece in got.content.iter_any():
                    yield piece

    async def both():
        seen = []

        async def follow(*job):
            async for piece in pieces(*job):
                seen.append(piece.decode())

        await asyncio.gather(follow("a", 0.05), follow("b", 0.07))
        return seen

    seen = names(same_on_replay(lambda: asyncio.run(both()), older=False))
    assert sorted(seen) == [*"aaabbb"]
    assert seen not in ([*"aaabbb"], [*"bbbaaa"])


def test_sets_of_finished_futures_and_tasks_have_the_order_that_they_had(round_trip):
    async def draw(number):
        return await work_async(f"{number} {uuid.uuid4()}", 0)

    async def in_tasks():
        done, _ = await asyncio.wait([asyncio.create_task(draw(number)) for number in range(12)])
        started = [await call for call in asyncio.as_completed([draw(number) for number in range(12)])]
        return [task.result() for task in done], started

    def program():
        kept.append([futures.Future() for _ in range(3 * len(kept))])  # so that the addresses differ
        with futures.ThreadPoolExecutor(4) as pool:
            jobs = [pool.submit(work, number, 0) for number in range(12)]
        return [job.result() for job in futures.as_completed(jobs)], asyncio.run(in_tasks())

    kept = []
    recorded, replayed = round_trip(program)
    assert replayed == recorded


def in_thread(function, *args):
    (thread := threading.Thread(target=function, args=args)).start()
    return thread


def with_result(seconds, timeout):
    with futures.ThreadPoolExecutor() as pool:
        try:
            return pool.submit(work, "call", seconds).result(timeout)
        except TimeoutError:
            return "late"


def with_wait(seconds, timeout):
    with futures.ThreadPoolExecutor() as pool:
        done, _ = futures.wait([pool.submit(work, "call", seconds)], timeout)
        return done.pop().result() if done else "late"


def with_queue(seconds, timeout):
    answers = queue.Queue()
    thread = in_thread(lambda: answers.put(work("call", seconds)))
    try:
        return answers.get(timeout=timeout)
    except queue.Empty:
        return "late"
    finally:
        thread.join()


def with_condition(seconds, timeout, wait=lambda condition, _, timeout: condition.wait(timeout)):
    condition, answers = threading.Condition(), []

    def ask():
        answer = work("call", seconds)
        with condition:
            answers.append(answer)
            condition.notify()

    with condition:
        thread = in_thread(ask)
        answer = answers[0] if wait(condition, answers, timeout) else "late"
    thread.join()
    return answer


def with_predicate(seconds, timeout):
    return with_condition(seconds, timeout, lambda condition, got, timeout: condition.wait_for(lambda: got, timeout))


def with_semaphore(seconds, timeout):
    done, answers = threading.Semaphore(0), []
    thread = in_thread(lambda: (answers.append(work("call", seconds)), done.release()))
    answer = answers[0] if done.acquire(timeout=timeout) else "late"
    thread.join()
    return answer


def with_join(seconds, timeout):
    answers = ["late"]
    (thread := in_thread(lambda: answers.append(work("call", seconds)))).join(timeout)
    answer = answers[-1]
    thread.join()
    return answer


def with_wait_for(seconds, timeout):
    async def main():
        try:
            return await asyncio.wait_for(asyncio.to_thread(work, "call", seconds), timeout)
        except TimeoutError:
            return "late"

    return asyncio.run(main())


def with_sleep(seconds, timeout):
    async def main():
        tasks = [asyncio.create_task(one) for one in (work_async("call", seconds), asyncio.sleep(timeout, "late"))]
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait(tasks[:1])
        return done.pop().result()

    return asyncio.run(main())


@pytest.mark.parametrize(
    "waiting",
    [
        with_result,
        with_wait,
        with_queue,
        with_join,
        with_wait_for,
        with_sleep,
        with_condition,
        with_predicate,
        with_semaphore,
    ],
)
def test_a_timed_wait_ends_as_it_did(waiting, same_on_replay):
    assert names(same_on_replay(lambda: [waiting(0.15, 0.03), waiting(0.02, 5)])) == ["late", "call"]


def stretched(tape, times):
    """The same tape, as if each call had taken that many times as long."""
    loaded = sp.load_tape(tape).in_memory()
    for entry in loaded.entries:
        entry.start_us, entry.duration_us = entry.start_us * times, entry.duration_us * times
        entry.timeline_us = entry.timeline_us and [step * times for step in entry.timeline_us]
    return loaded


def test_a_poll_runs_as_often_as_it_did(same_on_replay):
    def poll():
        with futures.ThreadPoolExecutor() as pool:
            job, polls = pool.submit(work, "call", 0.2), 0
            while not futures.wait([job], 0.03).done:
                polls += 1
            return polls

    assert same_on_replay(poll, older=False) > 1


def test_no_recorded_time_is_slept_away(tape):
    def program():
        work("first", 0.01)
        with futures.ThreadPoolExecutor(3) as pool:
            return names(done.result() for done in futures.as_completed([pool.submit(work, *job) for job in RACE]))

    with sp.episode(tape):
        recorded = program()
    with sp.episode(stretched(tape, 100_000)):  # hours, which the suite's timeout would not allow
        assert program() == recorded


def test_a_call_is_not_over_before_the_work_that_went_on_during_it(round_trip):
    def program():
        with futures.ThreadPoolExecutor() as pool:
            job = pool.submit(work, "call", 0.3)
            sum(range(1_000_000))
            return job.done()

    assert round_trip(program) == (False, False)


@pytest.mark.parametrize("workers", [1, 0])
def test_a_changed_program_goes_on_without_the_awaited_call(workers, tape, monkeypatch):
    monkeypatch.setattr(schedule, "GRACE_S", 0.05)
    with sp.episode(tape), futures.ThreadPoolExecutor(3) as pool:
        recorded = [job.result() for job in [pool.submit(work, *job) for job in RACE]]
    with sp.episode(stretched(tape, 10)), futures.ThreadPoolExecutor(1) as pool:
        replayed = [pool.submit(work, *job).result() if workers else work(*job) for job in RACE[:2]]
    assert replayed == recorded[:2]


GREEN = {
    "gevent": """
        from gevent import monkey; monkey.patch_all()
        from gevent import spawn
        join = lambda job: job.get()
    """,
    "eventlet": """
        import warnings; warnings.simplefilter("ignore")
        import eventlet; eventlet.monkey_patch()
        import sys; sys.setswitchinterval(1e-6)  # so that our thread and the greenlets contend for locks
        spawn, join = eventlet.spawn, lambda job: job.wait()
    """,
    "processes": """
        import multiprocessing
        spawn = lambda *job: (process := multiprocessing.get_context("fork").Process(target=job[0], args=job[1:]),
            process.start())[0]
        join = lambda job: job.join()
    """,
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", GREEN)
def test_greenlets_and_processes_end_in_order_and_get_their_own_answers(kind, program, world, slow):
    app = program(
        GREEN[kind]
        + f"""
        import urllib.request, uuid
        def job(url):
            mine = uuid.uuid4()
            first, second = (urllib.request.urlopen(one).read() for one in (url, "{slow("equal", 0)}"))
            print(first, mine, second, flush=True)
        for one in [spawn(job, url) for url in {[slow(name, 4 * seconds) for name, seconds in RACE]}]:
            join(one)
        """
    )
    assert is_reordered(names(line[2:] for line in app.round_trip(world).splitlines()))


@pytest.mark.slow
@pytest.mark.kernel("seccomp")
def test_a_program_that_waits_for_the_kernels_guard_is_not_taken_for_idle(program, world, slow):
    app = program(f"""
        import asyncio, httpx

        async def job(client, url):
            answer, loop = (await client.get(url)).text, asyncio.get_running_loop()
            for _ in range(300 * ("quick" in url)):
                loop.call_soon_threadsafe(int)  # which sends on a socket
                await asyncio.sleep(0)
            print(answer)

        async def main():
            async with httpx.AsyncClient() as client:
                await asyncio.gather(job(client, "{slow("slow", 1)}"), job(client, "{slow("quick", 0)}"))

        asyncio.run(main())
    """)
    assert names(app.round_trip(world).split()) == ["quick", "slow"]
