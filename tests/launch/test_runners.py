"""Several Pythons beneath one launcher: shell scripts, task runners, test runners and exec."""

import os
import shlex
import sys
import sysconfig
import textwrap
import venv
from pathlib import Path

import pytest

import softprobe_otel as sp
from support.programs import BIN, CLI, run

PYTHON = shlex.quote(sys.executable)
APP = """
import sys, urllib3
print("answer", urllib3.request("GET", "{url}/" + "".join(sys.argv[1:])).json()["mark"], flush=True)
"""


@pytest.fixture
def launch(tmp_path, tape, world):
    """Runs a command under the launcher, in a folder that has app.py."""
    (tmp_path / "app.py").write_text(APP.format(url=world.url))
    return lambda mode, *command, options=(), **more: run(
        CLI, mode, tape, *options, "--", *command, cwd=tmp_path, **more
    )


def answers(result):
    return sorted(word for line in result.stdout.splitlines() if "answer " in line for word in line.split()[-1:])


@pytest.fixture
def replays(launch, world):
    """Checks that a command replays, and gives the answers that it printed."""

    def check(*command, **more):
        recorded = launch("record", *command, **more)
        assert recorded.returncode == 0, recorded.stdout + recorded.stderr
        with world.unreached():
            replayed = launch("replay", *command, **more)
        assert replayed.returncode == 0, replayed.stdout + replayed.stderr
        assert answers(replayed) == answers(recorded)
        return answers(recorded)

    return check


@pytest.fixture
def bare(tmp_path):
    """The Python of an environment in which nothing is installed."""
    venv.create(tmp_path / "bare", symlinks=True)
    return tmp_path / "bare" / "bin" / "python"


def script(path, python, source):
    path.write_text(f"#!{python}\n{textwrap.dedent(source)}")
    path.chmod(0o755)
    return path


@pytest.mark.slow
def test_the_pythons_of_a_shell_script_share_the_tape_and_any_miss_fails_the_run(launch, replays, world):
    twice = f"{PYTHON} app.py > one & {PYTHON} -I app.py > two; wait; cat one two"
    assert len(set(replays("sh", "-c", twice))) == 2
    with world.unreached():
        thrice = launch("replay", "sh", "-c", f"{twice}; {PYTHON} app.py; true")
    assert thrice.returncode == 3
    assert "already used" in thrice.stderr


@pytest.mark.skipif(not os.path.isdir("/proc/self"), reason="needs /proc")
def test_a_python_whose_environment_was_emptied_still_joins(replays):
    assert len(replays("sh", "-c", f"env -i {PYTHON} app.py; true")) == 1


@pytest.mark.slow
def test_tox_hands_the_episode_on(replays, tape, tmp_path):
    (tmp_path / "tox.ini").write_text(
        f"[testenv]\nskip_install = true\nallowlist_externals = *\ncommands = {PYTHON} app.py\n"
    )
    assert len(replays(BIN / "tox", "-q", env={"VIRTUALENV_NO_SEED": 1, "VIRTUALENV_APP_DATA": tmp_path / "data"})) == 1
    assert [entry.category for entry in sp.load_tape(tape).entries] == ["HTTP_CLIENT"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "start", ["subprocess.run(command, env=kept, check=True)", "os.execve(command[0], command, kept)"]
)
def test_a_runner_that_lacks_the_package_and_filters_the_environment(start, bare, replays, tmp_path):
    """Its new session hides the launcher from the child, so only what the runner hands on can tell it."""
    source = f"""
        import os, subprocess, sys
        os.setsid()
        subprocess.run([sys.executable, "-m", "venv", "--help"], stdout=subprocess.DEVNULL, check=True)
        command, kept = sys.argv[1:], {{"PATH": os.environ["PATH"]}}
        {start}
    """
    assert len(replays(script(tmp_path / "nox", bare, source), sys.executable, "app.py")) == 1


def test_a_program_that_lacks_the_package_is_not_run(bare, launch, tmp_path):
    runner = script(tmp_path / "nox", bare, "import subprocess, sys; subprocess.run(sys.argv[1:], env={})")
    result = launch("record", runner, bare, "-c", "print('ran')")
    assert (result.returncode, result.stdout) == (2, "")
    assert f"{bare} cannot import softprobe_otel" in result.stderr


