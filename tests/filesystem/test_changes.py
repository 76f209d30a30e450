"""What commands and wrapped calls do to files is done again on replay, though they do not run."""

import contextlib
import json
import os
import random
import sqlite3
import subprocess
import tempfile
from pathlib import Path

import pytest

import softprobe_otel as sp
from softprobe_otel.filesystem import survey
from support.disks import state_of
from support.programs import tape_bytes

FILES = {"keep.txt": "keep", "edit.txt": "old", "drop.txt": "drop", "dir/inner.txt": "inner"}
SCRIPT = (
    "echo new > edit.txt; rm drop.txt; mv dir moved; mkdir -p out/deep; echo $$ > out/deep/pid; ln -s keep.txt link"
)


def shell(script=SCRIPT):
    subprocess.run(script, shell=True, check=True)


def by_hand():
    Path("edit.txt").write_text("new\n")
    os.remove("drop.txt")
    os.rename("dir", "moved")
    os.makedirs("out/deep")
    Path("out/deep/pid").write_bytes(os.urandom(8).hex().encode())
    os.symlink("keep.txt", "link")


DOERS = {
    "command": shell,
    "os.system": lambda: os.system(SCRIPT),
    "tool": sp.tool("edit")(by_hand),
    "tool with a command": sp.tool("shell")(shell),
    "wrap_fs": lambda: sp.wrap_fs(operation="edit", path=".", fn=by_hand),
}


@pytest.mark.parametrize("doer", DOERS)
def test_changes_are_made_again(on_files, doer):
    def work():
        before = Path("edit.txt").read_text(), os.path.exists("out")
        DOERS[doer]()
        texts = [Path(name).read_text() for name in ("edit.txt", "moved/inner.txt", "link", "out/deep/pid")]
        return before, texts, os.path.exists("drop.txt"), [*os.walk(".")]

    before, texts, dropped, _ = on_files(work, FILES)
    assert (before, texts[:3], dropped) == (("old", False), ["new\n", "inner", "keep"], False)


@pytest.mark.parametrize("doer", DOERS)
def test_they_are_there_for_a_replay_that_looks_where_the_recording_did_not(folder, tape, tmp_path, doer):
    recorded = folder("recorded", FILES)
    with sp.episode(tape):
        DOERS[doer]()
    folder("empty")
    with sp.episode(tape, keep_files=tmp_path / "kept"):
        DOERS[doer]()
        assert os.listdir("out") == ["deep"]
        assert not os.path.exists("drop.txt")
    assert (tmp_path / "kept/out/deep/pid").read_text() == (recorded / "out/deep/pid").read_text()
    assert b'"keep"' not in tape_bytes(tape)


def test_a_file_written_just_before_a_command_stays_the_programs_own(folder, tape):
    def work(text):
        Path("mine.txt").write_text(text)
        shell("true")
        return Path("mine.txt").read_text()

    folder("recorded")
    with sp.episode(tape):
        work("recorded")
    with sp.episode(tape):
        assert work("changed") == "changed"


def test_each_of_several_commands_has_its_own_changes(folder, tape):
    """A folder that has not changed is not listed again before the next command."""
    folder("recorded", FILES)
    with sp.episode(tape):
        shell("true")
        shell("rm dir/inner.txt")
        shell("true")
        Path("dir/own.txt").write_text("own")
        os.remove("drop.txt")
        shell("true")
        shell("echo new > edit.txt; mkdir dir/made; touch dir/made/deep")
    commands = [entry for entry in sp.load_tape(tape).entries if entry.category == "CHILD_PROCESS"]
    changes = [(entry.response.attachments or {}).get("files") for entry in commands]
    paths = [[record["at"].removeprefix("<cwd>/") for record in json.loads(one.text)] if one else [] for one in changes]
    assert paths == [[], ["dir/inner.txt"], [], [], ["dir/made", "dir/made/deep", "edit.txt"]]


def test_a_command_fills_the_programs_temporary_files(on_files):
    def convert():
        with tempfile.NamedTemporaryFile("r") as file, tempfile.TemporaryDirectory() as scratch:
            shell(f"echo $$ > {file.name}; echo inner > {scratch}/x")
            return file.read().strip().isdigit(), Path(scratch, "x").read_text()

    assert on_files(convert) == (True, "inner\n")


def test_output_that_is_appended_to_a_file_arrives_once(on_files):
    def work():
        with open("log", "a") as log:
            subprocess.run(["echo", "once"], stdout=log, check=True)
        return Path("log").read_text()

    assert on_files(work, {"log": "before\n"}) == "before\nonce\n"


def test_a_running_commands_file_appears_no_earlier_than_it_did(on_files):
    def talk():
        with subprocess.Popen("read _; echo x > out; echo", shell=True, stdin=-1, stdout=-1) as child:
            seen = [os.path.exists("out")]
            child.communicate(b"\n")
        return [*seen, Path("out").read_text()]

    assert on_files(talk) == [False, "x\n"]


