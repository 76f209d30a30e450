import functools
import multiprocessing
import socket
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import pytest

import softprobe_otel as sp
from support import worker_jobs
from support.programs import run

pytestmark = [
    pytest.mark.interpreter,
    pytest.mark.filterwarnings("ignore:.*is multi-threaded, use of fork:DeprecationWarning"),
]

FORK = multiprocessing.get_context("fork")


@pytest.fixture(params=["fork", "spawn", "forkserver"])
def processes(request):
    return multiprocessing.get_context(request.param)


def in_processes(processes, count, target, *args):
    results = processes.SimpleQueue()
    workers = [processes.Process(target=target, args=(results, *args)) for _ in range(count)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0] * count
    return sorted(results.get() for _ in workers)


@pytest.mark.slow
def test_workers_share_a_tape_in_memory_and_use_each_entry_once(processes, world):
    with sp.episode(tape := sp.empty_tape()):
        recorded = in_processes(processes, 2, worker_jobs.draw_into, world.url, "same")
    assert [entry.operation for entry in tape.entries if entry.category == "TOOL_CALL"] == ["draw", "draw"]
    with world.unreached(), pytest.raises(sp.ReplayMissError, match="already used"), sp.episode(tape):
        replayed = in_processes(processes, 3, worker_jobs.draw_into, world.url, "same")
    assert replayed == ["already used", *recorded]


def test_a_pool_older_than_the_episodes_serves_each_and_then_none(processes, round_trip, world):
    with ProcessPoolExecutor(1, processes) as pool:
        assert pool.submit(worker_jobs.episode_id).result() is None
        recorded, replayed = round_trip(lambda: list(pool.map(worker_jobs.draw, [world.url] * 3, "aab")))
        assert replayed == recorded
        assert pool.submit(worker_jobs.episode_id).result() is None
        assert "/after" in pool.submit(worker_jobs.draw, world.url, "after").result()


def test_a_pool_started_in_a_replay_is_initialised_in_it_and_leaves_it(processes, tape, world):
    def start_and_ask():
        pool = processes.Pool(1, worker_jobs.draw_at_start, [world.url])
        return pool, pool.apply(worker_jobs.drawn_at_start)

    with sp.episode(tape):
        pool, recorded = start_and_ask()
    pool.terminate()
    with world.unreached(), sp.episode(tape):
        pool, replayed = start_and_ask()
    with pool:
        assert replayed == recorded
        assert "/after" in pool.apply(worker_jobs.draw, (world.url, "after"))


@pytest.mark.slow
def test_every_way_of_giving_work_to_a_pool(round_trip, world):
    draw = functools.partial(worker_jobs.draw, world.url)

    def action():
        called_back = []
        pool.apply_async(draw, ["a"], {}, lambda _: called_back.append(draw("callback"))).get()
        return [
            called_back,
            pool.apply(func=draw, args=["b"]),
            pool.map(draw, "cd"),
            pool.map_async(draw, "e").get(),
            pool.starmap(draw, ["f"]),
            pool.starmap_async(func=draw, iterable=["g"]).get(),
            list(pool.imap(draw, "hi")),
            sorted(pool.imap_unordered(draw, "jk", 2)),
        ]

    with FORK.Pool(2) as pool:
        recorded, replayed = round_trip(action)
    assert replayed == recorded


@pytest.mark.slow
def test_no_entry_is_lost_or_used_twice_among_busy_workers(round_trip, tape, world):
    def action():
        with FORK.Pool(4, maxtasksperchild=20) as pool:
            return sorted(pool.starmap(worker_jobs.draw, [(world.url, "same")] * 120, chunksize=1))

    recorded, replayed = round_trip(action)
    assert len(set(recorded)) == sum(entry.operation == "draw" for entry in sp.load_tape(tape).entries) == 120
    assert replayed == recorded


