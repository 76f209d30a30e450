"""Suites of marked tests beside the same suites under pytest-recording, and what the plugin adds to pytest's start."""

import contextlib
import functools
import json
import os
import resource
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from http.server import ThreadingHTTPServer
from pathlib import Path

from benchmarks import server
from benchmarks.harness import Row, side_by_side, wall_seconds

TESTS = 200
SUITES = (("httpx", 1), ("httpx", 20), ("openai", 3))  # the client, and the turns of each test
WORKERS = ("-pxdist", "-n2")
# It and cassetter both claim --record-mode, so no pytest starts in an environment that has the two.
PEER = "pytest-recording==0.15.0"
# Its fastest setting that notices a changed prompt. By default it reads YAML and ignores bodies.
PEERS_MARKER = "vcr(serializer='json', match_on=['method', 'uri', 'raw_body'])"
# Beside the real transport, whose making every contestant pays for.
NULL = "{{'http://': {library}.MockTransport(lambda request: {library}.Response(200, json={answer}))}}"
CLIENTS = {
    "httpx": """
import httpx

client = httpx.Client(mounts={mounts})

def ask(messages):
    return client.post("{url}/chat", json={{"messages": messages}}).json()["choices"][0]["message"]["content"]
""",
    "openai": """
import httpx2
import openai

client = openai.OpenAI(base_url="{url}", http_client=openai.DefaultHttpxClient(mounts={mounts}))

def ask(messages):
    return client.chat.completions.create(model="small", messages=messages).choices[0].message.content
""",
}
SUITE = """
import pytest
{client}
@pytest.mark.{marker}
@pytest.mark.parametrize("case", range({tests}))
def test_conversation(case):
    messages = [{{"role": "system", "content": "Follow this rule. " * 100}}]
    for turn in range({turns}):
        messages.append({{"role": "user", "content": f"Question {{turn}} of case {{case}}"}})
        messages.append({{"role": "assistant", "content": ask(messages)}})
"""


def completion() -> dict[str, object]:
    answer = json.loads(server.answer())
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": answer["text"]}}
    return {"id": answer["id"], "object": "chat.completion", "created": 1, "model": "small", "choices": [choice]}


class Model(server.Handler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        body = json.dumps(completion()).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@contextlib.contextmanager
def model_server() -> Iterator[str]:
    with ThreadingHTTPServer(("127.0.0.1", 0), Model) as live:
        threading.Thread(target=live.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{live.server_port}"
        finally:
            live.shutdown()


def pytest_in(folder: Path, *arguments: str) -> Callable[[], object]:
    variables = os.environ | {
        "OPENAI_API_KEY": "made-up-key-4f9a1c77e2",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONDONTWRITEBYTECODE": "",  # or both sides would be timed compiling
        "PYTHONPATH": str(folder.parent / "peer"),
        "TMPDIR": str(folder.parent),  # or a run would pay for clearing away what other suites have left
    }
    command = [sys.executable, "-m", "pytest", "-q", *arguments]
    return functools.partial(subprocess.run, command, cwd=folder, env=variables, capture_output=True, check=True)


def project(folder: Path, source: str) -> Path:
    folder.mkdir()
    (folder / "test_agent.py").write_text(source)
    return folder


def children_seconds(action: Callable[[], object]) -> float:
    """The CPU time of pytest and its workers."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    action()
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def recorded_suites(root: Path, client: str, turns: int) -> dict[str, Callable[[], object]]:
    """For each contestant, what replays its suite. The live side is gone by then."""
    null = NULL.format(library="httpx2" if client == "openai" else client, answer=completion())
    with model_server() as url:

        def suite(name: str, marker: str, mounts: str | None = None) -> Path:
            asking = CLIENTS[client].format(url=url, mounts=mounts)
            source = SUITE.format(client=asking, marker=marker, tests=TESTS, turns=turns)
            return project(root / f"{name}-{client}-{turns}", source)

        ours, theirs, usual = suite("ours", "softprobe"), suite("theirs", PEERS_MARKER), suite("usual", "vcr")
        pytest_in(ours, "-psoftprobe", *WORKERS, "--softprobe-mode=record")()
        for peer in (theirs, usual):
            pytest_in(peer, "-precording", *WORKERS, "--record-mode=once")()
        return {
            "ours": pytest_in(ours, "-psoftprobe", "--softprobe-mode=replay", *WORKERS),
            "theirs": pytest_in(theirs, "-precording", "--record-mode=none", *WORKERS),
            "usual": pytest_in(usual, "-precording", "--record-mode=none", *WORKERS),
            "floor": pytest_in(suite("floor", "usefixtures('pytestconfig')", null), *WORKERS),
        }


def replays(root: Path, client: str, turns: int) -> Iterator[Row]:
    contestants = recorded_suites(root, client, turns)
    work = f"replay of {TESTS} {turns}-turn {client} tests under `-n 2`"
    wall = side_by_side(contestants, wall_seconds, rounds=3)
    yield Row(f"{work}, wall time", wall["ours"], "s", "pytest-recording", wall["theirs"], 0.5)
    cpu = side_by_side(contestants, children_seconds, rounds=3)
    yield Row(f"{work}, CPU", cpu["ours"], "s", "pytest-recording", cpu["theirs"], 0.5)
    yield Row(f"{work}, CPU", cpu["ours"], "s", "the same with its defaults", cpu["usual"], 0.5)
    yield Row("that suite with no plugin, on a null transport", cpu["floor"], "s", "pytest-recording", cpu["theirs"])
    added = [cpu[name] - cpu["floor"] for name in ("ours", "theirs")]
    yield Row("what replay adds to that", added[0], "s", "pytest-recording", added[1])


def start(root: Path) -> Row:
    folder = project(root / "unmarked", "def test_nothing(): pass")
    contestants = {"without": pytest_in(folder), "with": pytest_in(folder, "-psoftprobe")}
    times = side_by_side(contestants, children_seconds, rounds=15)
    return Row("added to pytest's start, CPU", (times["with"] - times["without"]) * 1e3, "ms", most=20)


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        install = ["uv", "pip", "install", "-q", "--no-deps", "--python", sys.executable, "--target", root / "peer"]
        subprocess.run([*install, PEER], check=True)
        yield start(root)
        for client, turns in SUITES:
            yield from replays(root, client, turns)
