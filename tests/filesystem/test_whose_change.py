"""Each change belongs to the call that made it, at the point where it was made."""

import contextlib
import os
import subprocess
import threading
from pathlib import Path
from subprocess import PIPE, Popen

import pytest
from hypothesis import given, settings, strategies as st

import softprobe_otel as sp
from softprobe_otel.report.file_changes import file_changes
from support.disks import fill


def changes_on(path):
    tape = sp.load_tape(path)
    return [
        (tape.entries[one.sequence - 1].operation, one.path, one.content and one.content.text)
        for one in file_changes(tape)
    ]


def say(shell, line):
    shell.stdin.write(f"{line}; echo ok\n")
    assert shell.stdout.readline() == "ok\n"


def session():
    return Popen(["sh"], stdin=PIPE, stdout=PIPE, text=True, bufsize=1)


def test_a_command_that_only_ran_beside_others_has_none_of_their_changes(on_files, tape):
    def work():
        with Popen(["sh", "-c", "read _"], stdin=PIPE):
            subprocess.run("printf first > status", shell=True, check=True)
            subprocess.run("printf second > status", shell=True, check=True)
        return Path("status").read_text()

    assert on_files(work) == "second"
    assert [(text in operation, text) for operation, _, text in changes_on(tape)] == [(True, "first"), (True, "second")]


def test_a_reader_that_ends_first_leaves_the_change_to_its_writer(folder, tape):
    folder("project", {"build.sh": "printf built > out; echo; read _"})
    build = ["sh", "build.sh"]
    with sp.episode(tape), Popen(["cat"], stdin=PIPE) as reader, Popen(build, stdin=PIPE, stdout=PIPE) as builder:
        builder.stdout.readline()
        reader.communicate()
    assert [(operation.split()[0], path) for operation, path, _ in changes_on(tape)] == [("sh", "out")]


@pytest.mark.parametrize("in_workspace", [False, True])
def test_the_command_that_began_first_and_wrote_last_wins(folder, tape, in_workspace):
    project = folder("project")
    waits = "while [ ! -e status ]; do sleep 0.01; done; sleep 0.1; printf last > status"
    for _ in ("record", "replay"):
        with sp.episode(tape, **({"workspace": project} if in_workspace else {})):
            with Popen(waits, shell=True):
                subprocess.run("printf early > status", shell=True, check=True)
            assert Path("status").read_text() == "last"


@pytest.mark.parametrize("in_workspace", [False, True])
def test_tools_that_overlap_append_each_line_once(folder, tape, tmp_path, in_workspace):
    written, ended = threading.Event(), threading.Event()

    @sp.tool
    def append(line):
        with open("notes", "a") as notes:
            notes.write(line)
        if line == "slow\n":
            written.set()
            ended.wait(10)

    project = folder("project", {"notes": ""})
    for mode in ("record", "replay"):
        with sp.episode(tape, keep_files=tmp_path / mode, **({"workspace": project} if in_workspace else {})):
            (slow := threading.Thread(target=append, args=["slow\n"])).start()
            written.wait(10)
            append("quick\n")
            ended.set()
            slow.join()
            assert Path("notes").read_text() == "slow\nquick\n"
    if not in_workspace:
        assert [text for operation, _, text in changes_on(tape) if operation == "append"] == ["slow\n", "quick\n"]


@pytest.mark.parametrize("in_workspace", [False, True])
@pytest.mark.parametrize("recording_looks", [False, True])
def test_a_long_lived_shells_changes_come_with_their_answers(folder, tape, in_workspace, recording_looks):
    def work(looks):
        seen = []
        with session() as shell:
            for line in ("printf 1 > a", "printf 2 > a", "true", "printf 3 >> a", "rm a"):
                say(shell, line)
                if looks:
                    seen.append(os.path.exists("a") and Path("a").read_text())
                if line == "printf 2 > a":
                    Path("a").write_text("own")
        return seen

    project = folder("project")
    options = {"workspace": project} if in_workspace else {}
    with sp.episode(tape, **options):
        work(recording_looks)
    with sp.episode(tape, strict=True, **options):
        assert work(looks=True) == ["1", "2", "own", "own3", False]
    assert [text for operation, _, text in changes_on(tape) if operation == "sh"] == ["1", "2", "own3", None]


