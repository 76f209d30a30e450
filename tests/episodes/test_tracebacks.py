"""A formatted traceback is the same when recording and on replay, and has none of our frames."""

import asyncio
import difflib
import functools
import io
import json
import logging
import os
import re
import shutil
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anyio
import mcp
import pytest
from hypothesis import given, settings, strategies as st

import softprobe_otel as sp
from softprobe_otel.serialization.frames import rebuild_traceback
from support import clients
from support.mcp import Log, call, session
from support.servers import refusing_url

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
OURS = re.compile(r"softprobe_otel/|softprobe_instrumentors/|/wrapt/")


def formatted(action):
    try:
        action()
    except Exception:
        return traceback.format_exc()
    pytest.fail("nothing was raised")


@pytest.fixture
def refusing():
    with refusing_url() as url:
        yield url


@pytest.fixture
def same_text(world, tape):
    """Returns the text, which is also that of a run with no episode unless `as_plain` is false."""

    def check(action, as_plain=True):
        with sp.episode(tape, mode="record"):
            recorded = formatted(action)
        with world.unreached(), sp.episode(tape, mode="replay"):
            replayed = formatted(action)
        assert not OURS.search(recorded), recorded
        assert replayed == recorded, "".join(difflib.unified_diff(recorded.splitlines(True), replayed.splitlines(True)))
        if as_plain:
            assert re.sub("0x\\w+", "", recorded) == re.sub("0x\\w+", "", formatted(action))
        return recorded

    return check


def divide(a, b):
    return 1 + a / b


def fail(how):
    if how == "group":
        raise ExceptionGroup("both", [caught(lambda: fail("cause")), caught(lambda: fail("context"))])
    if how == "code":
        exec(compile("def f():\n    return {}['key']\nf()", "<agent>", "exec"), {})
    try:
        divide(1, 0)
    except ZeroDivisionError as error:
        error.add_note("a note")
        if how == "cause":
            raise ValueError("bad") from error
        if how == "none":
            raise KeyError("bad") from None
        raise RuntimeError(error if how == "argument" else "bad")  # noqa: B904


def caught(action):
    try:
        action()
    except Exception as error:
        return error


plain_tool = sp.tool(fail)


@sp.tool
async def async_tool(how):
    await asyncio.sleep(60 if how == "slow" else 0)
    fail(how)


@sp.tool
def generator_tool(how):
    yield 1
    fail(how)


@sp.tool
async def async_generator_tool(how):
    yield 1
    fail(how)


async def drain(how):
    return [item async for item in async_generator_tool(how)]


def in_pool(how):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(plain_tool, how).result()


def while_handling(how):
    try:
        int("x")
    except ValueError:
        plain_tool(how)


SHAPES = {
    "plain": plain_tool,
    "wrapped": lambda how: sp.wrap_tool_call(operation="fail", fn=lambda: fail(how)),
    "async": lambda how: asyncio.run(async_tool(how)),
    "generator": lambda how: list(generator_tool(how)),
    "async generator": lambda how: asyncio.run(drain(how)),
    "pool": in_pool,
    "while handling": while_handling,
}


@pytest.mark.parametrize("how", ["cause", "context", "argument", "none", "group", "code"])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_tool(same_text, shape, how):
    assert ", in fail\n" in same_text(
        lambda: SHAPES[shape](how), as_plain=shape != "pool"
    )  # a future may be done already


def test_a_tool_that_times_out(same_text):
    assert ", in async_tool\n" in same_text(
        lambda: asyncio.run(asyncio.wait_for(async_tool("slow"), 0.02)), as_plain=False
    )


def test_each_way_to_format(tape):
    def texts():
        error, log = caught(lambda: open(tape.with_name("absent"), "rb")), io.StringIO()  # noqa: SIM115
        walked = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
        listed = traceback.format_tb(error.__traceback__)
        logging.StreamHandler(log).emit(logging.makeLogRecord({"exc_info": (type(error), error, error.__traceback__)}))
        return walked, listed, log.getvalue(), traceback.format_exception(error)

    plain, hooks = texts(), (sys.excepthook, threading.excepthook, traceback.walk_tb, traceback.extract_tb.__code__)
    for _ in "record", "replay":
        with sp.episode(tape):
            assert texts() == plain
    assert hooks == (sys.excepthook, threading.excepthook, traceback.walk_tb, traceback.extract_tb.__code__)


@pytest.mark.parametrize("failure", ["refused", "hung up", "cut off", slow("silent"), slow("stalled")])
@pytest.mark.parametrize("kind", clients.ALL)
def test_an_http_client(same_text, world, refusing, kind, failure):
    over = threading.Event()

    @world.route("/")
    def answer(exchange):
        exchange.close_connection = True
        if failure in ("cut off", "stalled"):
            exchange.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n9\r\nabc")
        if failure in ("silent", "stalled"):
            over.wait(10)

    url = refusing if failure == "refused" else world.url + "/"
    ask = clients.Ask("GET", url, {}, None, None, 0.1 if failure in ("silent", "stalled") else 30)

    def fetch():
        with kind() as client:
            client.exchange(ask, clients.Seen(), None, len)

    try:
        same_text(fetch, as_plain=False)
    finally:
        over.set()


