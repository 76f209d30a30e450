"""A token that only its later use gives away leaves the journal at once, since a killed run is never sealed."""

import base64
import binascii
import lzma
import signal
import sys
import threading

import httpx
import pytest

import softprobe_otel as sp
from support.leaks import assert_absent
from support.programs import run, tape_bytes
from support.world import token

AGENT = """
    import os, signal, sys, softprobe_otel as sp

    def ask(name, argument, answer):
        return sp.wrap_tool_call(operation=name, args=[argument], fn=lambda: answer)

    def agent():
        history = [*map(str, range(int(os.environ["SIZE"])))]
        given = ask("login", None, [*history, os.environ.get("GIVEN")])[-1]
        ask("clean", history, history)
        ask("chat", [*history, given], os.urandom(4).hex())
        print(ask("use", {"api_key": given, "auth_token": sp.get_episode_context().input}, os.urandom(4).hex()))
        print(ask("chat", [*history, given, "more"], os.urandom(4).hex()), flush=True)
        if "GIVEN" in os.environ:
            os.kill(os.getppid() if not sys.argv[1:] else os.getpid(), signal.SIGKILL)
            signal.pause()

    if sys.argv[1:]:
        with sp.episode(sys.argv[1], input=sys.argv[2]):
            agent()
    else:
        agent()
"""


@pytest.mark.parametrize(("owner", "size"), [("launcher", 3), ("episode", 3), ("episode", 3000)])
def test_a_killed_recording_holds_no_token_whose_use_came_later(owner, size, program):
    app, given, in_input = program(AGENT), token(), token()
    env = {"SIZE": size, "GIVEN": given}
    if owner == "launcher":
        recorded = app.record("--input", f'"{in_input}"', env=env)
    else:
        recorded = run(sys.executable, app.script, app.tape, in_input, cwd=app.folder, env=env | {"TMPDIR": app.folder})
    assert recorded.returncode == -signal.SIGKILL, recorded.stderr
    assert not any(secret.encode() in tape_bytes(app.tape) for secret in (given, in_input))
    app.tape = app.tape.with_name("run.tape.partial")
    assert_absent(app.tape, given)
    replayed = app.replay("--strict", env={"SIZE": size})
    assert (replayed.returncode, replayed.stdout) == (0, recorded.stdout), replayed.stderr


def test_threads_that_learn_tokens_meanwhile_lose_and_repeat_no_call(round_trip, tape):
    history, issued = [*map(str, range(2000))], []

    def issue():
        issued.append(given := token())
        return [*history, given]

    def user(number, answers):
        for turn in range(4):
            given = sp.wrap_tool_call(operation="login", args=[number, turn], fn=issue)[-1]
            answers[number, turn] = sp.wrap_tool_call(operation="use", args=[{"api_key": given}, history], fn=token)

    def agent():
        answers = {}
        threads = [threading.Thread(target=user, args=[number, answers]) for number in range(4)]
        for step in (threading.Thread.start, threading.Thread.join):
            for thread in threads:
                step(thread)
        return answers

    recorded, replayed = round_trip(agent)
    assert replayed == recorded
    assert len(sp.load_tape(tape).entries) == 2 * len(issued) == 32
    assert_absent(tape, *issued)


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (base64.b64encode, base64.b64decode),
        (lambda data: data.decode().encode("utf-16"), lambda data: data.decode("utf-16").encode()),
        (binascii.hexlify, binascii.unhexlify),
        (lzma.compress, lzma.decompress),
    ],
    ids=["base64", "utf-16", "hex", "xz"],
)
def test_an_encoded_token_that_is_used_only_later(pack, unpack, world, round_trip):
    """As a secret manager's answer is."""
    issued = token()
    world.route("/data")(lambda exchange: exchange.reply(pack(f"is {issued}.".encode())))

    def agent():
        given = unpack(httpx.get(world.url + "/data", verify=False).content).decode()[3:-1]
        return given, httpx.get(world.url + "/mark", headers={"X-Api-Key": given}, verify=False).json()["mark"]

    (_, mark), (given, replayed_mark) = round_trip(agent)
    assert replayed_mark == mark
    assert issued[2:-2] not in given
