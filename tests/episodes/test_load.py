"""Many workers in one episode, many episodes at once, and many in a row. FULL_LOAD=1 runs the full sizes."""

import os
import sys
import textwrap

import pytest

from support.programs import run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="counts descriptors in /proc")
FULL = bool(os.environ.get("FULL_LOAD"))

PRELUDE = """
import asyncio, builtins, functools, gc, os, random, resource, socket, subprocess, sys, threading, time, uuid
from concurrent.futures import ProcessPoolExecutor
import http.client, httpx
import softprobe_otel as sp

def fetch(question):
    connection = http.client.HTTPConnection(os.environ["WORLD"])
    try:
        connection.request("POST", "/ask", question)
        return connection.getresponse().read()
    finally:
        connection.close()

def client():
    limits = httpx.Limits(max_connections=8)
    return httpx.AsyncClient(base_url="http://" + os.environ["WORLD"], verify=False, timeout=None, limits=limits)

@sp.tool
def ask(question):
    assert not os.environ.get("REPLAYING"), "the replay ran a tool"
    return [question, os.urandom(8).hex()]

@sp.tool
async def ask_later(question):
    assert not os.environ.get("REPLAYING"), "the replay ran a tool"
    await asyncio.sleep(0)
    return [question, os.urandom(8).hex()]
"""


@pytest.fixture
def passes(tmp_path, tmp_path_factory, world):
    def check(source, *sizes, requests):
        (script := tmp_path / "load.py").write_text(PRELUDE + textwrap.dedent(source))
        temporary = tmp_path_factory.mktemp("tmp")  # short enough for a fork server's socket
        env = {"TMPDIR": temporary, "WORLD": world.url.removeprefix("http://")}
        done = run(sys.executable, script, *sizes, cwd=tmp_path / "work", env=env, timeout=900)
        print(done.stdout)
        assert done.returncode == 0, done.stderr[-3000:]
        assert not list(temporary.iterdir())
        assert len(world.requests) == requests  # those of the recordings

    return check


@pytest.mark.slow
def test_threads_tasks_and_processes_share_one_episode(passes):
    passes(
        """
        def work():
            answers, fetched, together = {}, {}, threading.Barrier(64)
            def in_thread(number):
                together.wait()
                answers[number] = [ask(f"thread {number} {turn}") for turn in range(5)], ask("same")
                fetched[number] = fetch(f"thread {number}")
            async def task(web, number):
                reply = b"" if number % 50 else (await web.post("/ask", content=f"task {number}")).content
                return reply, await ask_later(f"task {number}")
            async def tasks():
                async with client() as web:
                    return await asyncio.gather(*(task(web, number) for number in range(5000)))
            with ProcessPoolExecutor(8) as pool:
                jobs = pool.map(ask, [f"job {number}" for number in range(200)])
                web_jobs = pool.map(fetch, [f"job {number}" for number in range(40)])
                threads = [threading.Thread(target=in_thread, args=[number]) for number in range(64)]
                for thread in threads:
                    thread.start()
                from_tasks = asyncio.run(tasks())
                for thread in threads:
                    thread.join()
                own, same = zip(*(answers[number] for number in range(64)))
                return own, sorted(same), fetched, from_tasks, list(jobs), list(web_jobs)

        if __name__ == "__main__":
            with sp.episode("run.tape", mode="record"):
                recorded = work()
            os.environ["REPLAYING"] = "1"
            with sp.episode("run.tape", mode="replay", strict=True):
                assert work() == recorded
    """,
        requests=64 + 100 + 40,
    )


@pytest.mark.slow
def test_concurrent_episodes_keep_apart_with_few_descriptors(passes):
    """All make the same request and write the same file, so only the episode tells their answers apart."""
    count = 500 if FULL else 100
    source = """
        count = int(sys.argv[1])
        resource.setrlimit(resource.RLIMIT_NOFILE, (int(sys.argv[2]), resource.getrlimit(resource.RLIMIT_NOFILE)[1]))

        async def one(number, mode, together, web):
            with sp.episode(f"{number}.tape", mode=mode, strict=mode == "replay"):
                await together.wait()
                first, name = await ask_later("same"), "shared.txt" if mode == "replay" else os.devnull
                with open(name, "w") as file:
                    file.write(str(number))
                with open("prompt.txt") as file:
                    prompt = file.read()
                await together.wait()
                if mode == "replay":
                    with open(name) as file:
                        assert file.read() == str(number)
                answers = first, prompt, await ask_later("same"), uuid.uuid4(), time.time()
                answers += ((await web.post("/ask", content="same")).content,)
                await together.wait()
                return answers

        async def everyone(mode):
            together = asyncio.Barrier(count)
            async with client() as web:
                return await asyncio.gather(*(one(number, mode, together, web) for number in range(count)))

        with open("prompt.txt", "w") as file:
            file.write("Be brief.")
        recorded = asyncio.run(everyone("record"))
        assert len({answers[0][1] for answers in recorded}) == len({answers[-1] for answers in recorded}) == count
        os.environ["REPLAYING"] = "1"
        assert asyncio.run(everyone("replay")) == recorded
        assert not os.path.exists("shared.txt")
    """
    passes(source, count, 1024 if FULL else 256, requests=count)


@pytest.mark.slow
def test_episodes_in_a_row_leave_nothing_behind(passes):
    source = """
        def pair():
            results = []
            for mode in ("record", "replay"):
                with sp.episode("run.tape", mode=mode):
                    with open("notes.txt", "w") as file:
                        file.write("note")
                    results.append([ask("question"), fetch("question"), random.random(), time.time()])
            assert results[0] == results[1]

        def state():
            for cache in gc.get_objects():  # one with a bound may still be filling, as with each new Date header
                if type(cache) is type(functools.cache(id)) and cache.cache_info().maxsize:
                    cache.cache_clear()
            gc.collect()
            owners = builtins, os, time, random, uuid, socket.socket, subprocess.Popen, threading.Thread
            hooks = len(sys.meta_path), len(sys.path_hooks), threading.active_count()
            return [dict(vars(owner)) for owner in owners], hooks, len(os.listdir("/proc/self/fd"))

        for _ in range(30):
            pair()
        before = state()
        blocks, pairs = sys.getallocatedblocks(), int(sys.argv[1]) // 2
        for _ in range(pairs):
            pair()
        assert state() == before
        assert type(open) is type(os.stat) is type(time.time) is type(len)
        sys._clear_type_cache()
        grown = sys.getallocatedblocks() - blocks
        print(grown, "more blocks")
        assert grown < 200, grown
        assert sorted(os.listdir()) in (["notes.txt", "run.tape"], ["notes.txt", "run.tape", "run.tape.cas"])
    """
    count = 10_000 if FULL else 300
    passes(source, count, requests=30 + count // 2)
