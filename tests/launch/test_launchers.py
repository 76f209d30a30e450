import os
import re
import signal
import subprocess
import sys
import venv

import pytest

import softprobe_otel as sp
from support.programs import BIN, CLI, environment, run

pytestmark = pytest.mark.interpreter

AGENT = """
import os, sys, urllib3

def ask(prompt):
    return urllib3.request("POST", os.environ["WORLD"] + "/ask", json={"prompt": prompt}).json()["mark"]
"""


def invocation(launcher, tape, mode, *program, **options):
    """The command and the variables with which one launcher runs a program."""
    if launcher == "cli":
        flags = [
            f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}") for name, value in options.items()
        ]
        return [CLI, {"auto": "run"}.get(mode, mode), tape, *flags, "--", sys.executable, *program], {}
    variables = {f"OTEL_PYTHON_SOFTPROBE_{n.upper()}": v for n, v in {"tape": tape, "mode": mode, **options}.items()}
    if launcher == "register":
        return [sys.executable, "-m", "softprobe_otel.register", *program], variables
    return [BIN / "opentelemetry-instrument", sys.executable, *program], variables


class Launch:
    def __init__(self, launcher, tape, world):
        self.launcher, self.tape, self.world = launcher, tape, world
        self.script = tape.with_name("app.py")

    def _invocation(self, mode, source, options):
        self.script.write_text(AGENT + source)
        command, variables = invocation(self.launcher, self.tape, mode, self.script, **options)
        return command, variables | {"WORLD": self.world.url}

    def __call__(self, mode, source, env=(), **options):
        command, variables = self._invocation(mode, source, options)
        return run(*command, cwd=self.tape.parent, env=variables | dict(env))

    def started(self, mode, source):
        command, variables = self._invocation(mode, source, {})
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = subprocess.Popen(
            command, cwd=self.tape.parent, env=environment(**variables), start_new_session=True, **pipes
        )
        assert process.stdout.readline() == "ready\n"
        return process

    def requests_on(self, suffix=""):
        return [entry for entry in sp.load_tape(f"{self.tape}{suffix}").entries if entry.category == "HTTP_CLIENT"]


@pytest.fixture(params=["cli", "register", "opentelemetry-instrument"])
def launch(request, tape, world):
    return Launch(request.param, tape, world)


@pytest.fixture
def cli(tape, world):
    return Launch("cli", tape, world)


@pytest.mark.slow
def test_record_replay_and_the_programs_own_exit_code(launch, world):
    source = "print(ask('hi')); sys.exit(int(os.environ.get('CODE', 0)))"
    recorded = launch("auto", source)
    with world.unreached():
        replayed = launch("auto", source, env={"CODE": 7})
    assert (recorded.returncode, replayed.returncode, replayed.stdout) == (0, 7, recorded.stdout)
    assert recorded.stderr.startswith("softprobe-otel: recorded 1 call (1 HTTP_CLIENT) to run.tape")
    assert replayed.stderr.startswith("softprobe-otel: replayed 1 call")


@pytest.mark.slow
def test_a_swallowed_miss_exits_3_even_past_os_exit(launch, world):
    launch("record", "ask('old')")
    source = "try: ask('new')\nexcept Exception: os._exit(0)"
    with world.unreached():
        failed, allowed, mended = (
            launch("replay", source, **o) for o in ({}, {"allow_misses": True}, {"ignore": "json:prompt"})
        )
    assert [done.returncode for done in (failed, allowed, mended)] == [3, 0, 0]
    assert all(
        text in failed.stderr for text in ("json:prompt", 'recorded: "old"', 'this run: "new"', "app.py:5 in ask")
    )


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (None, {}, "does not exist"),
        ("{}", {}, "not a softprobe-otel tape"),
        (None, {"live": "all"}, "unknown rule"),
        (None, {"stricct": True}, "(?i)strict"),
    ],
)
def test_bad_input_exits_2_before_the_program_starts(launch, content, options, cause):
    if content:
        launch.tape.write_text(content)
    done = launch("replay", "print('started')", **options)
    assert (done.returncode, done.stdout) == (2, "")
    assert re.search(cause, done.stderr)
    assert "Traceback" not in done.stderr


