import getpass
import io
import subprocess
from getpass import getpass as early_getpass

import httpx
import pytest

import softprobe_otel as sp
from support.programs import tape_bytes

pytestmark = pytest.mark.interpreter

early_input = input


class Untouchable(io.StringIO):
    def readline(self, *_):
        raise AssertionError("the replay asked a person")


class Interrupted(io.StringIO):
    def readline(self, *_):
        raise KeyboardInterrupt


@pytest.mark.slow
def test_a_dialogue_replays_with_its_prompts_and_its_end(program):
    app = program("""
        try:
            while True:
                print("you said", ascii(input("> ")))
        except EOFError:
            print("bye")
    """)
    recorded = app.record(input="héllo\n\nyes\nyes\n", encoding="utf-8")
    replayed = app.replay("--strict", stdin=subprocess.DEVNULL)
    assert replayed.stdout == recorded.stdout
    assert recorded.stdout.startswith("> you said 'h\\xe9llo'\n> you said ''\n")
    assert recorded.stdout.endswith("> bye\n")
    assert "5 USER_TURN" in replayed.stderr


def test_another_question_is_a_miss(tape, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("y\n"))
    with sp.episode(tape):
        early_input("List the files? ")
    monkeypatch.setattr("sys.stdin", Untouchable())
    with sp.episode(tape):
        assert early_input("List the files? ") == "y"
    with pytest.raises(sp.ReplayMissError, match="Delete the files"), sp.episode(tape):
        early_input("Delete the files? ")


def test_control_c_at_a_prompt_replays(tape, monkeypatch):
    for stdin in (Interrupted(), Untouchable()):
        monkeypatch.setattr("sys.stdin", stdin)
        with sp.episode(tape), pytest.raises(KeyboardInterrupt):
            input()


@pytest.mark.parametrize(
    ("prompt", "answer", "hidden"),
    [
        ("Password for zoe: ", "Marzipan", True),
        ("Enter your API key (from the console): ", "made-up-4f9c2a7b", True),
        ("Show the password (y/n): ", "yes", False),
        ("Length of the password: ", "Twenty", False),
        ("Token: ", "Marzipan", False),
        ("Forgot your password? Name your pet: ", "Marzipan", False),
    ],
)
def test_input_hides_an_answer_if_it_asked_for_a_credential(prompt, answer, hidden, tape, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(answer + "\n"))
    with sp.episode(tape):
        assert input(prompt) == answer
    assert (answer.encode() not in tape_bytes(tape)) is hidden
    with sp.episode(tape):
        assert input(prompt) == ("__secret_issued_password_1__" if hidden else answer)


def test_a_tool_owns_its_question(tape, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("sure\n"))
    with sp.episode(tape) as episode:
        assert sp.wrap_tool_call(operation="ask", args=[], fn=input) == "sure"
    assert [entry.category for entry in episode.tape.entries] == ["TOOL_CALL"]


def test_the_debugger_still_listens(program):
    app = program("""
        import os
        if os.environ.get("LOOK"):
            breakpoint()
        print("done")
    """)
    app.record()
    replayed = app.replay(env={"LOOK": 1}, input="p 6 * 7\nc\n")
    assert replayed.returncode == 0, replayed.stderr
    assert "42" in replayed.stdout


@pytest.mark.filterwarnings("ignore::getpass.GetPassWarning")
@pytest.mark.parametrize("password", ["marmalade", 'pa55 "w0rd"/', "x7q9"])
def test_a_password_is_not_taped_and_not_needed(world, tape, monkeypatch, password):
    def log_in():
        typed = early_getpass("Key: ")
        httpx.post(world.url, json={"note": f"open with {typed}"}, auth=("ada", typed))
        return typed

    monkeypatch.setattr(getpass, "os", type("NoTerminal", (), {"__getattr__": no_terminal})())
    monkeypatch.setattr("sys.stdin", io.StringIO(password + "\n"))
    with sp.episode(tape):
        assert log_in() == password
    assert password[:4].encode() not in tape_bytes(tape)
    monkeypatch.setattr("sys.stdin", Untouchable())
    with world.unreached(), sp.episode(tape, strict=True):
        assert log_in().startswith("__secret_")


def no_terminal(*_):
    raise OSError
