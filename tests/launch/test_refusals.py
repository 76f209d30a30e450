"""Runs that must end with exit code 2, and those beside them that must not."""

import sys

import pytest

import softprobe_otel as sp
from support.programs import BIN, CLI, run

PYTHON = sys.executable
AGENT = "import softprobe_otel as sp\nprint(sp.wrap_tool_call(operation='where', fn=lambda: 'live'))\n"
slow = pytest.mark.slow


@pytest.fixture
def start(tape, tmp_path):
    with sp.episode(tape):
        sp.wrap_tool_call(operation="where", fn=lambda: "taped")
    (tmp_path / "agent.py").write_text(AGENT + "# import softprobe_otel.register\n")
    (tmp_path / "preloaded.py").write_text("import softprobe_otel.register\n" + AGENT)

    def started(*command, **variables):
        variables = {"tape": tape, "mode": "replay"} | variables
        env = {f"OTEL_PYTHON_SOFTPROBE_{name.upper()}": value for name, value in variables.items() if value}
        return run(*command, cwd=tmp_path, env=env)

    return started


@pytest.mark.parametrize(
    ("arguments", "variables"),
    [
        (["agent.py"], {}),
        (["-m", "agent"], {"mode": ""}),
        (["-c", AGENT], {"tape": "missing.tape"}),
        (["-I", "agent.py"], {"tape": "", "evaluation_tape": "run.tape"}),
        (["-m", "coverage", "run", "agent.py"], {}),
    ],
)
def test_replay_variables_stop_a_python_that_no_launcher_started(start, arguments, variables):
    done = start(PYTHON, *arguments, **variables)
    assert (done.returncode, done.stdout) == (2, "")
    assert "asks for a replay, but no launcher started this Python" in done.stderr


@pytest.mark.parametrize("variables", [{"tape": ""}, {"mode": "record"}, {"mode": "", "tape": "missing.tape"}])
def test_variables_that_ask_for_no_replay_stop_nothing(start, variables):
    assert start(PYTHON, "agent.py", **variables).stdout == "live\n"


@pytest.mark.parametrize(
    "command",
    [
        [PYTHON, "preloaded.py"],
        pytest.param([PYTHON, "-m", "preloaded"], marks=slow),
        pytest.param([CLI, "run", "--", PYTHON, "agent.py"], marks=slow),
        pytest.param([PYTHON, "-m", "softprobe_otel.register", "agent.py"], marks=slow),
        pytest.param([BIN / "opentelemetry-instrument", PYTHON, "agent.py"], marks=slow),
    ],
)
def test_every_launcher_still_replays(start, command):
    done = start(*command)
    assert (done.returncode, done.stdout) == (0, "taped\n"), done.stderr


@pytest.mark.parametrize(
    "command",
    [
        [CLI, "show", "run.tape"],
        [PYTHON, "-m", "venv", "--without-pip", "made"],
        [PYTHON, "-m", "py_compile", "agent.py"],
        pytest.param([CLI, "batch", "run.tape", "--", PYTHON, "agent.py"], marks=slow),
        pytest.param([CLI, "demo"], marks=slow),
        pytest.param([BIN / "tox", "--version"], marks=slow),
    ],
)
def test_tools_run(start, command):
    done = start(*command)
    assert done.returncode == 0, done.stderr


@slow
@pytest.mark.parametrize(("marker", "status"), [("@pytest.mark.softprobe('run.tape')", 0), ("", 2)])
def test_pytest_runs_only_the_tests_that_it_replays(start, tmp_path, marker, status):
    (tmp_path / "test_it.py").write_text(f"import pytest\n{marker}\ndef test_it(): import agent")
    done = start(PYTHON, "-m", "pytest", "-s", "test_it.py")
    assert (done.returncode, "taped" in done.stdout, "live\n" in done.stdout) == (status, not status, False), (
        done.stdout
    )


@pytest.mark.parametrize("ending", ["sys.exit(7)", "os.kill(os.getpid(), 15)", "os.kill(os.getpid(), 9)"])
def test_a_recording_that_is_not_whole_exits_with_2_however_the_program_ends(program, ending):
    app = program(f"import os, sys, softprobe_otel as sp\nsp.wrap_tool_call(operation='f', fn=object)\n{ending}")
    assert (app.record().returncode, app.tape.exists()) == (2, False)


def test_sys_exit_does_not_hide_that_an_episode_is_not_whole(tape):
    with pytest.raises(sp.RecordingError, match="f gave"), sp.episode(tape, instrument=False):
        sys.exit(bool(sp.wrap_tool_call(operation="f", fn=object)))


def test_a_free_threaded_build_is_refused_before_anything_is_patched(tape, monkeypatch):
    monkeypatch.setattr(sys, "abiflags", "t")
    with pytest.raises(sp.UsageError, match="free-threaded build"), sp.episode(tape):
        pytest.fail("the program started")
    assert not list(tape.parent.iterdir())