def test_a_runner_under_register_is_not_the_program(tape, tmp_path, world):
    (tmp_path / "app.py").write_text(APP.format(url=world.url))
    script(tmp_path / "nox", sys.executable, "import subprocess, sys; subprocess.run([sys.executable, 'app.py'])")
    variables = {"OTEL_PYTHON_SOFTPROBE_TAPE": tape}
    result = run(sys.executable, "-m", "softprobe_otel.register", "nox", cwd=tmp_path, env=variables)
    assert result.returncode == 0, result.stderr
    assert [entry.category for entry in sp.load_tape(tape).entries] == ["HTTP_CLIENT"]


@pytest.mark.slow
def test_a_program_that_execs_python_goes_on_in_the_episode(replays):
    code = "import os, sys; os.execvpe(sys.executable, [sys.executable, 'app.py'], {})"
    assert len(replays(sys.executable, "-c", code)) == 1


@pytest.mark.slow
def test_the_workers_of_xdist_are_in_the_episode(replays, tape, tmp_path, world):
    (tmp_path / "test_app.py").write_text(
        textwrap.dedent(f"""
            import pytest, urllib3

            @pytest.mark.parametrize("path", "abcd")
            def test_get(path):
                print("answer", urllib3.request("GET", "{world.url}/" + path).json()["mark"])
        """)
    )
    command = [sys.executable, "-m", "pytest", "-p", "xdist.plugin", "-n2", "-rP", "test_app.py"]
    assert len(set(replays(*command, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1}))) == 4
    assert not any("-c" in entry.operation.split() for entry in sp.load_tape(tape).entries)


@pytest.mark.slow
def test_a_command_under_a_live_rule_is_handed_the_episode(bare, replays, tape):
    line = f"{PYTHON} app.py && {bare} -c pass"
    code = f"import subprocess; subprocess.run(['env', 'sh', '-c', {line!r}], check=True)"
    assert len(replays(sys.executable, "-c", code, options=["--live", "process:env"])) == 1
    assert [entry.category for entry in sp.load_tape(tape).entries] == ["HTTP_CLIENT"]


@pytest.mark.slow
def test_a_rule_can_name_the_agent_that_a_script_starts(replays, tape):
    code = "import subprocess, sys; subprocess.run([sys.executable, 'app.py'], check=True)"
    assert len(replays(sys.executable, "-c", code, options=["--live", "process:python app.py"])) == 1
    assert [entry.category for entry in sp.load_tape(tape).entries] == ["HTTP_CLIENT"]


def test_a_python_beneath_a_tool_stays_out_and_sees_no_trace_of_us(launch, tape):
    child = "import os; print(os.environ['PYTHONPATH'], [n for n in os.environ if 'SOFTPROBE' in n]); import app"
    line = shlex.join([sys.executable, "-c", child])
    code = f"import os, softprobe_otel as sp; sp.tool('shell')(lambda: os.system({line!r}))()"
    result = launch("record", sys.executable, "-c", code, env={"PYTHONPATH": "first::last"})
    assert result.stdout.splitlines()[0] == "first::last []"
    assert len(answers(result)) == 1
    assert [entry.operation for entry in sp.load_tape(tape).entries] == ["shell"]


def test_the_boot_waits_for_later_pth_files_and_leaves_sitecustomize_running(bare, replays, tmp_path):
    """Here a later file is what puts our package and its dependencies on the path. -I rules out PYTHONPATH."""
    ours, theirs = Path(sysconfig.get_path("purelib")), next(bare.parents[1].glob("lib/*/site-packages"))
    source = Path(sp.__file__).parents[1]
    (theirs / "softprobe_otel.pth").write_text((Path(__file__).parents[2] / "softprobe_otel.pth").read_text())
    (theirs / "zz_editable.pth").write_text(f"{source}\n{source / 'instrumentors'}\n{ours}\n")
    (theirs / "sitecustomize.py").write_text("print('answer customized')")
    assert "customized" in (printed := replays(bare, "-I", "app.py"))
    assert len(printed) == 2
