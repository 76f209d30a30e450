"""A run with no tape, exported through an independent receiver, imported, and replayed."""

import concurrent.futures
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import httpx
import pytest

import softprobe_otel as sp
from support.collectors import free_ports, length_prefixed, rotel, wait_until_listening
from support.mcp import HERE as MCP_SERVERS
from support.programs import CLI, environment, run
from support.world import token

EXAMPLE = Path(__file__).parents[2] / "examples" / "fastapi_service"
KEY = "planted-key-8f3a1c77"
AGENT = """
    import asyncio, hashlib, multiprocessing, os, random, subprocess, sys, time, uuid
    import httpx, mcp, softprobe_otel as sp

    @sp.tool
    def draw(name):
        return name + os.urandom(8).hex()

    async def ask_server():
        server = mcp.StdioServerParameters(command=sys.executable, args=["-S", os.environ["SERVER"], os.environ["LOG"]])
        async with mcp.stdio_client(server) as streams, mcp.ClientSession(*streams[:2]) as session:
            await session.initialize()
            return (await session.call_tool("echo", {"say": "hello"})).content[0].text

    url = os.environ["URL"]
    print(sp.get_episode_context().input, draw("tool"))
    worker = multiprocessing.get_context("fork").Process(target=lambda: print(draw("worker"), flush=True))
    sys.stdout.flush(), worker.start(), worker.join()
    with httpx.Client(headers={"Authorization": "Bearer " + os.environ["SHOP_API_KEY"]}, verify=False) as client:
        with client.stream("GET", url + "/stream") as response:
            print(list(response.iter_raw()))
        print(hashlib.sha256(client.get(url + "/binary").content).hexdigest())
    print(asyncio.run(ask_server()))
    print(subprocess.run("od -An -N8 -tx8 /dev/urandom; exit 4", shell=True, capture_output=True))
    subprocess.run("od -An -N8 -tx8 /dev/urandom > made.txt", shell=True)
    print([open(name, encoding="utf-8").read() for name in ("notes.txt", "made.txt")])
    print(time.time(), random.random(), uuid.uuid4(), input("name? "))
"""


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_every_kind_of_call_comes_back(program, world, sink, tmp_path, protocol):
    world.route("/stream")(lambda exchange: exchange.stream([f"data: {token()} é\n\n".encode() for _ in range(3)]))
    world.route("/binary")(lambda exchange: exchange.reply(os.urandom(10_000_000)))
    app, production, log = program(AGENT), tmp_path / "production", tmp_path / "mcp.log"
    production.mkdir()
    (production / "notes.txt").write_text(token(), encoding="utf-8")
    env = {"URL": world.url, "SERVER": MCP_SERVERS / "plain.py", "LOG": log}
    command = [CLI, "run", "--export-payloads", "--input", '{"task": 7}', "--", sys.executable, app.script]
    with rotel(sink) as through:
        live = run(*command, cwd=production, env=env | through[protocol] | {"SHOP_API_KEY": KEY}, input="Ann\n")
        assert live.returncode == 0, live.stderr
        sink.wait_for(sink.has_whole_tape)
    assert sorted(os.listdir(production)) == ["made.txt", "notes.txt"]
    assert KEY.encode() not in sink.everything()

    source = tmp_path / "spans"
    source.write_bytes(length_prefixed(sink.messages)) if protocol == "grpc" else sink.write(source)
    imported = run(CLI, "import", source, app.tape, cwd=tmp_path)
    assert (imported.returncode, imported.stderr) == (0, "")
    shutil.rmtree(production)
    log.unlink()
    with world.unreached():
        replayed = app.replay("--strict", env=env, input="")
    assert (replayed.returncode, replayed.stdout) == (0, live.stdout), replayed.stderr
    assert not log.exists()

    (episode,) = sink.named("episode")
    shown = {"TOOL_CALL", "HTTP_CLIENT", "MCP_CALL", "CHILD_PROCESS", "FILESYSTEM", "USER_TURN"}
    assert {entry.category for entry in sp.load_tape(app.tape).entries} == {*shown, "CLOCK", "RANDOM"}
    assert {span.attributes["softprobe.dependency.category"] for span in sink.spans(provider="recorded")} == shown
    assert {span.trace for span in sink.spans()} == {episode.trace}
    assert len(sink.named("execute_tool draw")) == 2
    (tool,), (shell, _) = sink.named("tools/call echo"), sink.spans(category="CHILD_PROCESS")
    assert (tool.attributes["mcp.method.name"], tool.attributes["gen_ai.tool.name"]) == ("tools/call", "echo")
    assert (shell.attributes["process.exit.code"], shell.failed) == (4, True)


