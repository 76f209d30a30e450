"""Recording and replay beside other tools that patch the same libraries, or trace the program."""

import asyncio
import contextlib
import http.client
import importlib.util
import json
import socket
import subprocess
import sys
import urllib.request
from unittest import mock

import httpx
import pytest
import requests
import responses
import respx

import softprobe_otel as sp
from support.programs import CLI, run


@contextlib.contextmanager
def under_respx(url):
    with respx.mock() as router:
        router.get(f"{url}/mocked").respond(text="mocked")
        router.get(f"{url}/real").pass_through()
        yield httpx.get


@contextlib.contextmanager
def under_async_respx(url):
    async def get(address):
        async with httpx.AsyncClient() as client:
            return await client.get(address)

    with under_respx(url):
        yield lambda address: asyncio.run(get(address))


@contextlib.contextmanager
def under_responses(url):
    with responses.RequestsMock() as router:
        router.get(f"{url}/mocked", body="mocked")
        router.add_passthru(f"{url}/real")
        yield requests.get


@pytest.mark.parametrize("mocking", [under_respx, under_async_respx, under_responses])
@pytest.mark.parametrize("first", ["episode", "mock"])
def test_a_mock_answers_its_own_routes_and_what_it_passes_on_is_taped(world, tape, mocking, first):
    def answers(mode):
        with contextlib.ExitStack() as stack:
            managers = {"episode": sp.episode(tape, mode=mode), "mock": mocking(world.url)}
            get = {name: stack.enter_context(managers[name]) for name in sorted(managers, key=first.__ne__)}["mock"]
            return get(f"{world.url}/mocked").text, get(f"{world.url}/real").json()

    recorded = answers("record")
    assert (recorded[0], world.requests) == ("mocked", ["GET /real"])
    with world.unreached():
        assert answers("replay") == recorded


def test_a_spy_may_call_a_patched_method_unbound(world, round_trip):
    def action():
        real = vars(http.client.HTTPConnection)["getresponse"]
        spying = mock.patch.object(http.client.HTTPConnection, "getresponse", lambda self: real(self))  # noqa: PLW0108
        with spying, urllib.request.urlopen(world.url) as response:
            return json.load(response)

    recorded, replayed = round_trip(action)
    assert recorded == replayed


def agent(url):
    return f"""
        import random, time, urllib.request
        answer = urllib.request.urlopen("{url}").read().decode()
        seen = [answer, random.random(), time.time()]
        print(seen)
    """


@pytest.mark.slow
def test_coverage_measures_a_replay_of_a_tape_made_without_it(program, world, tmp_path):
    app = program(agent(world.url))
    recorded = app.record()
    coverage = [sys.executable, "-m", "coverage"]
    with world.unreached():
        replayed = run(CLI, "replay", app.tape, "--", *coverage, "run", app.script, cwd=app.script.parent)
    assert (replayed.returncode, replayed.stdout) == (0, recorded.stdout), replayed.stderr
    report = run(*coverage, "json", "-o", "-", "--include=app.py", cwd=app.script.parent)
    assert json.loads(report.stdout)["totals"]["covered_lines"] == 4


def test_pdb_steps_through_a_replay_of_a_tape_made_without_it(program, world, tmp_path):
    app = program(agent(world.url))
    recorded = app.record()
    debugger = [sys.executable, "-m", "pdb", app.script]
    with world.unreached():
        replayed = run(CLI, "replay", app.tape, "--", *debugger, cwd=tmp_path, input="next\nnext\nnext\np seen\nquit\n")
    assert replayed.returncode == 0, replayed.stderr
    assert f"(Pdb) {recorded.stdout}" in replayed.stdout


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("debugpy"), reason="needs debugpy")
def test_an_editor_attaches_to_a_replay_through_debugpy(program, world):
    app = program(f"""
        import os, urllib.request
        seen = urllib.request.urlopen("{world.url}").status
        if os.environ.get("LOOK"):
            import debugpy
            print(debugpy.listen(("127.0.0.1", 0))[1], flush=True)
            debugpy.wait_for_client()
            debugpy.breakpoint()
        print("done")
    """)
    app.record()
    command = [CLI, "replay", app.tape, "--strict", "--", "env", "LOOK=1", sys.executable, app.script]
    with (
        world.unreached(),
        subprocess.Popen(command, stdout=subprocess.PIPE) as replay,
        socket.create_connection(("127.0.0.1", int(replay.stdout.readline())), timeout=60) as adapter,
        adapter.makefile("rb") as answers,
    ):

        def ask(name, until, **arguments):
            body = json.dumps({"seq": 1, "type": "request", "command": name, "arguments": arguments}).encode()
            adapter.sendall(b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
            while True:
                message = json.loads(answers.read(int(http.client.parse_headers(answers)["content-length"])))
                if until in (message.get("event"), message.get("command")):
                    return message.get("body")

        ask("initialize", "initialize", adapterID="test")
        ask("attach", "initialized", justMyCode=True)
        thread = ask("configurationDone", "stopped")["threadId"]
        frame = ask("stackTrace", "stackTrace", threadId=thread)["stackFrames"][0]["id"]
        seen = ask("evaluate", "evaluate", expression="seen", frameId=frame)["result"]
        ask("disconnect", "disconnect")
        assert (seen, replay.stdout.read(), replay.wait()) == ("200", b"done\n", 0)
