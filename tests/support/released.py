"""The tapes that each release wrote, in tests/released/VERSION/, and how their programs are run.

`python -m support.released FOLDER`, from tests/, records them for a new release, with copies of the programs in FOLDER.
A released tape and its program are never changed.
"""

import gzip
import itertools
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from softprobe_otel.tape.work_folder import unfinished_recording
from support.evaluations import Model
from support.programs import CLI, environment, run
from support.servers import raw
from support.world import World, token

TAPES = {
    "clients.tape": "clients.py",
    "conversation.tape": "conversation.py",
    "tools.tape": "tools.py",
    "mcp.tape": "mcp_client.py",
    "commands.tape": "commands.py",
    "files.tape": "files.py",
    "readings.tape": "readings.py",
    "tasks.tape": "tasks.py",
    "unseen.tape": "unseen.py",
    "evaluation.tape": "evaluation.py",
    "evaluations-only.tape": "evaluation.py",
    "workspace.tape": "errand.py",
    "imported.tape": "lookup.py",
    "out.tape": "errand.py",
    "killed.tape.partial": "errand.py",
}
KEYS = {"SHOP_API_KEY": "Jx4Nd8Qw2Hs6Fb9Lc3Ty", "OPENAI_API_KEY": "sk-made-up-Vb7Km3Rz9Pq5", "TENANT": "acme-north"}
FIELDS = ["--ignore=json:nonce", "--ignore=header:x-run", "--redact=env:TENANT", "--redact=json:..ssn"]
CASSETTE = b"""
interactions:
- request: {method: POST, uri: 'http://model.test/chat/completions', body: '{"model": "small"}', headers: {}}
  response: {status: {code: 200, message: OK}, headers: {}, body: {string: from the cassette}}
version: 1
"""


def settings(world):
    """The world is the proxy for every host, so no tape holds its port."""
    return {"http_proxy": world.url, "OPENAI_BASE_URL": f"{world.url}/v1", "PYTHONUTF8": "1"}


def launcher(mode, tape, scratch):
    """The words that come before the options and the program."""
    if tape.name == "evaluations-only.tape":
        return [CLI, "run", "--evaluation-tape", tape]
    if tape.name == "workspace.tape":
        _write(scratch / "seed", {"notes.txt": b"seeded\n"})
        return [CLI, mode, tape, "--workspace", scratch / "seed"]
    return [CLI, mode, tape]


def _write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def program_of(tape):
    """A release's folder holds only the programs that have changed since the one before."""
    return max(path for path in tape.parents[1].glob(f"*/{TAPES[tape.name]}") if path.parent <= tape.parent)


def _serve(world):
    Model(world)
    compressed = [("Content-Type", "text/plain"), ("Content-Encoding", "gzip")]
    catalogue = b"".join(b"item %d\r\n" % number for number in range(600))
    world.routes |= {
        **dict.fromkeys(["/orders", "/scans", "/account"], lambda it: it.reply({"mark": token()})),
        "/login": lambda it: it.reply(
            {"access_token": token() * 2}, 200, [("Set-Cookie", f"sid={token()}; Max-Age=60")]
        ),
        "/moved": lambda it: it.reply("", 302, [("Location", "/orders")]),
        "/busy": lambda it: it.reply(token(), 503, [("Retry-After", "7")]),
        "/gzip": lambda it: it.reply(gzip.compress(token().encode()), 200, compressed),
        "/picture": lambda it: it.reply(b"\x89PNG\r\n\xff" + token().encode()),
        "/catalogue": lambda it: it.reply(catalogue),
        "/events": lambda it: it.stream([f"data: {token()}\n\n".encode() for _ in range(3)]),
        "/hang-up": raw(b""),
        "/cut-short": raw(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf"),
        "/chat/completions": lambda it: it.reply({"choices": [{"message": {"role": "assistant", "content": token()}}]}),
        "/mcp": _mcp,
    }


def _mcp(exchange):
    if "id" not in (request := exchange.json() if exchange.body else {}):
        return exchange.reply("", 202 if request else 405)
    result = {"contents": [{"uri": "desk://today", "text": token()}]}
    if request["method"] == "initialize":
        about = {"capabilities": {"resources": {}}, "serverInfo": {"name": "desk", "version": "1"}}
        result = about | {"protocolVersion": request["params"]["protocolVersion"]}
    return exchange.reply({"jsonrpc": "2.0", "id": request["id"], "result": result}, 200, [("Mcp-Session-Id", token())])


def _furnish(app, home):
    files = {
        "notes.txt": "café\r\n".encode(),
        "data/picture.bin": bytes(range(256)) * 20,
        "data/a.txt": token().encode(),
    }
    _write(app, files | {"agent.log": b"earlier\n", ".env": b"REGION=eu\nMAIL_PASSWORD=Gh5Tz8Wq3Ln7Xc2V\n"})
    _write(home, {"profile.txt": token().encode()})
    (app / "latest").symlink_to("data/a.txt")
    shutil.copy(Path(__file__).with_name("mcp") / "plain.py", app)
    with closing(sqlite3.connect(app / "shop.db")) as database:
        database.executescript(
            f"pragma page_size=512; create table orders (id); insert into orders values ('{token()}')"
        )


def _record(tape, script, scratch, world):
    app, home = scratch / "app", scratch / "home"
    _furnish(app, home)
    # Through a link, so that the tape names no folder of the person who records it.
    (scratch / "python").symlink_to(sys.prefix)
    program = ["--", scratch / "python/bin/python", shutil.copy(script, app)]
    env = settings(world) | KEYS | {"HOME": home, "TZ": "Asia/Tokyo"}
    if tape.suffix == ".partial":
        command = [*launcher("record", tape.with_suffix(""), scratch), *program]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, cwd=app, env=environment(**env, HOLD=1), **pipes) as child:
            printed = "".join(itertools.islice(child.stdout, 4))
            child.kill()
        unfinished_recording(tape)  # which does not wait for the watchdog
        return printed
    command = launcher("record", tape, scratch) + (FIELDS if tape.name == "conversation.tape" else [])
    if tape.name == "imported.tape":
        _write(app, {"lookup.yaml": CASSETTE})
        run(program[1], "-c", "import softprobe_otel.__main__", "import", "lookup.yaml", tape, cwd=app)
        command = launcher("replay", tape, scratch)
    if tape.name == "out.tape":
        run(CLI, "record", scratch / "first.tape", *program, cwd=app, env=env)
        command = [CLI, "replay", scratch / "first.tape", "--live", "http:shop.test", "--out", tape]
    done = run(*command, *program, cwd=app, env=env, input="yes\n")
    assert done.returncode == 0, done.stderr
    return done.stdout


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    with World() as server:
        _serve(server)
        for name in TAPES:
            if not (folder / name).exists():
                with tempfile.TemporaryDirectory(prefix="example-") as temporary:
                    output = _record(folder / name, program_of(folder / name), Path(temporary), server)
                (folder / f"{name.partition('.')[0]}.txt").write_text(output, encoding="utf-8")
