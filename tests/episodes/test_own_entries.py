"""Findings and readings reach the tape before the calls that depend on them, whichever thread met them first."""

import os
import signal
import threading
import time

import pytest

import softprobe_otel as sp
from softprobe_otel._util.locks import ForkSafeLock, LockRank
from softprobe_otel.episodes.observer import Observer


def test_a_finding_is_on_the_tape_while_its_observers_are_still_busy(tape, tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    (note := tmp_path / "work" / "note.txt").write_text("text")
    send, is_busy, may_go_on = sp.tool("send")(lambda text: text), threading.Event(), threading.Event()

    class Slow(Observer):
        def began(self, live):
            if live.call.category.value == "FILESYSTEM":
                is_busy.set()
                may_go_on.wait(10)

    with sp.episode(tape, mode="record"):
        sp.get_episode_context().gate.observers.append(Slow())
        (first := threading.Thread(target=lambda: (time.time(), note.read_text()))).start()
        assert is_busy.wait(10)
        send(note.read_text())
        was_not_held_up = first.is_alive()
        may_go_on.set()
        first.join()

    assert was_not_held_up
    assert [entry.category.value for entry in sp.load_tape(tape).entries] == ["CLOCK", "FILESYSTEM", "TOOL_CALL"]


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_forked_child_can_take_a_lock_that_another_thread_held():
    lock, is_held, may_release = ForkSafeLock(LockRank.RUN_STATE), threading.Event(), threading.Event()

    def hold():
        with lock:
            is_held.set()
            may_release.wait(10)

    (holder := threading.Thread(target=hold)).start()
    is_held.wait(10)
    if (child := os.fork()) == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(5)
        with lock:
            os._exit(0)
    may_release.set()
    holder.join()
    assert os.waitpid(child, 0)[1] == 0