@pytest.mark.parametrize("too_soon", [False, True])
def test_a_recording_says_when_a_read_in_a_workspace_raced_with_a_command(folder, tape, tmp_path, too_soon):
    script = f"while [ ! -e {tmp_path}/go ]; do sleep 0.01; done; printf changed > a; echo"
    with sp.episode(tape, workspace=folder("project", {"a": "old"})) as episode:
        command = Popen(script, shell=True, stdout=PIPE)
        assert not too_soon or Path("a").read_text() == "old"
        (tmp_path / "go").touch()
        command.communicate()
        assert Path("a").read_text() == "changed"
    assert any("a replay has the change sooner" in note for note in episode.notes) == too_soon


def test_two_sessions_that_begin_alike(on_files):
    def work():
        seen = []
        for last in ("x", "y"):
            with session() as shell:
                for line in ("echo $$ > a", f"echo {last} >> a"):
                    say(shell, line)
                    seen.append(Path("a").read_text())
        return seen

    assert len(set(on_files(work))) == 4


def test_changes_to_git_count(folder, tape):
    folder("project")
    subprocess.run("git init -q -b main", shell=True, check=True)
    with sp.episode(tape):
        subprocess.run("git checkout -q -b fix", shell=True, check=True)
    folder("empty")
    with sp.episode(tape):
        subprocess.run("git checkout -q -b fix", shell=True, check=True)
        assert Path(".git/HEAD").read_text() == "ref: refs/heads/fix\n"


@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize("secret", [False, True])
def test_a_git_object_with_a_secret_is_left_out(folder, tape, packs, secret):
    last = "SHOP_API_KEY=q7Zk2mX9vB4nL8wR3tY6\n" if secret else "nothing\n"
    folder("project", {"a": "same line\n" * 50, "b": "same line\n" * 51, "z": last})
    script = "git init -q; git add -A; git -c user.name=A -c user.email=a@example.com commit -qm a"
    with sp.episode(tape):
        subprocess.run(script + "; git gc -q" * packs, shell=True, check=True)
    blob = subprocess.check_output(["git", "hash-object", "z"], text=True).strip()
    wanted = ".pack" if packs else f"{blob[:2]}/{blob[2:]}"
    assert any(path.endswith(wanted) for _, path, _ in changes_on(tape)) != secret


STEPS = st.tuples(
    st.sampled_from(["program", "tool", "command", "shell"]),
    st.sampled_from(["write", "append", "remove", "move", "look"]),
    st.sampled_from("abc"),
)


def in_python(verb, name, text):
    with contextlib.suppress(FileNotFoundError):
        if verb in ("write", "append"):
            with open(name, verb[0]) as file:
                file.write(text)
        elif verb != "look":
            os.remove(name) if verb == "remove" else os.replace(name, "c")


@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(steps=st.lists(STEPS, min_size=3, max_size=12), in_workspace=st.booleans())
@pytest.mark.slow
def test_any_mix_of_writers_replays(tmp_path_factory, steps, in_workspace):
    def work():
        seen = []
        with session() as shell:
            for number, (who, verb, name) in enumerate([*steps, ("program", "look", "a")]):
                line = {"write": f"printf {number} > {name}", "append": f"printf {number} >> {name}"}
                line |= {"remove": f"rm -f {name}", "move": f"mv {name} c 2>&-"}
                if verb == "look":
                    seen.append({one: Path(one).read_text() for one in sorted(os.listdir())})
                elif who == "program":
                    in_python(verb, name, str(number))
                elif who == "tool":
                    sp.tool("change")(in_python)(verb, name, str(number))
                elif who == "shell":
                    say(shell, line[verb])
                else:
                    subprocess.run(line[verb], shell=True, check=False)
        return seen

    root = tmp_path_factory.mktemp("mix")
    project, results = fill(root / "project", {"a": "A", "b": "B"}), []
    for place in (project, fill(root / "empty", {})):
        with contextlib.chdir(place), sp.episode(root / "tape", **({"workspace": project} if in_workspace else {})):
            results.append(work())
    assert results[0] == results[1]
