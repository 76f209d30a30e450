"""The program and its commands neither see nor harm a recording's working files, and a killed run loses none."""

import errno
import os
import signal
import subprocess
import sys
import tempfile
import time

import pytest

import softprobe_otel as sp
from softprobe_otel.tape import files
from softprobe_otel.tape.work_folder import WorkFolder
from support.programs import CLI, environment, run

GIT = "git -c user.name=A -c user.email=a@example.com"
HARM = {
    "stash": f"{GIT} stash -qu; ls -A; {GIT} stash pop -q",
    "add": "git add -A; git ls-files",
    "clean": "git clean -fdx",
    "remove": "find . -mindepth 1 -not -path './.git*' -print -delete | sort",
    "list": "find . -not -path './.git/*' | sort",
}
CALL = """
import os, sys, softprobe_otel as sp
call = lambda n: sp.wrap_tool_call(operation='f', fn=lambda: str(n) * 9000)
"""


def checkout(folder):
    folder.mkdir()
    script = f"git init -q; {GIT} commit -qm start --allow-empty; mkdir tmp; echo draft > tmp/notes.txt"
    subprocess.run(script, shell=True, cwd=folder, check=True)
    return folder


def shell(line, folder):
    return subprocess.run(line, shell=True, cwd=folder, capture_output=True, text=True, check=True).stdout


def call(number):
    return sp.wrap_tool_call(operation="f", fn=lambda: str(number) * 9000)


def answers(path):
    tape = sp.load_tape(path)
    return [tape.store.read(entry.response.body)[1:2] for entry in tape.entries if entry.category == "TOOL_CALL"]


@pytest.mark.parametrize("line", HARM.values(), ids=HARM)
@pytest.mark.parametrize("as_out", [False, True])
def test_a_command_finds_what_it_finds_with_no_recorder(tmp_path, line, as_out):
    expected = shell(line, checkout(tmp_path / "plain"))
    tape = checkout(project := tmp_path / "project") / "tapes" / "run.tape"
    with sp.episode(source := sp.empty_tape(), instrument=False):
        call(1)
    with sp.episode(source, out=tape, fallback=["tool:f"], instrument=False) if as_out else sp.episode(tape):
        call(1)
        assert shell(line, project) == expected
        call(2)
    assert answers(tape) == [b"1", b"2"]
    assert sorted(os.listdir(tape.parent)) == ["run.tape", "run.tape.cas"]


@pytest.mark.parametrize("owner", ["launcher", pytest.param("pytest", marks=pytest.mark.slow)])
def test_a_program_may_empty_its_project_and_its_temporary_folder(tmp_path, owner):
    project = checkout(tmp_path / "project")
    body = "call(1); os.system('ls -A tmp > ../seen; rm -rf tmp tapes run.tape*'); call(2)"
    (project / "test_it.py").write_text(f"{CALL}import pytest\n@pytest.mark.softprobe\ndef test_it(): {body}")
    command = {
        "launcher": [CLI, "record", "run.tape", "--", sys.executable, "-c", CALL + body],
        "pytest": [sys.executable, "-m", "pytest", "-s", "--softprobe-mode=record", f"--basetemp={tmp_path / 'base'}"],
    }[owner]
    done = run(*command, cwd=project, env={"TMPDIR": project / "tmp"})
    assert done.returncode == 0, done.stdout + done.stderr
    assert (tmp_path / "seen").read_text() == "notes.txt\n"
    assert [answers(tape) for tape in project.rglob("*.tape")] == [[b"1", b"2"]]


def test_recording_again_survives_the_loss_of_the_old_tape_and_its_payloads(tape):
    with sp.episode(tape, instrument=False):
        call(1)
    with sp.episode(tape, mode="record", instrument=False):
        call(1)
        shell("rm -r run.tape*", tape.parent)
    assert answers(tape) == [b"1"]


def test_a_file_that_the_program_puts_at_the_tapes_path_is_kept(tape):
    with pytest.raises(sp.RecordingError, match=r"stays in .*run\.tape\.partial"), sp.episode(tape, instrument=False):
        tape.write_text(call(1))
    assert (tape.read_text(), answers(f"{tape}.partial")) == ("1" * 9000, [b"1"])


