"""`sys.stdin`, which the launched program reads."""

import os
import pickle
import shlex
import subprocess
import sys

import pytest

from support.programs import CLI, run, tape_bytes

READER = """
    import io, json, sys, softprobe_otel as sp
    assert type(sys.stdin) is io.TextIOWrapper and type(sys.stdin.buffer) is io.BufferedReader
    assert sys.stdin is sys.__stdin__
    first = json.loads(sys.stdin.readline())
    sp.wrap_tool_call(operation="between", fn=lambda: None)
    print(ascii([first, next(iter(sys.stdin)), sys.stdin.read(2), sys.stdin.readlines(), sys.stdin.read()]))
"""


@pytest.mark.slow
def test_a_replay_gets_the_recorded_input_unless_it_is_given_another(program):
    app = program(READER)
    recorded = app.record(input="[1]\nhéllo\nabc\nd", encoding="utf-8")
    assert recorded.stdout == "[[1], 'h\\xe9llo\\n', 'ab', ['c\\n', 'd'], '']\n", recorded.stderr
    primary, terminal = os.openpty()
    with open(primary), open(terminal):
        for nothing in ({"stdin": subprocess.DEVNULL}, {"input": ""}, {"stdin": terminal}):
            replayed = app.replay("--strict", **nothing)
            assert (replayed.returncode, replayed.stdout) == (0, recorded.stdout), replayed.stderr
    assert app.replay("--strict", input="2\nother\n").stdout == "[2, 'other\\n', '', [], '']\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    "source",
    [
        "print(input(), sys.stdin.readline(), input(), list(sys.stdin))",
        "import click; print(click.open_file('-').read())",
        "print(list(io.TextIOWrapper(sys.stdin.buffer)))",
    ],
)
def test_beside_input_and_through_the_buffer(source, program):
    app = program(f"import io, sys; {source}")
    recorded = app.record(input="a\nb\nc\nd\n")
    for given in ("a\nb\nc\nd\n", ""):
        assert app.replay("--strict", input=given).stdout == recorded.stdout != ""


@pytest.mark.interpreter
def test_a_stream_that_was_bound_before_the_episode_and_other_files_beside_it(tmp_path):
    source = """if True:
        import io, sys, softprobe_otel as sp
        lines, before = sys.stdin, dict(vars(sys.stdin))
        with sp.episode(sys.argv[1]):
            other = io.TextIOWrapper(io.BufferedReader(io.BytesIO(b"one\\ntwo")))
            print(list(lines), io.TextIOWrapper.__next__(other), list(other))
        assert vars(sys.stdin) == before
    """
    command = [sys.executable, "-c", source, tmp_path / "run.tape"]
    printed = [subprocess.check_output(command, input=given, text=True) for given in ("a b\nc\n", "")]
    assert printed == ["['a b\\n', 'c\\n'] one\n ['two']\n"] * 2


def test_a_password_that_the_program_says_it_reads_there(program):
    app = program("import sys; sys.argv.append('--password-stdin'); print(sys.stdin.read())")
    assert app.record(input="Marzipan\n").returncode == 0
    assert b"Marzipan" not in tape_bytes(app.tape)


@pytest.mark.slow
def test_a_lone_word_that_may_be_a_key_stays_off_the_tape_and_is_asked_for_again(program):
    app = program("import sys, zlib; print(zlib.crc32(sys.stdin.buffer.readline()))")
    recorded = app.record(input="madeUp-81hhTT0a\n")
    assert b"81hhTT0a" not in tape_bytes(app.tape)
    again = app.replay("--strict", input="madeUp-81hhTT0a\n")
    assert (again.returncode, again.stdout) == (0, recorded.stdout), again.stderr
    without = app.replay(input="")
    assert (without.returncode, without.stdout) == (3, "")
    assert "give the replay that input" in without.stderr


def test_it_passes_for_the_real_stream_and_every_way_to_read_is_taped(program):
    source = """
        import collections.abc, pickle, sys, unittest.mock
        for stream in (sys.stdin, sys.stdin.buffer):
            print(repr(stream), isinstance(stream, collections.abc.Sized), hasattr(stream, "__getitem__"))
        with unittest.mock.patch("sys.stdin.isatty", lambda: "patched"):
            print(sys.stdin.isatty())
        print(sys.stdin.isatty(), sys.stdin.buffer.peek(1)[:1], len(pickle.load(sys.stdin.buffer)))
    """
    app = program(source)
    given = {"input": pickle.dumps(bytes(200_000)).decode("latin-1"), "encoding": "latin-1"}
    plain = subprocess.run([sys.executable, app.script], capture_output=True, check=True, **given)
    assert app.record(**given).stdout == plain.stdout
    assert app.replay("--strict", input="").stdout == plain.stdout


@pytest.mark.slow
def test_a_pipe_between_the_runs_own_processes_is_left_alone(program):
    app = program("import sys; print(repr(sys.stdin.read()))")
    python = shlex.join([sys.executable, str(app.script)])
    line = f"true | {python}; echo some words | {python}; {python}"
    recorded = run(CLI, "record", app.tape, "--", "sh", "-c", line, cwd=app.folder, input="from outside")
    replayed = run(CLI, "replay", app.tape, "--strict", "--", "sh", "-c", line, cwd=app.folder, input="")
    assert replayed.stdout == recorded.stdout == "''\n'some words\\n'\n'from outside'\n"