def test_concurrent_episodes_stay_apart_in_one_worker(world):
    together = threading.Barrier(2, timeout=60)

    def run(tape):
        with sp.episode(tape, instrument=False):
            together.wait()
            drawn = [pool.submit(worker_jobs.draw, world.url, "same").result() for _ in range(3)]
            together.wait()
            return drawn

    tapes = [sp.empty_tape(), sp.empty_tape()]
    with ProcessPoolExecutor(1, FORK) as pool, ThreadPoolExecutor(2) as threads:
        pool.submit(int).result()
        recorded = list(threads.map(run, tapes))
        with world.unreached():
            assert list(threads.map(run, tapes[::-1])) == recorded[::-1]


def test_a_tool_owns_what_its_workers_do(processes, tape, world):
    @sp.tool("outer")
    def outer():
        return in_processes(processes, 1, worker_jobs.draw_into, world.url, "a"), pool.apply(
            worker_jobs.draw, (world.url, "b")
        )

    with sp.episode(tape), FORK.Pool(1) as pool:
        outer()
    assert [entry.operation for entry in sp.load_tape(tape).entries if entry.category == "TOOL_CALL"] == ["outer"]
    assert world.requests == ["GET /a", "GET /b"]


def test_a_stream_that_a_forked_worker_leaves_open_is_taped(round_trip):
    recorded, replayed = round_trip(lambda: in_processes(FORK, 1, worker_jobs.leave_a_stream_open))
    assert replayed == recorded


def test_a_task_that_starts_after_its_replay_has_ended_does_not_go_live(tape, world):
    with sp.episode(tape):
        pass
    with FORK.Manager() as manager, ProcessPoolExecutor(1, FORK) as pool, world.unreached():
        ended = manager.Event()
        pool.submit(ended.wait)
        with sp.episode(tape):
            late = pool.submit(worker_jobs.draw, world.url, "late")
            connecting = pool.submit(socket.create_connection, world.server_address)
            harmless = pool.submit(sum, [1, 2])
        ended.set()
        assert "outlived its episode" in str(late.exception())
        assert "outlived its episode" in str(connecting.exception())
        assert harmless.result() == 3


@pytest.mark.parametrize("mode", ["record", "replay"])
def test_a_worker_that_is_still_starting_when_its_episode_ends_serves_on(mode, tape, world):
    with sp.episode(tape):
        pass
    with sp.episode(tape, mode=mode):
        pool = multiprocessing.get_context("spawn").Pool(1)
    with pool:
        assert "/after" in pool.apply_async(worker_jobs.draw, (world.url, "after")).get(60)
    assert [path.name for path in tape.parent.iterdir()] == [tape.name]


def test_managers_are_part_of_the_program(round_trip):
    def action():
        with FORK.Manager() as new, ThreadPoolExecutor(1) as thread:
            return [thread.submit(list, manager.list([1])).result() for manager in (old, new)]

    with FORK.Manager() as old:
        assert round_trip(action) == ([[1], [1]], [[1], [1]])


def test_the_guard_stands_in_a_worker(tape, world):
    with sp.episode(tape):
        pass
    with FORK.Pool(1) as pool, world.unreached(), pytest.raises(sp.ReplayMissError, match="SOCKET"), sp.episode(tape):
        pool.apply_async(socket.create_connection, [world.server_address]).wait()


@pytest.mark.slow
def test_workers_of_every_kind_under_the_launcher(program, world):
    app = program("""
        import multiprocessing, os, sys, types, httpx
        from concurrent.futures import ProcessPoolExecutor

        def get(label):
            return httpx.get(f"{os.environ['URL']}/{label}", params={"from": __file__}, verify=False).json()["mark"]

        if __name__ == "__main__":
            for method in ("fork", "spawn", "forkserver"):
                with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
                    print(pool.submit(get, method).result())
                    pool.submit(get, os.environ.get("LAST", "last"))
        else:
            print("imported", get("import"), flush=True)
    """)
    assert app.round_trip(world, env={"URL": world.url}).count("imported") == 2
    app.script = app.script.parent.rename(app.folder / "moved") / "app.py"
    with world.unreached():
        missed = app.replay(env={"URL": world.url, "LAST": "other"})
    assert missed.returncode == 3
    assert "3 misses" in missed.stderr


