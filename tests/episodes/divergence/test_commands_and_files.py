import os
import subprocess
from pathlib import Path

import pytest

import softprobe_otel as sp
from softprobe_otel.episodes.divergence.effects import only_inspects


def sh(line):
    return subprocess.run(line, shell=True, capture_output=True, text=True, check=True).stdout


def streamed(line):
    with subprocess.Popen(line, shell=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:
        child.stdin.write("input\n")
        child.stdin.close()
        return child.stdout.read()


@sp.tool("edit")
def edit_in_a_tool(text):
    Path("code").write_text(text)


EDITORS = {"program": Path("code").write_text, "tool": edit_in_a_tool, "command": lambda t: sh(f"printf {t} > code")}


@pytest.mark.parametrize("editor", EDITORS)
@pytest.mark.parametrize(("run", "line"), [(sh, "cat code"), (sh, "awk 1 code"), (streamed, "wc -l >&2; cat code")])
def test_a_command_agrees_with_the_edits_so_far(editor, run, line, project, tape, out, marked):
    def look():
        return run(line).strip()

    (project / "code").write_text("broken")
    with sp.episode(tape, mode="record"):
        assert (look(), EDITORS[editor]("fixed"), look())[::2] == ("broken", "fixed")
    (project / "code").unlink()
    with sp.episode(tape, live="model"):
        assert [look(), look(), look()] == ["broken"] * 3
    with sp.episode(tape, live="model", out=out):
        EDITORS[editor]("fixed")
        assert [look(), look()] == ["fixed"] * 2
    assert (marked(), list(project.iterdir())) == ([], [])
    with sp.episode(out, live="model"):  # the new tape knows of the edit too
        EDITORS[editor]("fixed")
        assert look() == "fixed"


def test_another_edit_never_gets_the_answer_of_the_recorded_one(project, tape, out, marked):
    (project / "code").write_text("broken")
    with sp.episode(tape, mode="record"):
        sh("cat code"), Path("code").write_text("fixed"), sh("cat code")
    with sp.episode(tape, live="model", out=out):
        Path("code").write_text("worse")
        assert sh("cat code") == "broken"
        Path("code").write_text("fixed")
        Path("notes").write_text("one more file")
        assert sh("cat code") == "fixed"
    assert marked() == ["cat code"] * 2


@pytest.mark.parametrize("line", ["echo more >> ledger", "sleep 0"])
def test_a_command_that_may_write_is_served_once(line, project, tape):
    with sp.episode(tape, mode="record"):
        sh(line)
    with pytest.raises(sp.ReplayMissError, match="already used"), sp.episode(tape, live="model"):
        sh(line), sh(line)


def test_a_command_that_writes_still_follows_the_edits(project, tape):
    (project / "code").write_text("broken")
    with sp.episode(tape, mode="record"):
        sh("tee report < code"), Path("code").write_text("fixed"), sh("tee report < code")
    with sp.episode(tape, live="model"):
        Path("code").write_text("fixed")
        assert sh("tee report < code") == "fixed"
    with pytest.raises(sp.ReplayMissError, match="already used"), sp.episode(tape, live="model"):
        sh("tee report < code"), sh("tee report < code")


@pytest.mark.parametrize(
    ("line", "looks"),
    [
        ("git --no-pager diff -- a.py", True),
        ("<python> -B -m unittest", True),
        ("cd <cwd>/src && /usr/bin/grep -r 'a; rm b' . 2>&1 | head", True),
        ("bash -lc 'ls -l'", True),
        ("git push", False),
        ("cat a > b", False),
        ("ls; rm a", False),
        ("ls\nrm a", False),
        ("echo $(deploy)", False),
        ("find . -delete", False),
        ("catapult", False),
        ("cat 'a", False),
    ],
)
def test_which_command_lines_only_look(line, looks):
    assert only_inspects(line) is looks


@pytest.mark.parametrize("rule", ["live", "fallback"])
@pytest.mark.parametrize("in_workspace", [False, True])
def test_what_a_live_command_does_is_on_the_new_tape(rule, in_workspace, project, tape, out, tmp_path):
    def act():
        return sh("echo $$ | tee made"), Path("made").read_text(), sorted(os.listdir())

    (seed := tmp_path / "seed").mkdir()
    options = {"workspace": seed} if in_workspace else {}
    with sp.episode(tape, mode="record", **options):
        os.listdir()
    with sp.episode(tape, out=out, **{rule: "process:echo"}, **options):
        seen = act()
    (project / "made").unlink(missing_ok=True)
    with sp.episode(out, **options):
        assert act() == seen
    assert not list(project.iterdir())


@pytest.mark.parametrize("rule", ["live", "fallback"])
def test_a_file_from_the_real_disk_is_on_the_new_tape(rule, project, tape, out):
    def read():
        return Path("old").read_text(), Path("new").read_text(), Path("absent").exists()

    (project / "old").write_text("recorded")
    with sp.episode(tape, mode="record"):
        Path("old").read_text()
    (project / "new").write_text("added")
    with sp.episode(tape, out=out, **{rule: ["file:new", "file:absent"]}):
        assert read() == ("recorded", "added", False)
    (project / "old").unlink(), (project / "new").unlink()
    with sp.episode(out, strict=True):
        assert read() == ("recorded", "added", False)


def test_what_a_live_tool_writes_is_on_the_new_tape(project, tape, out):
    with sp.episode(tape, mode="record"):
        pass
    for source, options in ((tape, {"fallback": "tool:edit", "out": out}), (out, {})):
        with sp.episode(source, **options):
            edit_in_a_tool("by the tool")
            assert Path("code").read_text() == "by the tool"


def test_an_edited_prompt_file_reaches_the_live_model_or_stops_the_run(project, tape, ask, desk):
    (project / "prompt").write_text("old")
    with sp.episode(tape, mode="record"):
        ask(Path("prompt").read_text())
    (project / "prompt").write_text("new")
    with pytest.raises(sp.ReplayMissError, match="--live file:prompt"), sp.episode(tape, live="model"):
        ask(Path("prompt").read_text())
    with sp.episode(tape, live=["model", "file:prompt"]):
        ask(Path("prompt").read_text())
        ask("changed in code")
    assert [body["messages"][0]["content"] for body, _ in desk.asked] == ["old", "new", "changed in code"]


def test_a_live_file_comes_from_the_tape_before_the_fork(project, tape):
    (project / "prompt").write_text("old")
    with sp.episode(tape, mode="record") as recording:
        Path("prompt").read_text()
    (project / "prompt").write_text("new")
    with sp.episode(tape, live="file:prompt", fork_at=len(recording.tape.entries)):
        assert [Path("prompt").read_text(), Path("prompt").read_text()] == ["old", "new"]
