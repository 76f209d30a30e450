"""The tape holds what the program wrote, and what changed files held before."""

import fcntl
import json
import logging
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import softprobe_otel as sp
from softprobe_otel.report.file_changes import file_changes
from support.programs import tape_bytes

OLD, NEW = "def add(a, b):\n    return a - b\n", "def add(a, b):\n    return a + b\n"


def story(path):
    tape = sp.load_tape(path)

    def text(payload):
        return payload and tape.store.read(payload).decode()

    return [(one.path.removeprefix("<workspace>/"), text(one.before), text(one.content)) for one in file_changes(tape)]


def replace(text):
    Path("draft").write_text(text)
    os.replace("draft", "calc.py")


WRITERS = {
    "the program": lambda: Path("calc.py").write_text(NEW),
    "a rename": lambda: replace(NEW),
    "a tool": sp.tool("fix")(lambda: Path("calc.py").write_text(NEW)),
    "a command": lambda: subprocess.run(["sed", "-i", "s/-/+/", "calc.py"], check=True),
    "a command that does not name it": lambda: subprocess.run("sed -i s/-/+/ c*", shell=True, check=True),
}


@pytest.mark.parametrize("in_workspace", [False, True])
@pytest.mark.parametrize("writer", WRITERS)
def test_a_file_that_was_never_read_has_its_patch(folder, tape, writer, in_workspace):
    project = folder("project", {"calc.py": OLD, "other.py": "untouched"})
    with sp.episode(tape, **({"workspace": project} if in_workspace else {})):
        WRITERS[writer]()
    assert story(tape) == [("calc.py", OLD, NEW)]
    assert b"untouched" not in tape_bytes(tape)


def test_each_version_that_a_command_could_see_is_kept(folder, tape):
    folder("project", {"calc.py": "0", "notes": "private past\n", "gone": "was here"})
    with sp.episode(tape):
        Path("calc.py").write_text("1")
        subprocess.run("printf 2 > calc.py", shell=True, check=True)
        Path("calc.py").write_text("3")
        os.remove("gone")
        left_open = open("notes", "a")  # noqa: SIM115
        left_open.write("new line\n")
        logging.FileHandler("trace.txt").close()
    left_open.close()
    versions = [("calc.py", "0", "1"), ("calc.py", "1", "2"), ("calc.py", "2", "3")]
    assert story(tape) == [*versions, ("gone", "was here", None), ("notes", None, "new line\n")]
    assert b"private past" not in tape_bytes(tape)


def test_diff_shows_the_patch_between_a_recording_and_a_replay_that_wrote_other_code(folder, tape, tmp_path):
    folder("project", {"calc.py": OLD})
    with sp.episode(tape):
        Path("calc.py").write_text(NEW)
    folder("empty")
    for name, text in (("same", NEW), ("other", NEW.replace("+", "*"))):
        with sp.episode(tape, out=tmp_path / name, strict=True):
            Path("calc.py").write_text(text)
        assert story(tmp_path / name) == [("calc.py", OLD, text)]
    assert sp.compare_tapes(tape, tmp_path / "same").equal
    lines = [" ".join(line.split()) for line in str(sp.compare_tapes(tape, tmp_path / "other")).splitlines()]
    assert {'run files["calc.py"]', "- return a + b", "+ return a * b"} <= set(lines)


def test_a_run_that_left_a_file_alone_is_compared_by_what_it_held(folder, tmp_path):
    for name in ("idle", "fixed"):
        folder(name, {"calc.py": OLD})
        with sp.episode(tmp_path / f"{name}.tape"):
            if name == "fixed":
                Path("calc.py").write_text(NEW)
    (difference,) = sp.compare_tapes(tmp_path / "idle.tape", tmp_path / "fixed.tape").differences
    assert (difference.a, difference.b) == (OLD, NEW)


def test_scratch_files_count_by_content_and_not_by_name(folder, tmp_path):
    folder("project")
    for name, code in (("a", "x = 1"), ("b", "x = 1"), ("c", "x = 2")):
        with sp.episode(tmp_path / name), tempfile.NamedTemporaryFile("w") as file:
            file.write(code)
            file.flush()
            subprocess.run(["true"], check=True)
    assert sp.compare_tapes(tmp_path / "a", tmp_path / "b").equal
    assert [(one.a, one.b) for one in sp.compare_tapes(tmp_path / "a", tmp_path / "c").differences] == [
        ("x = 1", "x = 2")
    ]


def test_secrets_in_written_and_overwritten_files_stay_off_the_tape_and_change_no_request(on_files, tape):
    old, new = "made-up-0a1b2c3d4e5f6a7b", "made-up-9z8y7x6w5v4u3t2s"

    def work():
        Path("settings.json").write_text(json.dumps({"api_key": new}))
        Path(".env").write_text(f"SHOP={new}\n")
        Path("shop.key").write_text("short key")
        Path("fixture.json").write_text('{"password": "example-4711-Zq"}')
        subprocess.run(["true"], check=True)
        return sp.wrap_tool_call(operation="say", args=["about example-4711-Zq"], fn=lambda: "ok")

    on_files(work, {"settings.json": json.dumps({"api_key": old}), ".env": f"SHOP={old}\n", "shop.key": "old key"})
    assert [one for one in (old, new, "short key", "old key") if one.encode() in tape_bytes(tape)] == []
    assert b"SHOP=" in tape_bytes(tape)


def test_copying_a_file_releases_no_lock_of_the_programs(folder, tape):
    probe = "import fcntl; fcntl.lockf(open('run.jsonl', 'a'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    folder("project")
    with sp.episode(tape), open("run.jsonl", "w") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        file.write("1")
        file.flush()
        assert (
            b"BlockingIOError"
            in subprocess.run([sys.executable, "-Sc", probe], capture_output=True, check=False).stderr
        )
