"""Kills, full disks and read-only folders. KILL_ROUNDS sends more signals at random moments."""

import contextlib
import itertools
import os
import random
import select
import signal
import subprocess
import sys
import time

import pytest

import softprobe_otel as sp
from support.programs import BIN, CLI, environment, run

CALLS = """
import os, sys, softprobe_otel as sp

def call(number, size=5000):
    sp.wrap_tool_call(operation="f", args=[number], fn=lambda: os.urandom(size // 2).hex())
    print(number, flush=True)
"""


def launching(launcher, tape, source):
    """The command and the variables with which `source` is recorded."""
    if launcher == "api":
        source = f"with sp.episode({str(tape)!r}, mode='record'): exec({source!r})"
    python, variables = [sys.executable, "-c", CALLS + source], {"tape": tape, "mode": "record"}
    variables = {f"OTEL_PYTHON_SOFTPROBE_{name.upper()}": value for name, value in variables.items()}
    return {
        "api": (python, {}),
        "cli": ([CLI, "record", tape, "--", *python], {}),
        "register": ([sys.executable, "-m", "softprobe_otel.register", *python[1:]], variables),
        "opentelemetry-instrument": ([BIN / "opentelemetry-instrument", *python], variables),
    }[launcher]


def numbers_on(path):
    return [entry.sequence - 1 for entry in sp.load_tape(path).entries if entry.category == "TOOL_CALL"]


@pytest.fixture
def tape(tmp_path):
    """It has one call."""
    with sp.episode(path := tmp_path / "tapes" / "run.tape", instrument=False):
        sp.wrap_tool_call(operation="f", args=[], fn=lambda: "old" * 2000)
    return path


def run_folders(tmp_path):
    return {*tmp_path.glob("tmp/*"), *tmp_path.glob("state/*/softprobe-*")}


