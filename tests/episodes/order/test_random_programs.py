"""Random concurrent programs: each replay must print what its recording did."""

import asyncio
import os
import queue
import subprocess
import threading
import time
import uuid
from concurrent import futures
from pathlib import Path

import httpx
import pytest
from hypothesis import HealthCheck, Phase, given, settings, strategies as st

import softprobe_otel as sp
from support.world import token

seconds = st.sampled_from([0, 0.004, 0.011, 0.023])
name = st.sampled_from("ab")  # so that many requests are equal
calls = st.tuples(st.sampled_from(["http", "tool", "command"]), name, seconds)
steps = st.recursive(
    # Two threads that only compute would race without us, so each step has a call or a sleep.
    calls
    | st.tuples(st.just("sleep"), name, seconds.filter(bool))
    | st.tuples(st.just("in_turn"), st.tuples(st.tuples(st.sampled_from(["file", "uuid"]), name), calls)),
    lambda inner: (
        st.tuples(
            st.sampled_from(["in_turn", "gather", "as_completed", "queue"]), st.lists(inner, min_size=2, max_size=3)
        )
        | st.tuples(st.just("timeout"), calls, st.sampled_from([0.007, 0.017, 5]))
    ),
    max_leaves=7,
)
programs = st.tuples(st.sampled_from(["gather", "as_completed", "queue"]), st.lists(steps, min_size=2, max_size=3))


@sp.tool
def tool(name, seconds):
    time.sleep(seconds)
    return token()


@sp.tool
async def async_tool(name, seconds):
    await asyncio.sleep(seconds)
    return token()


class Program:
    """Runs steps, and prints each result as it comes. `place` names a step, so that each has a file of its own."""

    def __init__(self, url):
        self.url, self.printed = url, []

    def show(self, place, result):
        self.printed.append((place, result))
        return result

    def local(self, kind, place, name):
        if kind == "uuid":
            return uuid.uuid4().hex
        Path(place).write_text(Path(f"given-{name}").read_text() + place)
        return Path(place).read_text()


class Threads(Program):
    def run(self, step, place="0"):
        kind, *rest = step
        if kind in ("file", "uuid"):
            return self.local(kind, place, rest[0])
        return self.show(place, getattr(self, kind)(place, *rest))

    def http(self, _, *job):
        return self.client.get(self.url(*job)).text

    def tool(self, _, *job):
        return tool(*job)

    def command(self, _, name, seconds):
        return subprocess.check_output(f"sleep {seconds}; echo {name} $$", shell=True, text=True)

    def sleep(self, _, name, seconds):
        time.sleep(seconds)

    def in_turn(self, place, steps):
        return [self.run(step, f"{place}.{n}") for n, step in enumerate(steps)]

    def gather(self, place, steps, order=iter):
        with futures.ThreadPoolExecutor(len(steps)) as pool:
            jobs = [pool.submit(self.run, step, f"{place}.{n}") for n, step in enumerate(steps)]
            return [job.result() for job in order(jobs)]

    def as_completed(self, place, steps):
        return self.gather(place, steps, futures.as_completed)

    def queue(self, place, steps):
        results = queue.Queue()
        for n, step in enumerate(steps):
            threading.Thread(target=lambda *job: results.put(self.run(*job)), args=(step, f"{place}.{n}")).start()
        return [results.get() for _ in steps]

    def timeout(self, place, step, timeout):
        with futures.ThreadPoolExecutor(1) as pool:
            try:
                return pool.submit(self.run, step, f"{place}.0").result(timeout)
            except TimeoutError:
                return "late"

    def main(self, step):
        with httpx.Client(verify=False) as self.client:
            self.run(step)


class Tasks(Program):
    async def run(self, step, place="0"):
        kind, *rest = step
        if kind in ("file", "uuid"):
            return self.local(kind, place, rest[0])
        return self.show(place, await getattr(self, kind)(place, *rest))

    async def http(self, _, *job):
        return (await self.client.get(self.url(*job))).text

    async def tool(self, _, name, seconds):
        return await (async_tool(name, seconds) if name == "a" else asyncio.to_thread(tool, name, seconds))

    async def command(self, _, name, seconds):
        process = await asyncio.create_subprocess_shell(f"sleep {seconds}; echo {name} $$", stdout=subprocess.PIPE)
        return (await process.communicate())[0]

    async def sleep(self, _, name, seconds):
        await asyncio.sleep(seconds)

    async def in_turn(self, place, steps):
        return [await self.run(step, f"{place}.{n}") for n, step in enumerate(steps)]

    def tasks(self, place, steps):
        return [asyncio.create_task(self.run(step, f"{place}.{n}")) for n, step in enumerate(steps)]

    async def gather(self, place, steps):
        return await asyncio.gather(*self.tasks(place, steps))

    async def as_completed(self, place, steps):
        return [await task for task in asyncio.as_completed(self.tasks(place, steps))]

    async def queue(self, place, steps):
        results = asyncio.Queue()
        for task in self.tasks(place, steps):
            task.add_done_callback(results.put_nowait)
        return [(await results.get()).result() for _ in steps]

    async def timeout(self, place, step, timeout):
        (task,) = self.tasks(place, [step])
        try:
            return await asyncio.wait_for(asyncio.shield(task), timeout)
        except TimeoutError:
            await task
            return "late"

    def main(self, step):
        async def main():
            async with httpx.AsyncClient(verify=False) as self.client:
                await self.run(step)

        asyncio.run(main())


def answers(printed):
    """Return what each single step got, in no order."""
    return {place: result for place, result in printed if not isinstance(result, list)}


TIES = pytest.mark.xfail(reason="under asyncio, ends that tie can be seen in another order", strict=False)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "view"), [(Threads, list), (Tasks, answers), pytest.param(Tasks, list, marks=TIES)])
@settings(
    max_examples=int(os.environ.get("RANDOM_PROGRAMS", "25")),
    phases=[Phase.generate],
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(step=programs)
def test_a_replay_prints_what_its_recording_did(kind, view, step, world, slow, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        Path(f"given-{name}").write_text(token())
    recorded, replayed, tape = kind(slow), kind(slow), sp.empty_tape()
    with sp.episode(tape):
        recorded.main(step)
    for name in "ab":
        Path(f"given-{name}").unlink()
    with world.unreached(), sp.episode(tape, strict=True):
        replayed.main(step)
    assert view(replayed.printed) == view(recorded.printed), "\n".join(
        map(str, zip(recorded.printed, replayed.printed, strict=False))
    )
