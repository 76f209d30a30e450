import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
from click.testing import CliRunner

import softprobe_otel as sp
from softprobe_otel.cli.main import main
from support.programs import CLI, environment, run

linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process adopt daemons")


def eventually(condition):
    deadline = time.monotonic() + 60
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return met


def daemon_in(file):
    return int(eventually(lambda: file.exists() and file.read_text().strip()))


def is_gone(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def test_each_tape_has_its_own_input_and_verdict_and_a_bad_one_stops_no_other(desk, world):
    answer = desk.record("good")
    desk.record("changed", asks="other")
    desk.record("exits-3", exit=3)
    (desk.folder / "tapes" / "broken.tape").write_text("{")
    with world.unreached():
        done, results = desk.batch("tapes", "tapes/good.tape", "absent\x1b.tape", "--results", "new/results.jsonl")
    assert {name: (result["status"], result["exit_code"]) for name, result in results.items()} == {
        "good.tape": ("passed", 0),
        "changed.tape": ("missed", 3),
        "exits-3.tape": ("failed", 3),
        "broken.tape": ("error", 2),
        "absent\x1b.tape": ("error", 2),
    }
    good, changed = results["good.tape"], results["changed.tape"]
    assert (good["stdout"], good["input"]["name"], good["served"], good["unused"]) == (answer + "\n", "good", 1, 0)
    assert changed["misses"][0]["operation"] == f"GET {world.url}/other"
    assert done.returncode == 3
    assert (desk.folder / "new" / "results.jsonl").read_text() == done.stdout
    assert "5 tapes in" in done.stderr
    assert "the program exited with 3" in done.stderr
    assert "\x1b" not in done.stderr
    assert not (desk.folder / "answer.txt").exists()


@pytest.mark.slow
def test_outputs_of_tapes_with_one_name_stay_apart(desk, world):
    answers = {name: desk.record(name) for name in ("a/run", "b/run")}
    outputs = ["--out", "out", "--closure", "closure", "--keep-files", "kept", "--logs", "logs"]
    with world.unreached():  # a mode in the environment must not turn the batch into recordings
        done, results = desk.batch("tapes", *outputs, env={"OTEL_PYTHON_SOFTPROBE_MODE": "record"})
    assert done.returncode == 0, done.stderr
    for name, answer in answers.items():
        folder, result = desk.folder, results[f"{name}.tape"]
        assert (folder / f"kept/{name}.tape/answer.txt").read_text() == name
        assert (folder / f"logs/{name}.tape.stdout").read_text() == answer + "\n"
        assert json.loads((folder / f"closure/{name}.tape.json").read_text())["run_level"] == "recorded_external"
        assert sp.load_tape(folder / f"out/{name}.tape").setup.input["name"] == name
        assert result["outputs"]["out"] == str(folder / f"out/{name}.tape")


def test_jobs_run_side_by_side_and_live_rules_reach_each(desk, world):
    both = threading.Barrier(2, timeout=60)
    world.routes["/meet"] = lambda exchange: exchange.reply(f"met {both.wait()}")
    for name in "ab":
        desk.record(name, asks="meet")
    done, results = desk.batch("tapes", "--jobs", "2", "--live", "http:127.0.0.1/meet")
    assert done.returncode == 0, done.stderr
    assert sorted((r["stdout"], r["live"]) for r in results.values()) == [("met 0\n", 1), ("met 1\n", 1)]


SWAPPED = """
import json, sys, urllib.request
import softprobe_otel as sp

task = sp.get_episode_context().input
asked = json.dumps({"model": sys.argv[1], "messages": [{"role": "user", "content": task["name"]}]}).encode()
print(json.load(urllib.request.urlopen(task["url"] + "/v1/chat/completions", asked))["body"])
urllib.request.urlopen(task["url"] + "/" + task["name"]).read()
"""


@pytest.mark.slow
def test_a_model_swap_sends_only_model_calls_and_its_tapes_replay(desk, world):
    for name in "ab":
        desk.record(name)
    world.requests.clear()
    program = ["--", sys.executable, "-c", SWAPPED, "model-b"]
    swapped = run(CLI, "batch", "tapes", "--live", "model", "--out", "swapped", *program, cwd=desk.folder)
    assert swapped.returncode == 0, swapped.stdout
    assert world.requests == ["POST /v1/chat/completions"] * 2
    with world.unreached():
        replayed = run(CLI, "batch", "swapped", "--strict", *program, cwd=desk.folder)
    assert replayed.stdout.endswith(": 2 passed\n"), replayed.stdout


@pytest.mark.slow
@linux
def test_the_time_limit_ends_the_whole_tree(desk):
    desk.record("a")
    # The shell stands before any Python, so the daemon is there long before the limit on the slowest machine.
    script = "(setsid sh -c 'echo $$ > pid; exec sleep 300' &); trap '' TERM; sleep 300"
    done = run(CLI, "batch", "tapes", "--timeout", "2", "--json", "--", "sh", "-c", script, cwd=desk.folder)
    assert (done.returncode, json.loads(done.stdout)["status"]) == (1, "timeout")
    assert eventually(lambda: is_gone(daemon_in(desk.folder / "pid")))


@linux
def test_nothing_outlives_a_run_that_passed(desk):
    desk.record("a", pids=str(desk.folder / "pid"))
    done, _ = desk.batch("tapes", "--live", "process:sh")
    assert done.returncode == 0, done.stderr
    assert eventually(lambda: is_gone(daemon_in(desk.folder / "pid")))


@linux
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_batch_ends_its_runs(desk, number):
    desk.record("a", hang=True, pids=str(desk.folder / "pid"))
    desk.record("b")
    (scratch := desk.folder / "scratch").mkdir()
    command = desk.command("tapes", "--jobs", "1", "--live", "process:sh")
    with subprocess.Popen(
        command,
        cwd=desk.folder,
        env=environment(TMPDIR=scratch),
        stdout=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # noqa: PLW1509
    ) as batch:
        daemon = daemon_in(desk.folder / "pid")
        os.killpg(batch.pid, number)
        lines = batch.stdout.readlines()
    assert eventually(lambda: is_gone(daemon))
    if number == signal.SIGINT:
        assert [json.loads(line)["status"] for line in lines] == ["interrupted", "skipped"]
        assert batch.returncode == 130
        assert not list(scratch.iterdir())


@linux
def test_a_terminal_gets_a_progress_bar(desk):
    import pty

    desk.record("a")
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as terminal:
        command = [CLI, "batch", "tapes", "--", "no-such-program"]
        done = run(*command, cwd=desk.folder, capture_output=False, stdout=subprocess.PIPE, stderr=theirs)
        assert b"1/1" in terminal.read(1 << 16)
    os.close(theirs)
    assert done.returncode == 2
    assert "cannot run no-such-program" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tapes", "--out", "tapes"], "one of the batch's tapes"),
        (["tapes", "--out", "same", "--keep-files", "same"], "two outputs would both be"),
        (["tapes", "--closure", "agent.py"], "is a file"),
        (["--results", "tapes/a.tape", "tapes"], "would overwrite the tape"),
        (["empty"], "holds no .tape file"),
        (["tapes", "--jobs", "0"], "--jobs"),
        (["tapes", "--live", "nonsense"], "unknown rule"),
        (["tapes", "--ray", "local"], "--ray takes auto, HOST:PORT"),
    ],
)
def test_bad_usage_starts_nothing(desk, monkeypatch, arguments, message):
    desk.record("a")
    before = (desk.folder / "tapes/a.tape").read_bytes()
    (desk.folder / "empty").mkdir()
    monkeypatch.chdir(desk.folder)
    done = CliRunner().invoke(main, ["batch", *arguments, "--", "touch", "ran"])
    assert (done.exit_code, message in done.output) == (2, True), done.output
    assert (desk.folder / "tapes/a.tape").read_bytes() == before
    assert not (desk.folder / "ran").exists()


@pytest.mark.slow
def test_logs_hold_no_credential(desk):
    desk.record("one")
    key = "k3J9x2Lm8Qw5Zt7Rv1Bn6Hs4"
    done, _ = desk.batch("tapes", "--logs", "logs", env={"SHOP_API_KEY": key, "FLAVOUR": "mint"})
    assert done.returncode == 0, done.stderr
    log = (desk.folder / "logs/one.tape.stderr").read_text()
    assert log.startswith("mint ")
    assert not log.startswith("mint None")
    assert key not in log