def test_a_tool_that_appends_tapes_only_its_own_lines(on_files, tape):
    @sp.tool
    def audit(number):
        with open("audit.log", "a") as log:
            log.write(f"entry number {number}\n")

    def work():
        for number in range(3):
            audit(number)
        return os.path.getsize("audit.log")

    on_files(work, {"audit.log": "private past\n"})
    assert b"private past" not in tape_bytes(tape)
    assert tape_bytes(tape).count(b"entry number 0") == 1


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_a_tool_writes_through_the_programs_connection(on_files, journal):
    def work():
        with contextlib.closing(sqlite3.connect("memory.db", isolation_level=None)) as database:
            database.executescript(f"pragma journal_mode={journal}; create table t(x)")
            remember = sp.tool("remember")(lambda x: database.execute("insert into t values (?)", (x,)).rowcount)
            return [remember(x) and database.execute("select x from t").fetchall() for x in range(4)]

    assert on_files(work)[-1] == [(0,), (1,), (2,), (3,)]


def test_a_large_file_that_each_call_changes_a_little_is_stored_about_once(on_files, tape):
    @sp.tool("stamp")
    def stamp(number):
        with open("large.bin", "r+b") as file:
            file.seek(number * 1_000_000)
            file.write(b"stamp")

    def work():
        for number in range(4):
            stamp(number)
        return Path("large.bin").read_bytes().count(b"stamp")

    assert on_files(work, {"large.bin": random.Random(1).randbytes(2_500_000).hex()}) == 4
    assert len(tape_bytes(tape)) < 5_100_000


def test_tools_that_start_no_process_cause_no_survey(folder, tape, monkeypatch):
    folder("recorded", FILES)
    monkeypatch.setattr(survey.Survey, "include", lambda *_: pytest.fail("a tree was surveyed"))
    write = sp.tool("write")(lambda number: Path(f"{number}.txt").write_text("x"))
    with sp.episode(tape):
        for number in range(20):
            write(number)
    assert [len(entry.response.attachments) for entry in sp.load_tape(tape).entries] == [2] * 20


def test_what_a_command_puts_in_a_bulky_folder_is_taped_only_when_read(on_files, tape):
    def install():
        shell("mkdir node_modules; echo wanted > node_modules/a; printf 'un%s' read > node_modules/b")
        return Path("node_modules/a").read_text()

    assert on_files(install) == "wanted\n"
    assert b"unread" not in tape_bytes(tape)


def test_a_live_tool_sees_the_shadow_tree_over_the_real_disk(folder, tape):
    @sp.tool("combine")
    def combine():
        Path("both.txt").write_text(Path("draft.txt").read_text() + Path("keep.txt").read_text())
        return sorted(os.listdir())

    def work(text):
        Path("draft.txt").write_text(text)
        return combine(), Path("both.txt").read_text()

    folder("recorded", {"keep.txt": "keep"})
    with sp.episode(tape):
        work("old ")
    clone = folder("clone", {"keep.txt": "today"})
    with sp.episode(tape, live=["tool:combine"]):
        assert work("new ") == (["both.txt", "draft.txt", "keep.txt"], "new today")
    assert state_of(clone) == {"keep.txt": b"today"}


@pytest.mark.parametrize("drafts", [False, True])
def test_a_live_command_and_the_replay_see_each_others_files(folder, tape, drafts):
    def work(text):
        if drafts:
            Path("draft.txt").write_text(text)
        subprocess.run(["sh", "-c", "cat *.txt > both"], check=True)
        return Path("both").read_text()

    folder("recorded", {"keep.txt": "keep"})
    with sp.episode(tape):
        work("old ")
    folder("clone", {"keep.txt": "today"})
    with sp.episode(tape, live=["process:sh"]):
        assert work("new ") == ("new today" if drafts else "today")


def test_a_tool_that_changes_the_working_folder(on_files):
    def go(way):
        sp.wrap_tool_call(operation="cd", args=[way], fn=lambda: os.chdir(way))
        return Path("same.txt").read_text()

    files = {"same.txt": "outer", "dir/same.txt": "inner"}
    assert on_files(lambda: [go("."), go("dir"), go("..")], files) == ["outer", "inner", "outer"]


def test_a_tool_that_moves_within_a_workspace(folder, tape):
    seed = folder("seed", {"same.txt": "outer", "dir/same.txt": "inner"})
    folder("project")
    for _ in ("record", "replay"):
        with sp.episode(tape, workspace=seed):
            sp.wrap_tool_call(operation="cd", fn=lambda: os.chdir("dir"))
            assert Path("same.txt").read_text() == "inner"
