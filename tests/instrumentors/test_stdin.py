"""`sys.stdin`, which the launched program reads."""

import os
import subprocess

import pytest

from support.programs import tape_bytes

READER = """
    import io, json, sys, softprobe_otel as sp
    assert isinstance(sys.stdin, io.TextIOWrapper) and sys.stdin is sys.__stdin__
    first = json.loads(sys.stdin.readline())
    sp.wrap_tool_call(operation="between", fn=lambda: None)
    print(ascii([first, next(iter(sys.stdin)), sys.stdin.read(2), sys.stdin.readlines(), sys.stdin.read()]))
"""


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


def test_a_password_that_the_program_says_it_reads_there(program):
    app = program("import sys; sys.argv.append('--password-stdin'); print(sys.stdin.read())")
    assert app.record(input="Marzipan\n").returncode == 0
    assert b"Marzipan" not in tape_bytes(app.tape)
