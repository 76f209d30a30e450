"""A program that polls for a command's output times out on replay where it did in the recording."""

import _thread
import asyncio
import os
import queue
import select
import selectors
import threading
import time
from subprocess import PIPE, Popen

import pytest

from softprobe_instrumentors.subprocess.transcript import Transcript

SLOW = "echo one; sleep 0.17; echo two; sleep 0.1"
TICK = 0.05


def by_select(child):
    return lambda: os.read(child.stdout.fileno(), 99) if select.select([child.stdout], [], [], TICK)[0] else None


def by_selector(child):
    (selector := selectors.PollSelector()).register(child.stdout, selectors.EVENT_READ)
    return lambda: os.read(child.stdout.fileno(), 99) if selector.select(TICK) else None


def by_poll(child):
    (poller := select.poll()).register(child.stdout, select.POLLIN)
    return lambda: os.read(child.stdout.fileno(), 99) if poller.poll(TICK * 1000) else None


def by_read(child):
    os.set_blocking(child.stdout.fileno(), False)
    return lambda: time.sleep(TICK) or child.stdout.read()


def by_os_read(child):
    def read():
        time.sleep(TICK)
        try:
            return os.read(child.stdout.fileno(), 99)
        except BlockingIOError:
            return None

    os.set_blocking(child.stdout.fileno(), False)
    return read


def lines_of(child):
    lines = queue.Queue()
    threading.Thread(target=lambda: [*map(lines.put, child.stdout), lines.put(b"")], daemon=True).start()
    return lines


def by_queue(child):
    lines = lines_of(child)

    def get():
        try:
            return lines.get(timeout=TICK)
        except queue.Empty:
            return None

    return get


@pytest.mark.parametrize("poller", [by_select, by_selector, by_poll, by_read, by_os_read, by_queue])
def test_each_timeout_comes_again(poller, stage):
    def action():
        with Popen(stage.sh(SLOW), stdout=PIPE) as child:
            return list(iter(poller(child), b""))

    seen = stage.both(action)
    assert seen[seen.index(b"one\n") + 1] is None
    assert b"two\n" in seen


@pytest.mark.parametrize("wait", ["join", "event"])
def test_a_wait_for_the_reading_thread_times_out_again(wait, stage):
    def action():
        with Popen(stage.sh("sleep 0.2; echo late"), stdout=PIPE) as child:
            done, seen = threading.Event(), []
            (reader := threading.Thread(target=lambda: (seen.append(child.stdout.read()), done.set()))).start()
            reader.join(TICK) if wait == "join" else done.wait(TICK)
            early = list(seen)
            reader.join()
        return early, seen

    assert stage.both(action) == ([], [b"late\n"])


def test_a_program_that_no_longer_polls_is_not_held_up(stage):
    def action(polls):
        with Popen(stage.sh(SLOW), stdout=PIPE) as child:
            return b"".join(filter(None, iter(by_select(child), b""))) if polls else child.communicate()[0]

    assert stage.record(lambda: action(True)) == b"one\ntwo\n"
    start = time.monotonic()
    assert stage.replay(lambda: action(False)) == b"one\ntwo\n"
    assert time.monotonic() - start < 1


def test_timeouts_of_other_waits_do_not_hold_back_an_answer(stage):
    def action(unrelated_waits):
        with Popen(stage.sh("sleep 0.1; echo ready; cat"), stdin=PIPE, stdout=PIPE, bufsize=0) as child:
            lines = lines_of(child)
            for _ in range(unrelated_waits):
                threading.Event().wait(TICK)
            child.stdin.write(b"question\n")
            answers = [lines.get(timeout=0.9), lines.get(timeout=0.9)]
            child.stdin.close()
            assert lines.get() == b""
        return answers

    assert stage.record(lambda: action(5)) == stage.replay(lambda: action(0)) == [b"ready\n", b"question\n"]


def test_select_and_asyncio_work_where_no_thread_can_be_started(stage, monkeypatch):
    def refuse(*_):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    async def read(pipe):
        reader = asyncio.StreamReader()
        await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), pipe)
        return await reader.read()

    def action():
        with monkeypatch.context() as patch:
            patch.setattr(_thread, "start_new_thread", refuse)
            first, second = (Popen(stage.sh(f"sleep 0.05; echo {word}"), stdout=PIPE) for word in ("one", "two"))
        with first, second:
            select.select([first.stdout], [], [])
            return first.stdout.read(), asyncio.run(read(os.fdopen(os.dup(second.stdout.fileno()), "rb")))

    assert stage.both(action) == (b"one\n", b"two\n")


def test_our_own_thread_is_never_listed(stage, monkeypatch):
    def add(*args, add=Transcript.add):
        threading.current_thread()
        add(*args)

    monkeypatch.setattr(Transcript, "add", add)
    before = threading.enumerate()
    stage.record(lambda: Popen(stage.sh("sleep 0.05; echo one"), stdout=PIPE).communicate())
    assert set(threading.enumerate()) <= set(before)
