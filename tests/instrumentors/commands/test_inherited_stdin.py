"""A command that read the program's own stdin is not served to a replay that was given other input."""

import contextlib
import os
import subprocess
import sys
import threading

import pytest

import softprobe_otel as sp

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs tee(2)")
LARGE = b"x" * 100_000


@contextlib.contextmanager
def stdin_from(descriptor):
    saved = os.dup(0)
    os.dup2(descriptor, 0)
    os.close(descriptor)
    try:
        yield
    finally:
        os.dup2(saved, 0)
        os.close(saved)


@pytest.fixture
def from_file(tmp_path):
    def given(data):
        (tmp_path / "input").write_bytes(data)
        return stdin_from(os.open(tmp_path / "input", os.O_RDONLY))

    return given


@contextlib.contextmanager
def from_pipe(data, *, stays_open=False):
    reader, writer = os.pipe()
    with open(writer, "wb", buffering=0) as pipe, stdin_from(reader):
        pipe.write(data)
        if not stays_open:
            pipe.close()
        yield


@pytest.mark.parametrize("way", ["large file", "Popen", "another thread"])
def test_other_input_is_a_miss(way, stage, from_file):
    def action():
        if way == "Popen":
            return subprocess.Popen(stage.sh("tail -c 3"), stdout=subprocess.PIPE).communicate()[0]
        return subprocess.check_output(stage.sh("tail -c 3"))

    given, start = (from_file, LARGE) if way == "large file" else (from_pipe, b"")
    with contextlib.ExitStack() as stack:
        if way == "another thread":
            threading.Thread(target=(done := threading.Event()).wait).start()
            stack.callback(done.set)
        with given(start + b"one"):
            assert stage.record(action) == b"one"
        with given(start + b"one"):
            assert stage.replay(action) == b"one"
        with given(start + b"two"):
            assert "given other input" in stage.miss(action).detail


def test_input_that_could_not_be_seen_in_full_is_not_taken_on_trust(stage, monkeypatch):
    def action():
        return subprocess.check_output(stage.sh("head -c 3"))

    monkeypatch.setattr(threading, "enumerate", lambda: [threading.current_thread()])  # other tests leave threads
    with from_pipe(b"one", stays_open=True):
        stage.record(action)
    with from_pipe(b""):
        assert stage.replay(action) == b"one"
    with from_pipe(b"one and more"), pytest.raises(sp.ReplayMissError, match="other input"):
        stage.replay(action)
    with from_pipe(b"one", stays_open=True), pytest.raises(sp.ReplayMissError, match="than can be checked"):
        stage.replay(action)