def test_a_fork_server_that_a_replay_started_is_free_afterwards(tmp_path, world):
    (tmp_path / "app.py").write_text(f"""
import multiprocessing, softprobe_otel as sp
from support import worker_jobs

def run(*args):
    (worker := multiprocessing.get_context("forkserver").Process(target=args[0], args=args[1:])).start()
    worker.join()

if __name__ == "__main__":
    with sp.episode(sp.empty_tape(), mode="replay"):
        run(int)
    run(worker_jobs.draw, {world.url!r}, "after")
""")
    result = run(sys.executable, "app.py", cwd=tmp_path, env={"PYTHONPATH": Path(worker_jobs.__file__).parents[1]})
    assert (result.stderr, world.requests) == ("", ["GET /after"])


@pytest.mark.slow
def test_what_a_fork_server_preloads_is_in_the_episode(program, world):
    app = program("""
        import multiprocessing, os, sys

        def show():
            print(sys.modules["preloaded"].answer)

        if __name__ == "__main__":
            multiprocessing.set_start_method("forkserver")
            multiprocessing.set_forkserver_preload(["preloaded"])
            (worker := multiprocessing.Process(target=show)).start()
            worker.join()
            sys.exit(worker.exitcode)
    """)
    app.script.with_name("preloaded.py").write_text(
        f"import urllib3; answer = urllib3.request('GET', {world.url!r}).data"
    )
    assert "mark" in app.round_trip(world, env={"PYTHONPATH": app.script.parent})


@pytest.mark.slow
@pytest.mark.parametrize("launched", [True, False])
def test_workers_share_the_files_of_a_replay(launched, program):
    app = program("""
        import contextlib, multiprocessing, os, sys, softprobe_otel as sp
        from pathlib import Path

        def copy(name):
            Path(name).write_text(Path("given.txt").read_text() + name)

        if __name__ == "__main__":
            with sp.episode(sys.argv[1]) if sys.argv[1:] else contextlib.nullcontext():
                for method in ("fork", "spawn", "forkserver"):
                    with multiprocessing.get_context(method).Pool(1) as pool:
                        pool.apply(copy, [method])
                    print(Path(method).read_text())
    """)
    (app.folder / "record").mkdir()
    (app.folder / "record" / "given.txt").write_text("by ")
    for mode in ("record", "replay"):
        result = app.launch(mode) if launched else run(sys.executable, app.script, app.tape, cwd=app.folder / mode)
        assert (result.returncode, result.stdout) == (0, "by fork\nby spawn\nby forkserver\n"), result.stderr
    assert not list((app.folder / "replay").iterdir())


def test_a_fork_while_another_thread_makes_the_first_entry(program):
    source = """
        import os, signal, sys, threading, time, softprobe_otel as sp

        importing = threading.Event()

        def stall(event, args):
            if event == "import" and args[0] == "opentelemetry.sdk.trace" and not importing.is_set():
                importing.set()
                time.sleep(0.3)

        sys.addaudithook(stall)
        threading.Thread(target=sp.wrap_tool_call, kwargs={"operation": "first", "fn": int}).start()
        assert importing.wait(30)
        if not os.fork():
            signal.alarm(20)
            sp.wrap_tool_call(operation="in child", fn=int)
            os._exit(0)
        print(os.wait()[1])
    """
    app = program(source)
    recorded = app.record()
    assert recorded.stdout == "0\n", recorded.stderr
    calls = [entry for entry in sp.load_tape(app.tape).entries if entry.category == "TOOL_CALL"]
    assert {entry.operation for entry in calls} == {"first", "in child"}