def test_a_program_that_closes_every_descriptor_keeps_its_own_files_and_its_recording(tape):
    source = """
with sp.episode("run.tape"):
    call(1)
    os.closerange(3, 256)
    own = [os.open("own", os.O_WRONLY | os.O_CREAT) for _ in range(20)]
    os.system("sleep 0.5")
    call(2)
print(sum(os.fstat(descriptor).st_size for descriptor in own))
"""
    done = run(sys.executable, "-c", CALL + source, cwd=tape.parent)
    assert (done.returncode, done.stdout, answers(tape)) == (0, "0\n", [b"1", b"2"]), done.stderr
    assert not os.path.exists(f"{tape}.partial")


def test_the_program_has_no_child_of_ours(tape):
    source = "with sp.episode('run.tape'): os.wait()"
    assert "ChildProcessError" in run(sys.executable, "-c", CALL + source, cwd=tape.parent).stderr


def waiting(folder, before="", options="'new folder/run.tape'"):
    source = f"{before}\nwith sp.episode({options}): call(1); call(2); print(flush=True); os.read(0, 1)"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-c", CALL + source]
    process = subprocess.Popen(command, cwd=folder, env=environment(), start_new_session=True, **pipes)
    assert process.stdout.readline()
    return process


@pytest.mark.parametrize(
    ("before", "options"),
    [
        ("", "'new folder/run.tape'"),
        ("with sp.episode('old.tape'): call(1)", "'old.tape', out='new folder/run.tape', fallback=['tool:f']"),
    ],
)
def test_a_killed_episode_leaves_its_partial_with_no_further_command(tmp_path, before, options):
    partial = tmp_path / "new folder" / "run.tape.partial"
    with waiting(tmp_path, before, options) as process:
        assert not partial.parent.exists()
        os.killpg(process.pid, signal.SIGKILL)
        deadline = time.monotonic() + 60
        while WorkFolder(partial.with_suffix("")).is_in_use:
            assert time.monotonic() < deadline
            time.sleep(0.01)
    assert sorted(os.listdir(partial.parent)) == ["run.tape.cas", "run.tape.partial"]
    assert answers(partial) == [b"1", b"2"]


@pytest.mark.parametrize("then", ["read", "record"])
def test_a_run_that_died_with_its_watchdog_is_recovered_by_the_next_command(tmp_path, then):
    tape = tmp_path / "new folder" / "run.tape"
    no_watchdog = "from softprobe_otel.runs.cleanup_watchdog import watchdog; watchdog._tell = len"
    with waiting(tmp_path, no_watchdog) as process:
        process.kill()
    assert not tape.parent.exists()
    if then == "read":
        with pytest.raises(sp.TapeError, match="an unfinished recording is in"):
            sp.load_tape(tape)
    else:
        with pytest.raises(ZeroDivisionError), sp.episode(tape, instrument=False):
            call(3 / 0)
    assert answers(tape.with_name("run.tape.partial" if then == "read" else "run.tape.earlier.partial")) == [b"1", b"2"]


def test_the_loss_of_any_line_of_a_killed_runs_partial_is_noticed(tmp_path):
    with waiting(tmp_path, "") as process:
        process.kill()
    partial = tmp_path / "new folder" / "run.tape.partial"
    assert answers(partial) == [b"1", b"2"]
    lines = partial.read_bytes().splitlines(keepends=True)
    for lost in range(1, len(lines)):
        partial.write_bytes(b"".join(lines[:lost] + lines[lost + 1 :]))
        with pytest.raises(sp.TapeError, match="is damaged"):
            sp.load_tape(partial)


@pytest.fixture
def read_only_root(tmp_path, monkeypatch):
    """Only folders below `tmp_path` take working files. Permissions would not stop a test that runs as root."""

    def private_folder(path, make=files._private_folder):
        if not path.startswith(str(tmp_path)):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return make(path)

    monkeypatch.setattr(files, "_private_folder", private_folder)
    monkeypatch.setenv("XDG_STATE_HOME", "/state")
    monkeypatch.delenv("TMPDIR", raising=False)
    (project := tmp_path / "project").mkdir()
    monkeypatch.chdir(project)
    return project


def test_the_temporary_folder_serves_under_a_read_only_root(read_only_root, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with sp.episode("run.tape", instrument=False):
        call(1)
    assert answers(read_only_root / "run.tape") == [b"1"]


def test_working_files_do_not_fall_back_to_the_project(read_only_root, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(read_only_root))  # Python's choice if nothing else can be written
    with pytest.raises(sp.RecordingError, match="Set TMPDIR"), sp.episode("run.tape", instrument=False):
        pytest.fail("the program ran")
    assert not os.listdir(read_only_root)