async def spawn(*words):
    await asyncio.create_subprocess_exec(*words)


COMMANDS = {
    "absent": lambda: subprocess.run(["no-such-program"], check=False),
    "no folder": lambda: subprocess.run(["true"], cwd="/no/such/folder", check=False),
    "exit code": lambda: subprocess.check_output(["false"]),
    "timeout": lambda: subprocess.run(["sleep", "9"], timeout=0.05, check=False),
    "timeout with pipes": lambda: subprocess.run(["sleep", "9"], timeout=0.05, capture_output=True, check=False),
    "async": lambda: asyncio.run(spawn("no-such-program")),
}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command(same_text, command):
    same_text(COMMANDS[command], as_plain=False)


FILES = {
    "read": lambda folder: (folder / "absent").read_text(),
    "write": lambda folder: (folder / "absent" / "file").write_text("x"),
    "folder": Path.read_bytes,
    "list": lambda folder: os.listdir(folder / "absent"),
    "stat": lambda folder: (folder / "absent").stat(),
    "remove": lambda folder: shutil.rmtree(folder / "absent"),
    "exists": Path.mkdir,
    "copy": lambda folder: shutil.copy(folder / "absent", folder / "other"),
    "rename": lambda folder: os.rename(folder / "absent", folder / "other"),
}


@pytest.mark.parametrize("action", FILES)
def test_a_file(same_text, tmp_path, action):
    (folder := tmp_path / "data").mkdir()
    same_text(lambda: FILES[action](folder))


@pytest.mark.parametrize("failure", ["no server", "refused", "error", slow("timeout"), slow("crash")])
def test_mcp(same_text, tmp_path, refusing, failure):
    servers = {"no server": mcp.StdioServerParameters(command="no-such-server"), "refused": refusing + "/mcp"}
    server = servers.get(failure) or Log(tmp_path / "log").plain()

    async def agent():
        async with session(server) as client:
            await call(client, {"error": "refuse", "timeout": "hang", "crash": "die"}[failure], timeout=0.2)

    same_text(lambda: anyio.run(agent), as_plain=False)


@settings(max_examples=50)
@given(st.integers(1, 10**6), st.integers(0, 300), st.integers(0, 300), st.integers(0, 300), st.integers(1, 10**6))
def test_a_frame_keeps_its_position(line, more_lines, column, width, first_line):
    position = [line, line + more_lines, column, column + width]
    [frame] = traceback.extract_tb(rebuild_traceback([["<code>", "f", first_line, *position]]))
    assert [frame.lineno, frame.end_lineno, frame.colno, frame.end_colno] == position


def test_a_tape_cannot_have_a_line_of_any_file_shown(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "key").write_text("private")
    for name in (str(tmp_path / "key"), "key", "cwd:key", "module:../key"):
        assert "private" not in "".join(traceback.format_tb(rebuild_traceback([[name, "f", 1, 1, 1, 0, 1]])))


def test_a_librarys_frames_keep_the_path_that_they_had(tape):
    def action():
        sp.wrap_tool_call(operation="parse", fn=lambda: json.loads("x"))

    texts = []
    for mode in "record", "replay":
        with sp.episode(tape, mode=mode):
            texts.append(formatted(action))
        elsewhere = sp.load_tape(tape)
        for frame in (frame for frames in elsewhere.setup.tracebacks.values() for frame in frames):
            frame[7:] = [path.replace(os.path.dirname(os.__file__), "/other/python") for path in frame[7:]]
        sp.save_tape(tape, elsewhere)
    assert texts[1] == texts[0].replace(os.path.dirname(os.__file__), "/other/python") != texts[0]


@pytest.mark.slow
def test_in_another_folder_with_a_module_that_only_the_tool_imports(program, world):
    app = program(f"""
        import traceback, urllib.request, softprobe_otel as sp

        @sp.tool
        def parse():
            import fractions, helper
            helper.parse(fractions)

        try:
            parse()
        except ValueError:
            print(urllib.request.urlopen({world.url!r}, traceback.format_exc().encode()).read())
        """)
    app.script.with_name("helper.py").write_text("def parse(fractions):\n    fractions.Fraction('x')\n")
    assert b"fractions.Fraction('x')" in app.record().stdout.encode().replace(b"\\", b"")
    app.script = shutil.move(app.script.parent, app.folder / "moved") / "app.py"
    with world.unreached():
        assert app.replay().returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("how", ["fetch()", "threading.Thread(target=fetch).start()", "with sp.episode(tape): fetch()"])
def test_an_uncaught_miss_shows_the_programs_frames_and_is_explained_once(program, how):
    app = program("pass")
    app.record()
    app.write(f"""
        import threading, softprobe_otel as sp

        def fetch():
            sp.wrap_tool_call(operation="fetch", fn=int)

        with sp.episode(tape := sp.empty_tape()): pass
        {how}
        """)
    printed = app.replay().stderr
    assert (printed.count(", in fetch\n"), printed.count("reason: never recorded")) == (1, 1), printed
    assert not OURS.search(printed)
    assert "contextlib" not in printed
