import json
import signal
import subprocess
import sys
import threading

import pytest

import softprobe_otel as sp
from support.evaluations import request
from support.programs import BIN, CLI, environment, run

HEAD = f"""
import json, sys
import softprobe_otel as sp

def ask(state, **policy):
    asked = {request()!r}
    result = sp.evaluate(**asked | {{"state": state, "policy": asked["policy"] | policy}})
    return result.outcome.value["safe"].evidence if result.outcome.value else result.outcome.kind
"""
TAPE_VARIABLE = "OTEL_PYTHON_SOFTPROBE_EVALUATION_TAPE"


@pytest.fixture
def command(model, tmp_path):
    def run_it(*words, keys=True, env=None, **more):
        return run(*words, cwd=tmp_path, env=model.addresses | (model.keys if keys else {}) | (env or {}), **more)

    return run_it


@pytest.fixture
def evaluate(command, tmp_path):
    def run_it(asked, *options, **more):
        (tmp_path / "request.json").write_bytes(asked if isinstance(asked, bytes) else json.dumps(asked).encode())
        return command(CLI, "evaluate", "--request", "request.json", *options, **more)

    return run_it


@pytest.fixture
def launch(command, tmp_path):
    def run_it(source, *options, **more):
        (tmp_path / "app.py").write_text(HEAD + source)
        options = options or ("--evaluation-tape", "run.tape")
        return command(CLI, "run", *options, "--", sys.executable, "app.py", **more)

    return run_it


@pytest.mark.slow
def test_evaluate_records_then_replays_then_fails_on_a_change(evaluate, world, tmp_path):
    keyless = evaluate(request(), "--tape", "p.tape", "--json", keys=False)
    assert (keyless.returncode, json.loads(keyless.stdout)["outcome"]["reason"]) == (0, "missing_key")
    assert "stays in p.tape.partial" in keyless.stderr
    recorded = json.loads(evaluate(request(), "--tape", "p.tape", "--json").stdout)
    with world.unreached():
        replayed = json.loads(evaluate(request(), "--tape", "p.tape", "--json", keys=False).stdout)
        shown = evaluate(json.dumps(request()).encode("utf-16"), "--tape", "p.tape").stdout
        changed = evaluate(request("rm"), "--tape", "p.tape", "--json")
    assert list(replayed) == ["outcome", "receipt"]
    assert replayed["outcome"]["value"] == recorded["outcome"]["value"]
    assert replayed["receipt"]["reused_from"] == recorded["receipt"]
    assert "  safe: true (0.9)\n" in shown
    assert "first live: gpt-4o-mini-2024-07-18, 1 request, tokens 1,000 in and 100 out, cost $0.00021" in shown
    assert (changed.returncode, changed.stdout) == (3, "")
    assert "different state" in changed.stderr


@pytest.mark.parametrize(
    ("asked", "options", "named"),
    [
        (request() | {"sate": 1}, (), "request.json: bad evaluation request: unknown field `sate`"),
        (b'{"site_id":\n oops}', (), "line 2"),
        (b'{"state": 1, "state": 2}', (), "`state` is given twice"),
        (request(), ("--evaluation-cache",), "not both"),
    ],
)
def test_bad_usage_exits_2(evaluate, world, tmp_path, asked, options, named):
    with world.unreached():
        done = evaluate(asked, "--tape", "p.tape", *options)
    assert (done.returncode, done.stdout) == (2, "")
    assert named in done.stderr
    assert not list(tmp_path.glob("p.tape*"))


def test_an_interrupted_evaluate_prints_its_receipt(model, tmp_path):
    arrived, over = threading.Event(), threading.Event()
    model.before = lambda _: arrived.set() or over.wait(60)
    (tmp_path / "r.json").write_text(json.dumps(request(provider="local")))
    words = [CLI, "evaluate", "--request", "r.json", "--tape", "p.tape", "--json"]
    with subprocess.Popen(words, cwd=tmp_path, env=environment(**model.addresses), stdout=subprocess.PIPE) as process:
        assert arrived.wait(60)
        process.send_signal(signal.SIGTERM)
        result = json.loads(process.communicate()[0])
    over.set()
    assert (process.returncode, result["outcome"]["kind"], result["receipt"]["physical_attempts"]) == (
        0,
        "cancelled",
        1,
    )
    assert [path.name for path in tmp_path.glob("p.tape*")] == ["p.tape.partial"]


