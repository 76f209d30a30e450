"""The commands that read or make a tape, and a miss, on 10,000 entries and on 100,000: CPU and peak memory."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import yaml

from benchmarks import texts
from benchmarks.growth import MOST_GROWTH
from benchmarks.harness import Row
from benchmarks.start_up import CLI

ENTRIES = 10_000
AGENT = """
import json, sys, softprobe_otel as sp
hits, count, mark = json.load(open("hits.json")), int(sys.argv[1]), sys.argv[2]
search = sp.tool("search")(lambda query, page: {"hit": hits[page % 1000] + mark * (page % 10 == 0)})
for page in range(count):
    search(hits[page % 997][:60] + mark * (mark == "miss"), page)
"""
# Each with its exit code.
COMMANDS = {
    "show": (["show", "a.tape"], 0),
    "show --json": (["show", "a.tape", "--json"], 0),
    "verify": (["verify", "a.tape"], 0),
    "seal": (["seal", "a.tape"], 0),
    "diff": (["diff", "a.tape", "b.tape"], 1),
    "view": (["view", "a.tape", "-o", "page.html"], 0),
    "import of spans": (["import", "spans", "imported.tape"], 0),
    "import of a cassette a tenth as long": (["import", "cassette.yaml", "played.tape"], 0),
    "a replay that misses at once": (["replay", "a.tape", "--", sys.executable, "-c", AGENT, "1", "miss"], 3),
}


def _run(words: list[str], code: int = 0, **variables: str) -> tuple[float, float]:
    """Seconds and megabytes. A small process stands between, since a peak starts from the size of the parent."""
    measuring = "import resource, subprocess, sys; code = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)"
    report = "print(code, *resource.getrusage(resource.RUSAGE_CHILDREN)[:3])"
    env = os.environ | variables | {"PYTHONDONTWRITEBYTECODE": ""}
    done = subprocess.run(
        [sys.executable, "-c", f"{measuring}; {report}", CLI, *words], env=env, capture_output=True, check=True
    )
    ended, user, system, kilobytes = map(float, done.stdout.split())
    assert ended == code, done.stderr
    return user + system, kilobytes / 1000


@contextlib.contextmanager
def _collector(path: Path) -> Iterator[str]:
    """Writes spans as a Collector's file exporter does."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            message = self.rfile.read(int(self.headers["Content-Length"]))
            file.write(len(message).to_bytes(4) + message)
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_: object) -> None:
            pass

    with path.open("wb") as file, HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def _interaction(number: int, hits: list[str]) -> dict[str, object]:
    headers = {"Content-Type": ["application/json"]}
    request = {"method": "POST", "uri": "https://example.test/search", "headers": headers}
    response = {"status": {"code": 200, "message": "OK"}, "headers": headers}
    return {
        "request": request | {"body": json.dumps({"query": hits[number % 997], "page": number})},
        "response": response | {"body": {"string": json.dumps(hits[number % 990 :][:3])}},
    }


def _costs(count: int, rounds: int) -> dict[str, tuple[float, float]]:
    hits = [texts.text(seed, 300) for seed in range(1000)]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("hits.json").write_text(json.dumps(hits))
        interactions = [_interaction(number, hits) for number in range(count // 10)]
        Path("cassette.yaml").write_text(yaml.dump({"interactions": interactions, "version": 1}, Dumper=yaml.CDumper))
        agent = ["--", sys.executable, "-c", AGENT, str(count)]
        _run(["record", "a.tape", *agent, "a"])
        with _collector(Path("spans")) as url:
            _run(["record", "b.tape", "--export-payloads", *agent, "b"], OTEL_EXPORTER_OTLP_ENDPOINT=url)
        return {name: min(_run(*command) for _ in range(rounds)) for name, command in COMMANDS.items()}


def rows() -> Iterator[Row]:
    usual, large = _costs(ENTRIES, rounds=3), _costs(10 * ENTRIES, rounds=1)
    for name, (seconds, megabytes) in large.items():
        work = f"{name}, {10 * ENTRIES:,} entries (memory: {megabytes:,.0f} MB)"
        yield Row(work, seconds, "s", f"ours on {ENTRIES:,}", usual[name][0], 10 * MOST_GROWTH)
