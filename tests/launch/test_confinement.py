"""The kernel refuses a launched replay's native writes, and nothing that the replay is entitled to."""

import sqlite3
import sys

import pytest

import softprobe_otel as sp
from support.disks import fill, state_of
from support.programs import CLI, run

pytestmark = pytest.mark.kernel("landlock")

NATIVE = """
import ctypes, multiprocessing, os, sqlite3, sys
import softprobe_otel as sp

libc, data = ctypes.CDLL(None), os.environ["DATA"]

def write(path):
    descriptor = libc.open(os.fsencode(path), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    return descriptor >= 0 and libc.write(descriptor, b"native", 6) == 6

def attach(path):
    with sqlite3.connect(":memory:") as connection:
        try:
            connection.execute("ATTACH ? AS real", [path])
            connection.execute("DELETE FROM real.orders")
        except sqlite3.OperationalError:
            return False
    return True
"""


@pytest.fixture
def data(tmp_path):
    folder = fill(tmp_path / "data", {"report.txt": "real", "old.txt": "real", "open/notes.txt": "real"})
    connection = sqlite3.connect(folder / "shop.db")
    connection.executescript("CREATE TABLE orders (id); INSERT INTO orders VALUES (1)")
    connection.close()
    return folder


@pytest.fixture
def replay(program, data, tmp_path):
    """Replays `source` on the tape of a program that did nothing, unless `recorded`. Returns what it printed."""

    def launch(source, *options, recorded=False, command=None):
        (tmp_path / "cache").mkdir(exist_ok=True)
        app, env = program(NATIVE + source), {"DATA": data, "XDG_CACHE_HOME": tmp_path / "cache"}
        if recorded:
            assert app.record(env=env).returncode == 0
        else:
            with sp.episode(app.tape, mode="record"):
                pass
        if command:
            env["OTEL_PYTHON_SOFTPROBE_TAPE"] = app.tape
            done = run(*command, app.script, cwd=tmp_path / "replay", env=env)
        else:
            done = app.replay(*options, env=env)
        assert done.returncode == 0, done.stderr
        return done.stdout.split()

    return launch


@pytest.mark.parametrize("command", [None, [sys.executable, "-m", "softprobe_otel.register"]], ids=["cli", "register"])
def test_native_writes_leave_the_real_disk_alone(replay, data, command):
    before = state_of(data)
    source = """
print(write(data + "/report.txt"), write(data + "/new.txt"), attach(data + "/shop.db"))
print(libc.unlink(f"{data}/old.txt".encode()) == 0, libc.truncate(f"{data}/old.txt".encode(), ctypes.c_long(0)) == 0)
print(write("relative.txt"), write("/dev/null"), write(os.environ["XDG_CACHE_HOME"] + "/index"))
"""
    assert replay(source, command=command) == ["False"] * 5 + ["True", "True", "False"]
    assert state_of(data) == before


