import errno
import os
import signal
import subprocess
import sys
import threading
import time
from subprocess import PIPE, Popen, TimeoutExpired, run

import pytest

import softprobe_otel as sp

SLEEPER = "echo up; exec sleep 600"


@pytest.mark.parametrize(
    ("arguments", "number"),
    [
        ({"args": ["./absent"]}, errno.ENOENT),
        ({"args": ["absent"], "stdin": PIPE, "stdout": PIPE}, errno.ENOENT),
        ({"args": ["true"], "cwd": "nowhere"}, errno.ENOENT),
        ({"args": ["/etc/passwd"]}, errno.EACCES),
    ],
)
def test_a_command_that_cannot_start(stage, arguments, number):
    def action():
        with pytest.raises(OSError) as raised:
            Popen(**arguments)
        return type(raised.value), raised.value.errno, raised.value.filename, str(raised.value)

    assert stage.both(action) == action()
    assert action()[1] == number


@pytest.mark.parametrize(("args", "error"), [([], IndexError), (["echo", 1], TypeError), (["a\0b"], ValueError)])
def test_bad_arguments_raise_what_popen_raises(stage, args, error):
    def action():
        with pytest.raises(error):
            Popen(args)

    action()
    stage.both(action)


@pytest.mark.parametrize("name", ["SEGV", "KILL", "INT"])
def test_death_by_a_signal(stage, name):
    line = f"ulimit -c 0; kill -{name} $$; exit 7"
    expected = run(["sh", "-c", line], check=False).returncode
    assert stage.both(lambda: run(stage.sh(line), check=False).returncode) == expected


def test_a_handled_signal(stage):
    def action(number=signal.SIGTERM):
        line = "trap 'echo caught $$; exit 9' TERM; echo up; while :; do sleep 0.02; done"
        with Popen(stage.sh(line), stdout=PIPE) as child:
            child.stdout.readline()
            running = child.poll()
            child.send_signal(number)
            return running, child.stdout.read(), child.wait()

    running, out, code = stage.both(action)
    assert (running, out[:7], code) == (None, b"caught ", 9)
    assert "(SIGTERM), but this run sent SIGKILL" in stage.miss(lambda: action(signal.SIGKILL)).detail


@pytest.mark.parametrize("apart", [{"start_new_session": True}, {"preexec_fn": os.setsid}, {"process_group": 0}])
def test_killing_the_group(stage, apart):
    def action():
        with Popen(stage.sh("sleep 600 & echo up; wait"), stdout=PIPE, **apart) as child:
            child.stdout.readline()
            assert os.getpgid(child.pid) == child.pid
            os.killpg(child.pid, signal.SIGKILL)
            return child.stdout.read(), child.wait()

    assert stage.both(action) == (b"", -9)


def timed_out(stage, seconds):
    with Popen(stage.sh(SLEEPER + " >&2; "), stdout=PIPE, stderr=PIPE, bufsize=0) as child:
        child.stdout.read(1)
        with pytest.raises(TimeoutExpired) as raised:
            child.communicate(timeout=seconds)
        child.kill()
        return raised.value.output, raised.value.timeout, child.communicate(), child.returncode


def test_a_timeout_with_its_partial_output(stage):
    assert stage.both(lambda: timed_out(stage, 0.2)) == (b"p\n", 0.2, (b"p\n", b""), -9)


def test_a_timeout_replays_without_the_wait(stage, monkeypatch):
    def action():
        with pytest.raises(TimeoutExpired) as raised:
            run(stage.sh("exec sleep 600"), capture_output=True, timeout=3000, check=False)
        return str(raised.value)

    with monkeypatch.context() as patch:  # so that the recording need not last an hour
        patch.setattr(subprocess, "_time", lambda: time.monotonic() * 100_000)
        remaining = (Popen, "_remaining_time") if sys.version_info < (3, 15) else (subprocess, "_deadline_remaining")
        patch.setattr(*remaining, lambda *given: given[-1] and (given[-1] - subprocess._time()) / 100_000)
        recorded = stage.record(action)
    assert stage.replay(action) == recorded