def test_a_killed_program_is_still_exported(program, sink, tmp_path):
    app = program("""
        import os, softprobe_otel as sp
        print(sp.wrap_tool_call(operation="draw", args=[], fn=lambda: os.urandom(8).hex()), flush=True)
        os.kill(os.getpid(), 9)
    """)
    live = run(CLI, "run", "--export-payloads", "--", sys.executable, app.script, cwd=tmp_path, env=sink.env)
    assert [span.attributes["error.type"] for span in sink.named("episode")] == ["signal 9"]
    assert run(CLI, "import", sink.write(tmp_path / "spans"), app.tape, cwd=tmp_path).returncode == 0
    assert app.replay().stdout == live.stdout != ""


@pytest.mark.slow
def test_the_request_that_failed_in_the_fastapi_example_fails_again(world, sink, tmp_path):
    orders = range(8, 20)
    all_in_flight = threading.Barrier(len(orders))
    for number in orders:
        order = {"total": 10 * number} | ({} if number == 13 else {"days_since_delivery": 3 * number})
        world.route(f"/orders/{number}")(lambda exchange, order=order: (all_in_flight.wait(60), exchange.reply(order)))
    (port,) = free_ports(1)
    env = environment(**sink.env, SHOP_URL=world.url, SHOP_API_KEY=KEY, PYTHONDONTWRITEBYTECODE=1)
    command = [sys.executable, "-m", "uvicorn", "service:app", "--port", str(port), "--log-level", "error"]
    with subprocess.Popen(command, cwd=EXAMPLE, env=env) as server, httpx.Client(verify=False, timeout=90) as client:
        try:
            wait_until_listening(port, server)
            with concurrent.futures.ThreadPoolExecutor(len(orders)) as pool:
                url = f"http://127.0.0.1:{port}/refunds"
                answers = list(pool.map(lambda number: client.post(url, json={"order": number}), orders))
        finally:
            server.terminate()
    (failure,) = [answer.json() for answer in answers if answer.status_code == 500]
    assert failure["error"] == "KeyError('days_since_delivery')"
    assert KEY.encode() not in sink.everything()

    source, tape = sink.write(tmp_path / "spans.jsonl"), tmp_path / "failed.tape"
    listing = run(CLI, "import", source, tape, cwd=tmp_path)
    assert (listing.returncode, listing.stderr.count("refund-")) == (2, len(orders))
    assert [line.split()[0] for line in listing.stderr.splitlines() if "failed (KeyError)" in line] == [
        failure["episode"]
    ]
    assert run(CLI, "import", source, tape, "--episode", failure["episode"], cwd=tmp_path).returncode == 0
    calls = [entry.operation for entry in sp.load_tape(tape).entries if entry.category == "HTTP_CLIENT"]
    assert calls == [f"GET {world.url}/orders/13"]
    with world.unreached():
        env = {"SHOP_URL": world.url, "PYTHONDONTWRITEBYTECODE": 1}
        replayed = run(sys.executable, EXAMPLE / "replay.py", tape, cwd=tmp_path / "laptop", env=env)
    assert replayed.stderr.splitlines()[-1] == "KeyError: 'days_since_delivery'"


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_pools_calls_are_in_the_episode_that_gave_them(program, sink, tmp_path, method):
    app = program(f"""
        import concurrent.futures, multiprocessing, os, sys, softprobe_otel as sp
        def draw(name):
            return sp.wrap_fs(operation="read", path=name, fn=lambda: os.urandom(8).hex())
        if __name__ == "__main__":
            with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("{method}")) as pool:
                for name in sys.argv[2:]:
                    with sp.episode(sys.argv[1] or None, export_payloads=True, episode_id=name):
                        print(pool.submit(draw, name).result())
    """)
    live = run(sys.executable, app.script, "", "first", "second", cwd=tmp_path, env=sink.env)
    assert (live.returncode, live.stderr) == (0, ""), live.stderr
    spans = [span.attributes for span in sink.spans(category="FILESYSTEM")]
    assert [(span["softprobe.episode.id"], span["file.path"]) for span in spans] == [("first",) * 2, ("second",) * 2]
    run(CLI, "import", sink.write(tmp_path / "spans"), app.tape, "--episode", "second", cwd=tmp_path)
    assert run(sys.executable, app.script, app.tape, "second", cwd=tmp_path).stdout.split() == live.stdout.split()[1:]
