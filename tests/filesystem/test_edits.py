"""Edited files, files that go to the real disk, and large ones."""

import contextlib
import json
import os
import sqlite3
import subprocess
from pathlib import Path

import pytest

import softprobe_otel as sp
from softprobe_otel.filesystem.records import SIZE_LIMIT
from support.disks import state_of
from support.programs import tape_bytes


def read_prompt():
    return Path("prompt.txt").read_text()


@pytest.fixture
def edited(folder, tape):
    folder("project", {"prompt.txt": "old"})
    with sp.episode(tape):
        read_prompt()
    Path("prompt.txt").write_text("new")


@pytest.mark.parametrize(
    "options", [{}, {"allow_misses": True}, {"live": ["model"]}, {"strict": True, "allow_misses": True}]
)
def test_a_replay_does_not_pass_on_the_old_prompt(edited, tape, options):
    remedies = r"(?s)prompt.txt was edited.*--live file:prompt.txt.*--pin file:prompt.txt"
    with pytest.raises(sp.ReplayMissError, match=remedies), sp.episode(tape, **options):
        read_prompt()


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"pin": ["file:prompt.txt"]}, "old"),
        ({"strict": True, "pin": ["file:*.txt"]}, "old"),
        ({"strict": True, "live": ["file:prompt.txt"]}, "new"),
        ({"live": ["file:./prompt.txt"]}, "new"),
    ],
)
def test_both_remedies(edited, tape, options, text):
    with sp.episode(tape, **options) as episode:
        assert read_prompt() == text
    assert sp.build_closure_report(episode).run_level == ("live" if text == "new" else "recorded_external")


def test_a_file_that_was_missing_and_is_now_there_counts_as_edited(folder, tape):
    folder("project")
    with sp.episode(tape):
        assert not os.path.exists("AGENTS.md")
    Path("AGENTS.md").write_text("new rules")
    with pytest.raises(sp.ReplayMissError, match=r"AGENTS\.md was added"), sp.episode(tape):
        os.path.exists("AGENTS.md")


def test_what_the_recording_left_is_no_edit(on_files):
    def count():
        Path("count").write_text(text := Path("count").read_text() + "+")
        return text

    assert on_files(count, {"count": "+"}) == "++"