def test_a_timeout_of_a_chatty_command_has_the_same_output(stage):
    def action():
        with pytest.raises(TimeoutExpired) as raised:
            run(stage.sh("n=0; while :; do echo $((n+=1)); done"), stdout=PIPE, timeout=0.1, check=False)
        return raised.value.output

    stage.both(action)


def test_a_command_that_ends_by_itself_after_timeouts_and_polls(stage):
    def action():
        timeouts = polls = 0
        with Popen(stage.sh("sleep 0.2")) as child:
            while child.poll() is None:
                polls += 1
                try:
                    child.wait(timeout=0.02)
                except TimeoutExpired:
                    timeouts += 1
        return timeouts, polls, child.returncode

    stage.both(action)


@pytest.mark.parametrize("timeout", [None, 60])
def test_waiting_longer_than_the_recording_did_is_a_miss(stage, impatient, timeout):
    command = stage.sh("exec sleep 600")
    with sp.episode(stage.tape, mode="record"), pytest.raises(TimeoutExpired):
        run(command, timeout=0.05, check=False)
    assert "sent a signal" in stage.miss(lambda: run(command, timeout=timeout, check=False)).detail


def test_a_command_that_ended_in_time_never_times_out(stage):
    stage.record(lambda: run(stage.sh("echo ok"), capture_output=True, timeout=60, check=True))
    assert stage.replay(lambda: run(stage.sh("echo ok"), capture_output=True, timeout=0, check=True)).stdout == b"ok\n"


def test_waitpid(stage):
    def action():
        child = Popen(stage.sh("kill -TERM $$"))
        child.returncode = os.waitstatus_to_exitcode(os.waitpid(child.pid, 0)[1])
        return child.returncode

    assert stage.both(action) == -15


def test_a_command_left_running(stage, impatient):
    children = []

    def action():
        children.append(Popen(stage.sh(SLEEPER), stdout=PIPE))
        return children[-1].stdout.readline(), children[-1].poll()

    assert stage.both(action) == (b"up\n", None)
    assert children[0].poll() is None
    assert "still running" in stage.miss(lambda: (action(), children[-1].wait())).detail
    for child in children:
        with child:
            child.kill()


def test_reading_on_where_the_recording_hung_up_is_a_miss(stage, impatient):
    def action(read):
        with Popen(stage.sh("exec yes"), stdout=PIPE) as child:
            return read(child.stdout)

    assert stage.both(lambda: action(lambda pipe: pipe.readline())) == b"y\n"
    assert "stopped reading" in stage.miss(lambda: action(lambda pipe: pipe.read())).detail


def test_a_timer_that_kills_a_chatty_command_is_waited_for(stage, impatient):
    def action():
        with Popen(stage.sh("while :; do echo tick; sleep 0.01; done"), stdout=PIPE) as child:
            (timer := threading.Timer(0.6, child.kill)).start()
            out = child.stdout.read()
        timer.join()
        return out, child.returncode

    assert stage.both(action)[1] == -9


@pytest.mark.slow
def test_with_one_thread_a_timeout_is_kept_and_a_deadlock_is_soon_a_miss(program, world):
    app = program("""
        import os, subprocess
        pipe = subprocess.PIPE
        with subprocess.Popen("echo up; sleep 0.4; read x; echo $x", shell=True, stdin=pipe, stdout=pipe) as child:
            print(child.stdout.readline())
            try:
                child.wait(0.01)
            except subprocess.TimeoutExpired:
                print("not yet")
            print(child.stdout.readline() if "MUTE" in os.environ else child.communicate(b"go")[0])
    """)
    assert app.round_trip(world) == "b'up\\n'\nnot yet\nb'go\\n'\n"
    departed = app.replay(env={"MUTE": "1"})
    assert (departed.returncode, departed.stdout) == (3, "b'up\\n'\nnot yet\n")
    assert "the recording sent more input here, but this run waits for the command" in departed.stderr