def test_workers_are_confined_and_keep_their_own_environment(replay, data):
    source = """
def work(lock):
    with lock:
        sp.save_tape(f"{data}/{os.getpid()}.tape", sp.empty_tape())
        print(write(data + "/report.txt"), [item for item in os.environ.items() if "TMPDIR" in item[0]], flush=True)

if __name__ == "__main__":
    work(multiprocessing.Lock())
    for method in ("fork", "spawn", "forkserver"):
        context = multiprocessing.get_context(method)
        worker = context.Process(target=work, args=[lock := context.Lock()])
        worker.start()
        worker.join()
        assert worker.exitcode == 0
"""
    printed = replay(source)
    assert printed[0] == "False"
    assert printed == printed[: len(printed) // 4] * 4
    assert len(list(data.glob("*.tape"))) == 4


def test_our_output_byte_code_and_temporary_tables_are_still_written(replay, data, tmp_path):
    fill(tmp_path / "app", {"helper.py": ""})
    source = """
import helper
episode = sp.get_episode_context()
sp.save_tape(data + "/new/saved.tape", episode.tape)
sp.save_closure_report(data + "/closure.json", sp.build_closure_report(episode))
workspace = sp.create_workspace(seed_root=data + "/open", episode_root=data + "/episodes")
(workspace.root / "notes.txt").write_text("changed")
workspace.reset()
sqlite3.connect("").executescript("PRAGMA cache_size=1; CREATE TABLE big AS SELECT zeroblob(5000000)")
print(write(data + "/report.txt"), (workspace.root / "notes.txt").read_text())
"""
    assert replay(source, "--out", tmp_path / "out.tape") == ["False", "real"]
    assert sp.load_tape(data / "new/saved.tape").entries == []
    assert sp.load_tape(tmp_path / "out.tape").setup.workspaces
    assert (data / "closure.json").read_text().startswith("{")
    assert list((tmp_path / "app/__pycache__").glob("helper.*.pyc"))


def test_fifos_and_sockets_leave_no_real_file_and_pythons_own_still_work(replay, data):
    source = """
import socket, struct
address = struct.pack("=H", socket.AF_UNIX) + os.fsencode(data + "/native.sock")
print(libc.mkfifo(os.fsencode(data + "/pipe"), 0o600), libc.bind(libc.socket(1, 1, 0), address, len(address)))
with socket.socket(socket.AF_UNIX) as server, socket.socket(socket.AF_UNIX) as client:
    server.bind(data + "/own.sock")
    server.listen()
    client.connect(data + "/own.sock")
    client.send(b"hello")
    print(server.accept()[0].recv(9).decode())
with multiprocessing.get_context("fork").Manager() as manager:
    print(len(manager.list([1, 2])))
"""
    before = sorted(data.iterdir())
    assert replay(source) == ["-1", "-1", "hello", "2"]
    assert sorted(data.iterdir()) == before


def test_a_file_rule_opens_its_folder_and_no_other(replay, data):
    source = 'print(write(data + "/open/new.txt"), write(data + "/report.txt"))'
    assert replay(source, "--live", f"file:{data}/open/*.txt", "--live", "model") == ["True", "False"]


def test_a_live_command_may_write_anywhere(replay, data):
    replay('import subprocess; subprocess.run(["touch", data + "/made"], check=True)', "--live", "process:touch")
    assert (data / "made").exists()


@pytest.mark.parametrize(
    "source",
    [
        'with sp.episode(sp.empty_tape()): print(write(data + "/report.txt"))',
        'print(write(sp.create_workspace(seed_root=data + "/open").root / "notes.txt"))',
        "import tempfile\nwith tempfile.NamedTemporaryFile() as file: print(write(file.name)); name = file.name\n"
        "libc.unlink(name.encode())",
    ],
    ids=["episode", "workspace", "tempfile"],
)
def test_the_tape_tells_of_places_that_the_program_chooses(replay, source):
    assert replay(source, recorded=True) == ["True"]


def test_a_workspace_of_the_programs_own_opens_only_its_folder(replay, data):
    source = """
workspace = sp.create_workspace(seed_root=data + "/open", episode_root=data + "/episodes")
print(write(workspace.root / "notes.txt"), write(data + "/report.txt"))
"""
    assert replay(source, recorded=True) == ["True", "False"]


@pytest.mark.slow
def test_the_summary_says_why_the_protection_is_absent(program):
    app = program("")
    assert "native code could" not in app.record().stderr + app.replay().stderr
    absent = "\n  native code could have written to the real disk: the rule tool:search may write anywhere"
    assert absent in app.replay("--live", "tool:search").stderr


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], ["-p", "pytest_cov.plugin", "--cov=.", "-p", "xdist.plugin", "-n1"]])
def test_under_pytest_only_the_project_and_temporary_folders_are_open(tape, data, tmp_path, more):
    test = """
def test(tmp_path):
    assert write(tmp_path / "a")
    assert write(data + "/new.txt") == (sp.get_episode_context().mode == "record")
"""
    project, temporary = fill(tmp_path / "project", {"test_it.py": NATIVE + test}), fill(tmp_path / "tmp", {"a": ""})
    fill(tmp_path / "elsewhere", {"a": ""})
    command = [sys.executable, "-m", "pytest", *more, "--junitxml", data / "junit.xml"]
    command += ["--basetemp", tmp_path / "elsewhere/base"] if more else []
    env = {"DATA": data, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1, "TMPDIR": temporary}
    for mode in ("record", "replay"):
        done = run(CLI, mode, tape, "--", *command, cwd=project, env=env)
        assert (done.returncode, "1 passed" in done.stdout) == (0, True), done.stdout + done.stderr
        (data / "junit.xml").unlink()
        assert not more or "test_it.py  " in done.stdout