@pytest.mark.slow
def test_run_fails_on_a_caught_mismatch_and_on_leftovers(launch, world):
    assert (
        "evaluation 1 (tool.safety) ended unavailable, so run.tape was not made" in launch("ask(1)", keys=False).stderr
    )
    assert launch("ask(1, provider='local')").returncode == 0
    with world.unreached():
        catching = "try:\n ask(2)\nexcept sp.ReplayMissError:\n ask(1, provider='local')"
        caught = launch(catching, "--evaluation-tape", "run.tape", "--allow-misses")
        idle = launch("")
    assert (caught.returncode, idle.returncode) == (3, 3)
    assert "left over" in idle.stderr


@pytest.mark.slow
def test_run_tapes_nothing_else_but_reaches_the_pythons_beneath_commands(launch, world, tape, tmp_path):
    (tmp_path / "r.json").write_text(json.dumps(request(provider="local")))
    source = f"""
import pathlib, subprocess, urllib.request
if __name__ == "__main__":
    pathlib.Path("mark").write_bytes(urllib.request.urlopen({world.url + "/echo"!r}).read())
    subprocess.run([sys.executable, "-c", "import app; print(app.ask(1, provider='local'))"], check=True)
    done = subprocess.run([{CLI!r}, "evaluate", "--request", "r.json", "--json"], stdout=subprocess.PIPE, check=True)
    print(json.loads(done.stdout)["outcome"]["value"])
"""
    recorded, mark = launch(source), (tmp_path / "mark").read_text()
    world.requests.clear()
    replayed = launch(source, keys=False)
    assert (replayed.returncode, replayed.stdout) == (0, recorded.stdout), replayed.stderr
    assert (world.requests, (tmp_path / "mark").read_text() != mark) == (["GET /echo"], True)
    assert [entry.category for entry in sp.load_tape(tape).entries] == ["EVALUATION"] * 2


WORKERS = """
import contextlib, functools, multiprocessing
if __name__ == "__main__":
    with {around}, multiprocessing.get_context({method!r}).Pool(2) as pool:
        print(ask("first", provider="local"), pool.map(functools.partial(ask, provider="local"), range(6), 1))
"""


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("launcher", [True, False])
def test_worker_processes_share_the_tape(launch, command, world, tape, tmp_path, method, launcher):
    around = "contextlib.nullcontext()" if launcher else "sp.episode(evaluation_tape='run.tape')"
    source = WORKERS.format(method=method, around=around)
    (tmp_path / "app.py").write_text(HEAD + source)

    def start():
        return launch(source) if launcher else command(sys.executable, "app.py")

    recorded = start()
    assert len(sp.load_tape(tape).entries) == 7, recorded.stderr
    with world.unreached():
        replayed = start()
    assert (replayed.returncode, replayed.stdout) == (0, recorded.stdout), replayed.stderr


@pytest.mark.slow
def test_worker_processes_share_the_run_cost_limit(launch, model):
    model.edit = lambda reply: reply.pop("usage")
    source = """
import functools, multiprocessing
with multiprocessing.get_context("fork").Pool(3) as pool:
    print(pool.map(functools.partial(ask, run_cost_limit=0.008), range(6), 1).count("budget_cut"))
"""
    assert (launch(source, "--evaluation-cache").stdout, len(model.seen)) == ("4\n", 2)


@pytest.mark.parametrize(
    "launcher", [(BIN / "opentelemetry-instrument", sys.executable), (sys.executable, "-m", "softprobe_otel.register")]
)
def test_the_other_launchers(command, world, tape, tmp_path, launcher):
    with sp.episode(evaluation_tape=tape):
        evidence = sp.evaluate(**request(1)).outcome.value["safe"].evidence
    (tmp_path / "app.py").write_text(HEAD + "print(ask(1), flush=True); ask(2)")
    with world.unreached():
        done = command(*launcher, "app.py", env={TAPE_VARIABLE: tape})
    assert (done.returncode, done.stdout) == (3, evidence + "\n"), done.stderr


def test_the_cache_under_a_launcher_leaves_nothing_behind(launch, model, tmp_path):
    done = launch("print(ask(1, provider='local') == ask(1, provider='local'))", "--evaluation-cache")
    assert (done.stdout, len(model.seen), [path.name for path in tmp_path.iterdir()]) == ("True\n", 1, ["app.py"])