CHANGES = {
    "rewritten": lambda: Path("state").write_text("two"),
    "removed": lambda: os.remove("state"),
    "renamed": lambda: os.rename("state", "done"),
    "by a command": lambda: subprocess.run("echo two > state", shell=True, check=True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_state_that_the_recording_wrote_comes_from_the_tape_whatever_it_is_now(folder, tape, change):
    folder("project", {"state": "one"})
    for _ in ("record", "replay"):
        with sp.episode(tape, strict=True):
            assert Path("state").read_text() == "one"
            CHANGES[change]()
        Path("state").write_text("after many more runs")


def test_a_file_outside_the_project_comes_from_the_tape(folder, tape):
    settings = folder("elsewhere", {"settings": "one"}) / "settings"
    folder("project")
    for _ in ("record", "replay"):
        with sp.episode(tape, strict=True):
            assert settings.read_text() == "one"
        settings.write_text("two")


def test_a_link_is_edited_if_the_user_moved_it_and_not_if_the_recording_did(folder, tape):
    def point(link, target):
        os.remove(link)
        os.symlink(target, link)

    folder("project", {"a": "one", "b": "two"})
    os.symlink("a", "latest")
    for _ in ("record", "replay"):
        with sp.episode(tape, strict=True):
            assert Path("latest").read_text() == "one"
            point("latest", "b")
    with sp.episode(tape, mode="record"):
        Path("latest").read_text()
    point("latest", "a")
    with pytest.raises(sp.ReplayMissError, match="latest was edited"), sp.episode(tape):
        Path("latest").read_text()


@pytest.mark.parametrize("journal", ["delete", "wal"])
@pytest.mark.parametrize("writes", [False, True])
def test_a_database_is_an_input_unless_the_recording_wrote_to_it(folder, tape, journal, writes):
    def run(script):
        with contextlib.closing(sqlite3.connect("facts.db")) as database:
            database.executescript(script)

    def work():
        database = sqlite3.connect("facts.db", isolation_level=None)
        if writes:
            database.execute("insert into t values (1)")
        return database, database.execute("select count(*) from t").fetchone()

    folder("project")
    run(f"pragma journal_mode={journal}; create table t(x)")
    with sp.episode(tape):
        left_open, count = work()
    left_open.close()
    run("insert into t values (2)")
    expected = contextlib.nullcontext() if writes else pytest.raises(sp.ReplayMissError, match=r"facts\.db was edited")
    with expected, sp.episode(tape):
        left_open, replayed = work()
        left_open.close()
        assert replayed == count


def test_a_file_with_another_secret_is_no_edit(folder, tape):
    def read():
        return json.loads(Path("settings.json").read_text())["model"]

    folder("project", {"settings.json": '{"api_key": "made-up-first-123456", "model": "a"}'})
    with sp.episode(tape):
        read()
    assert b"made-up" not in tape_bytes(tape)
    Path("settings.json").write_text('{"api_key": "made-up-second-654321", "model": "a"}')
    with sp.episode(tape, strict=True):
        assert read() == "a"
    Path("settings.json").write_text('{"api_key": "made-up-second-654321", "model": "b"}')
    with pytest.raises(sp.ReplayMissError), sp.episode(tape, strict=True):
        read()


def test_live_files_reach_the_real_disk_and_no_others(folder, tape):
    def report():
        os.mkdir("out")
        Path("out/draft").write_text("result")
        os.replace("out/draft", "out/result.json")
        Path("out/other.txt").write_text("other")
        sp.wrap_tool_call(operation="log", fn=lambda: Path("out/tool.json").write_text("tool"))
        return sorted(os.listdir("out"))

    folder("recorded")
    with sp.episode(tape):
        listed = report()
    empty = folder("empty")
    with sp.episode(tape, live=["file:out/*.json"]):
        assert report() == listed
    assert state_of(empty) == {"out": None, "out/result.json": b"result", "out/tool.json": b"tool"}


def test_a_large_file_is_pinned_by_its_digest(folder, tape):
    def read():
        with open("weights.bin", "rb") as file:
            return file.read(4)

    folder("project", {"weights.bin": b"head"})
    os.truncate("weights.bin", SIZE_LIMIT + 1)
    for _ in ("record", "replay"):
        with sp.episode(tape) as episode:
            assert read() == b"head"
        report = sp.build_closure_report(episode)
        assert (report.run_level, report.dependencies[0].available_capabilities) == ("pinned_external", ("digest_pin",))
    assert len(tape_bytes(tape)) < 4000
    with open("weights.bin", "r+b") as file:
        file.write(b"else")
    with pytest.raises(sp.ReplayMissError, match="too large for a tape"), sp.episode(tape):
        read()


def test_a_recording_says_when_it_has_changed_a_pinned_file(folder, tape):
    folder("project", {"store.bin": b"head", "weights.bin": b"head"})
    for name in ("store.bin", "weights.bin"):
        os.truncate(name, SIZE_LIMIT + 1)
    with sp.episode(tape) as episode, open("weights.bin", "rb") as weights, open("store.bin", "r+b") as store:
        store.seek(0, os.SEEK_END)
        store.write(weights.read(4))
    (note,) = episode.notes
    assert "cannot replay: the run changed what is too large for a tape, store.bin." in note


def test_our_own_output_reaches_the_real_disk_and_not_the_tape(folder, tape):
    here = folder("project")
    for mode in ("record", "replay"):
        with sp.episode("run.tape", mode=mode) as episode:
            assert os.listdir() == []
            sp.save_closure_report(f"{mode}/closure.json", sp.build_closure_report(episode))
            sp.save_tape(f"{mode}/copy.tape", episode.tape)
            assert len(sp.load_tape(f"{mode}/copy.tape").entries) == 1
        assert sorted(os.listdir(here / mode)) == ["closure.json", "copy.tape"]


@pytest.mark.parametrize("link", [False, True])
def test_a_tape_cannot_write_outside_the_shadow_tree(folder, tape, tmp_path, link):
    from softprobe_otel.tape.format import Payload, check_of

    def work():
        sp.wrap_tool_call(operation="write", fn=lambda: Path("x").write_text("from the tape"))
        Path("way/victim").write_text("from the program")

    victims = folder("victims", {"victim": "safe"})
    folder("project", {"way/other": ""})
    with sp.episode(recorded := sp.empty_tape()):
        work()
    entry = recorded.entries[0]
    records = [{"at": "<cwd>/way", "kind": "link", "target": str(victims)}] if link else []
    for at in ("<cwd>/way/victim", "<cwd>/" + "../" * 30 + str(victims / "victim"), str(victims / "victim")):
        records.append({"at": at, "kind": "file", "content": "whole"})
    entry.response.attachments["files"] = Payload(json.dumps(records[::-1]))
    entry.check = check_of(entry)
    with sp.episode(recorded):
        work()
    assert state_of(victims) == {"victim": b"safe"}
