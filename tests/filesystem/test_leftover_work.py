"""Work that a replay started, and that goes on after it, changes no real file."""

import asyncio
import atexit
import logging
import os
import shutil
import sqlite3
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import softprobe_otel as sp
from support.disks import state_of

pytestmark = pytest.mark.interpreter


@pytest.fixture(autouse=True)
def project(folder):
    return folder("project", {"notes.txt": "real", "data/inner.txt": "real"})


def replaying(**options):
    return sp.episode(sp.empty_tape(), mode="replay", **options)


def outcome_of(action):
    try:
        return action()
    except sp.ReplayMissError as error:
        return error.diagnostic.detail


def after_replay(action, **options):
    """Return what `action` gives in a pool's job that goes on once its replay has ended."""
    ended = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        with replaying(**options):
            job = pool.submit(lambda: ended.wait() and outcome_of(action))
        ended.set()
    return job.result()


def in_new_thread(action):
    outcomes = []
    (thread := threading.Thread(target=lambda: outcomes.append(outcome_of(action)))).start()
    thread.join()
    return outcomes[0]


async def in_executor(action):
    return await asyncio.get_running_loop().run_in_executor(None, action)


CHANGES = {
    "write": lambda: Path("notes.txt").write_text("late"),
    "create": lambda: os.open("new.txt", os.O_CREAT | os.O_RDONLY),
    "remove": lambda: os.remove("notes.txt"),
    "rename": lambda: os.replace("notes.txt", "moved.txt"),
    "mkdir": lambda: os.makedirs("a/b"),
    "rmtree": lambda: shutil.rmtree("data"),
    "link": lambda: os.symlink("notes.txt", "link"),
    "chmod": lambda: os.chmod("notes.txt", 0o600),
    "truncate": lambda: os.truncate("notes.txt", 0),
    "sqlite": lambda: sqlite3.connect("late.db"),
    "new job": lambda: asyncio.run(in_executor(lambda: Path("notes.txt").write_text("late"))),
    "new thread": lambda: in_new_thread(lambda: Path("notes.txt").write_text("late")),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_refused(change, project):
    before = state_of(project)
    assert "may not write to" in after_replay(CHANGES[change])
    assert state_of(project) == before


def test_reads_logs_and_live_files_go_ahead():
    def action():
        os.makedirs("data", exist_ok=True)
        Path("gone.txt").unlink(missing_ok=True)
        logging.FileHandler("late.txt").close()
        Path("live.txt").write_text("live")
        return Path("notes.txt").read_text()

    assert after_replay(action, live="file:live.txt") == "real"
    assert Path("late.txt").exists()
    assert Path("live.txt").read_text() == "live"


def test_a_task():
    async def later(ended):
        await ended.wait()
        return outcome_of(CHANGES["write"])

    async def main():
        async with replaying():
            task = asyncio.create_task(later(ended := asyncio.Event()))
        ended.set()
        Path("own.txt").write_text("the code around the episode is free")
        return await task

    assert asyncio.run(main()).endswith("may not write to notes.txt")
    assert Path("notes.txt").read_text() == "real"


def test_a_finalizer():
    with replaying():
        finalizer = weakref.finalize(threading.main_thread(), os.remove, "notes.txt")
    assert "may not write to notes.txt" in outcome_of(finalizer)
    assert Path("notes.txt").exists()


def test_an_exit_handler_can_be_unregistered():
    def handler():
        raise AssertionError

    with replaying():
        assert atexit.register(handler) is handler
    alive = weakref.ref(handler)
    atexit.unregister(handler)
    del handler
    assert alive() is None


@pytest.mark.slow
def test_an_exit_handler_writes_after_a_recording_only():
    program = """if True:
        import atexit, pathlib, sys, softprobe_otel as sp
        atexit.register(pathlib.Path("outer.txt").write_text, sys.argv[1])
        with sp.episode("run.tape", mode=sys.argv[1]):
            atexit.register(pathlib.Path("notes.txt").write_text, sys.argv[1])
    """
    for mode in ("record", "replay"):
        done = subprocess.run([sys.executable, "-c", program, mode], capture_output=True, text=True, check=True)
    assert "may not write to notes.txt" in done.stderr
    assert [Path(name).read_text() for name in ("notes.txt", "outer.txt")] == ["record", "replay"]