@pytest.fixture
def start(tape, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    (tmp_path / "tmp").mkdir()

    def started(launcher, source):
        command, variables = launching(launcher, tape, source)
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        variables = environment(TMPDIR=tmp_path / "tmp", XDG_STATE_HOME=tmp_path / "state", **variables)
        return subprocess.Popen(command, cwd=tmp_path, env=variables, start_new_session=True, **pipes)

    return started


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize(("launcher", "kill"), [("cli", os.kill), ("register", os.kill), ("register", os.killpg)])
def test_a_killed_launcher_leaves_no_program_and_no_temporary_folder(start, tape, tmp_path, launcher, kill):
    with start(launcher, "call(0); call(1); sys.stdin.buffer.raw.read(1)") as process:
        assert process.stdout.read(4) == b"0\n1\n"
        kill(process.pid, signal.SIGKILL)
        assert select.select([process.stdout], [], [], 60)[0], "the program still holds its output open"
    until(lambda: not run_folders(tmp_path))
    assert os.path.exists(f"{tape}.partial")
    assert (len(numbers_on(tape)), len(numbers_on(f"{tape}.partial"))) == (1, 2)


@pytest.mark.slow
def test_a_later_run_clears_away_what_killed_ones_left_and_nothing_else(start, tape, tmp_path):
    wait, temporary = "call(0); sys.stdin.buffer.raw.read(1)", tmp_path / "tmp"
    (tmp_path / "seed").mkdir()
    (kept := temporary / "softprobe-of-the-user").mkdir(0o700)
    with start("cli", wait) as launcher:
        launcher.stdout.readline()
        launcher.kill()
    until(lambda: run_folders(tmp_path) == {kept})
    with start("api", f"with sp.episode(sp.empty_tape(), workspace='seed'): {wait}") as running:
        running.stdout.readline()
        later = [
            CLI,
            "run",
            "--workspace",
            "seed",
            "later.tape",
            "--mode",
            "record",
            "--",
            sys.executable,
            "-c",
            "pass",
        ]
        variables = {"TMPDIR": temporary, "XDG_STATE_HOME": tmp_path / "state"}
        held = run_folders(tmp_path)
        assert run(*later, cwd=tmp_path, env=variables).returncode == 0
        assert run_folders(tmp_path) == held > {kept}
        running.kill()
    assert run(*later, cwd=tmp_path, env=variables).returncode == 0
    assert run_folders(tmp_path) == {kept}
    assert not os.path.exists(f"/tmp/softprobe-otel-{os.getuid()}-{launcher.pid}")


@pytest.mark.parametrize(
    ("launcher", "ending", "status"), [("api", "os._exit(5)", 5), ("register", "os.kill(os.getpid(), 9)", -9)]
)
def test_a_program_that_dies_loses_no_call(start, tape, launcher, ending, status):
    with start(launcher, f"call(0); call(1); {ending}") as process:
        process.communicate()
    assert os.path.exists(f"{tape}.partial")
    assert (process.returncode, len(numbers_on(tape)), len(numbers_on(f"{tape}.partial"))) == (status, 1, 2)


def record_again(tape):
    """Whatever a crash left is cleared away by the next recording."""
    with sp.episode(tape, mode="record", instrument=False):
        sp.wrap_tool_call(operation="f", args=[], fn=lambda: "small")
    assert os.listdir(tape.parent) == ["run.tape"]


KILLED_AT_EACH_STEP = """
import shutil
def record(step):
    with sp.episode(f"{step}/run.tape", mode="record", instrument=False):
        call(0); call(1)
        def countdown(event, _, left=[step]):
            if event in ("open", "os.rename", "os.remove", "os.listdir", "os.rmdir"):
                left[0] -= 1
                if left[0] < 0:
                    os.kill(os.getpid(), 9)
        sys.addaudithook(countdown)
    os._exit(0)

with sp.episode(sp.empty_tape(), instrument=False): call(0)  # for the imports
for step in range(100):
    shutil.copytree("tapes", str(step))
    if not os.waitpid(os.fork() or record(step), 0)[1]:
        break
"""


@pytest.mark.slow
def test_a_kill_at_any_step_of_sealing(tape, tmp_path):
    assert (
        run(sys.executable, "-c", CALLS + KILLED_AT_EACH_STEP, cwd=tmp_path, env={"TMPDIR": tmp_path}).returncode == 0
    )
    found = []
    for copy in tmp_path.glob("[0-9]*/run.tape"):
        found.append(len(numbers_on(copy)))
        assert found[-1] == 2 or len(numbers_on(f"{copy}.partial")) == 2
        record_again(copy)
    assert found.count(1) > 2 < found.count(2)


LAUNCHERS = ["api", "cli", "register", "opentelemetry-instrument"]
SIGNALS = [signal.SIGKILL, signal.SIGTERM, signal.SIGINT]
MOMENTS = {"starting": 0, "calling": 150, "ending": 300}  # how many calls are awaited before the signal


def signal_cases():
    """Every launcher, signal and moment. The quick cases are one for each signal and moment, and use each launcher."""
    for turn, (number, moment) in enumerate(itertools.product(SIGNALS, MOMENTS)):
        for launcher in LAUNCHERS:
            marks = [] if launcher == LAUNCHERS[turn % len(LAUNCHERS)] else [pytest.mark.slow]
            yield pytest.param(launcher, number, moment, marks=marks, id=f"{launcher}-{number.name}-{moment}")


@pytest.mark.parametrize(("launcher", "number", "moment"), list(signal_cases()))
@pytest.mark.parametrize("seed", range(int(os.environ.get("KILL_ROUNDS", "1"))))
def test_a_signal_at_a_random_moment(start, tape, launcher, number, moment, seed):
    chance = random.Random(f"{launcher} {number.name} {moment} {seed}")
    # On a busy machine the program could otherwise end before a signal that is meant for its calls.
    wait = "\nimport time\nfor _ in range(600): time.sleep(0.1)" if moment == "calling" else ""
    with start(launcher, "for number in range(300): call(number)" + wait) as process:
        seen = [process.stdout.readline() for _ in range(MOMENTS[moment])]
        time.sleep(chance.random() * {"starting": 0.1, "calling": 0.005, "ending": 0.03}[moment])
        with contextlib.suppress(ProcessLookupError):
            chance.choice([os.kill, os.killpg])(process.pid, number)
        seen += process.stdout.readlines()
    on_tape, partial = len(numbers_on(tape)), tape.with_name("run.tape.partial")
    assert on_tape in ((1,) if moment == "calling" else (1, 300))
    assert on_tape == 300 or (process.returncode and (not seen or len(numbers_on(partial)) >= len(seen)))
    record_again(tape)


def test_a_signal_just_as_the_program_starts_is_passed_on(tape, tmp_path):
    source = """
import os, signal, subprocess, sys
from softprobe_otel.launch.supervisor import supervise_command
sys.addaudithook(lambda event, args: event == "subprocess.Popen" and "sleep" in args[1] and os.kill(os.getpid(), 15))
print(supervise_command(sys.argv[1], {"mode": "record"}, ["sleep", "90"]))
"""
    assert run(sys.executable, "-c", source, tape, cwd=tmp_path).stdout == "-15\n"
    assert sorted(os.listdir(tape.parent)) == ["run.tape", "run.tape.cas"]


def on_a_small_disk(tape, command, variables, prepare="true"):
    """Runs it with the tape's folder on a tmpfs of 64 KiB, and copies back what it left there."""
    script = f"""mv tapes before && mkdir tapes && mount -t tmpfs -o size=64k none tapes && cp -a before/. tapes
        {prepare}; "$@"; status=$?; cp -a tapes after; exit $status"""
    done = run("unshare", "-rm", "sh", "-c", script, "sh", *command, cwd=tape.parents[1], env=variables)
    return done, tape.parents[1] / "after" / tape.name


@pytest.mark.parametrize(("launcher", "size", "calls"), [("api", 20_000, 4), ("register", 3000, 30)])
@pytest.mark.kernel("namespaces")
def test_a_full_disk_spares_the_program_and_the_old_tape(tape, launcher, size, calls):
    """The working files are on the tape's disk, and fill it."""
    command, variables = launching(launcher, tape, f"for n in range({calls}): call(n, {size})")
    done, left = on_a_small_disk(tape, command, variables | {"XDG_STATE_HOME": tape.parent / "state"})
    assert (done.returncode, len(done.stdout.split())) == (1 if launcher == "api" else 2, calls)
    assert "No space left" in done.stderr or "is that disk full?" in done.stderr
    assert len(numbers_on(left)) == 1
    (journal,) = left.parent.glob("state/*/*/journal.partial")
    assert f"stays in {tape.parent / journal.relative_to(left.parent)}" in done.stderr
    assert numbers_on(journal)


@pytest.mark.kernel("namespaces")
def test_a_recording_that_does_not_fit_beside_its_tape_arrives_once_there_is_room(tape, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", state := str(tmp_path / "state"))
    command, _ = launching("cli", tape, "for n in range(30): call(n, 3000)")
    done, left = on_a_small_disk(tape, command, {"XDG_STATE_HOME": state})
    assert (done.returncode, len(done.stdout.split()), len(numbers_on(left))) == (2, 30, 1)
    assert f"could not be sealed, and stays in {state}" in done.stderr
    assert len(numbers_on(f"{tape}.partial")) == 30
    assert os.listdir(tape.parent) == ["run.tape.partial"]


@pytest.mark.parametrize(
    ("prepare", "cause"),
    [
        ("mount -o remount,bind,ro tapes", "cannot be written: Read-only file system"),
        ("cat /dev/zero > tapes/filler", "cannot be written: No space left"),
        ("cat /dev/zero > tapes/filler; export XDG_STATE_HOME=$PWD/tapes/state", "No space left"),
    ],
)
@pytest.mark.kernel("namespaces")
def test_a_folder_that_cannot_be_written_stops_the_run_first(tape, prepare, cause):
    done, left = on_a_small_disk(tape, *launching("cli", tape, "call(0)"), prepare)
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr
    assert sorted(path.name for path in left.parent.glob("run*")) == ["run.tape", "run.tape.cas"]