@pytest.mark.slow
def test_a_failing_opentelemetry_start_up_cannot_send_a_replay_live(tape, world, tmp_path):
    plugin = tmp_path / "plugins" / "broken-1.dist-info"
    plugin.mkdir(parents=True)
    (plugin / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (plugin / "entry_points.txt").write_text("[opentelemetry_configurator]\nbroken = absent_module:Configurator\n")
    launch = Launch("opentelemetry-instrument", tape, world)
    launch("record", "ask('old')")
    with world.unreached():
        done = launch(
            "replay", "ask('new')", env={"PYTHONPATH": plugin.parent, "OTEL_PYTHON_DISABLED_INSTRUMENTATIONS": "*"}
        )
    assert "Failed to auto initialize OpenTelemetry" in done.stderr
    assert done.returncode == 3


@pytest.mark.parametrize("way", [["-I", "app.py"], ["-m", "app"], ["-c", "import app"], "shell"])
def test_any_command_that_ends_up_in_python(way, cli, world):
    recorded = cli("record", "print(ask('hi'))")
    command = ["sh", "-c", f"true; {sys.executable} app.py"] if way == "shell" else [sys.executable, *way]
    with world.unreached():
        done = run(CLI, "replay", cli.tape, "--", *command, cwd=cli.tape.parent, env={"WORLD": world.url})
    assert (done.returncode, done.stdout) == (0, recorded.stdout)


@pytest.mark.parametrize(
    "program", [["pkg/__main__.py"], ["-m", "pkg"], ["pkg"], ["-c", "exec(open('pkg/__main__.py').read())"]]
)
def test_register_runs_a_program_as_python_does(program, tape, tmp_path):
    (tmp_path / "pkg").mkdir()
    (tmp_path / "pkg" / "__main__.py").write_text(
        "import atexit, sys\n"
        "print(__name__, sys.argv, sys.path[0], globals().get('__file__'), __package__)\n"
        "atexit.register(lambda: print(sys.modules['__main__'].sys.argv))\n"
        "1 / 0\n"
    )
    plain = run(sys.executable, *program, "--flag", cwd=tmp_path)
    command, variables = invocation("register", tape, "record", *program, "--flag")
    ours = run(*command, cwd=tmp_path, env=variables)
    assert (ours.returncode, ours.stdout) == (plain.returncode, plain.stdout)
    assert "ZeroDivisionError" in ours.stderr
    assert "softprobe_otel/" not in ours.stderr


def test_the_programs_own_sitecustomize_still_runs(cli, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("import sys; sys.customised = True")
    assert cli("record", "print(sys.customised)", env={"PYTHONPATH": tmp_path / "site"}).stdout == "True\n"


@pytest.mark.slow
def test_a_command_that_starts_no_instrumented_python_harms_no_tape(cli, world, tmp_path):
    cli("record", "ask('hi')")
    before = cli.tape.read_bytes()
    venv.create(tmp_path / "bare")
    causes = {
        "never started a Python": ["true"],
        "cannot run no-such-program": ["no-such-program"],
        "-S skips": [sys.executable, "-uS", "app.py"],
        "cannot import softprobe_otel": [tmp_path / "bare" / "bin" / "python", "-c", "print('started')"],
    }
    for cause, command in causes.items():
        with world.unreached():
            done = run(CLI, "record", cli.tape, "--", *command, cwd=tmp_path, env={"WORLD": world.url})
        assert (done.returncode, done.stdout) == (2, "")
        assert cause in done.stderr
    assert cli.tape.read_bytes() == before
    assert [path.name for path in tmp_path.glob("run.tape*")] == ["run.tape"]


WAITS = "import signal, time\n{}\nask('hi'); print('ready', flush=True)\nfor _ in range(1200): time.sleep(0.05)"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_reaches_the_program_and_the_tape_survives(launch, number):
    with launch.started("record", WAITS.format("")) as process:
        process.send_signal(number)
        _, errors = process.communicate()
    assert process.returncode == -number
    assert ("KeyboardInterrupt" in errors) == (number == signal.SIGINT)
    assert len(launch.requests_on()) == 1


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_arrives_exactly_once(cli, send):
    source = """
import signal, time
heard = []
signal.signal(signal.SIGINT, lambda *_: heard.append(1))
print("ready", flush=True)
signal.alarm(60)
while not heard: time.sleep(0.01)
time.sleep(0.5)
print(len(heard))
"""
    with cli.started("record", source) as process:
        send(process.pid, signal.SIGINT)
        assert process.communicate()[0] == "1\n"


@pytest.mark.parametrize(
    ("handler", "suffix"),
    [
        ("signal.SIG_DFL", ".partial"),
        ("lambda *_: sys.exit(1)", ".partial"),
        ("lambda *_: sys.exit(0)", ""),
        ("lambda *_: sys.exit(143)", ""),
        ("lambda n, _: (signal.signal(n, signal.SIG_DFL), signal.raise_signal(n))", ""),
    ],
)
def test_only_an_orderly_shutdown_counts_as_success(cli, handler, suffix):
    with cli.started("auto", WAITS.format(f"signal.signal(signal.SIGTERM, {handler})")) as process:
        process.terminate()
        _, errors = process.communicate()
    assert [path.name for path in cli.tape.parent.glob("run.tape*")] == ["run.tape" + suffix]
    assert ("was not made" in errors) == bool(suffix)
    assert len(cli.requests_on(suffix)) == 1


def test_when_everything_is_killed_the_old_tape_is_whole_and_the_journal_has_each_call(cli, tmp_path):
    cli("record", "ask('old'); ask('older')")
    with cli.started("record", WAITS.format("")) as process:
        os.killpg(process.pid, signal.SIGKILL)
    assert (len(cli.requests_on()), len(cli.requests_on(".partial"))) == (2, 1)
    assert cli("record", "").returncode == 0


def test_strict_input_and_closure(cli, tmp_path):
    source = "import softprobe_otel as sp; print(sp.get_episode_context().input)\n"
    cli("record", source + "ask('hi')", input='{"task": 1}')
    done = cli("replay", source, strict=True, closure="closure.json")
    assert (done.returncode, done.stdout) == (3, "{'task': 1}\n")
    assert "did not use entry 1" in done.stderr
    assert '"run_level": "hermetic"' in (tmp_path / "closure.json").read_text()
