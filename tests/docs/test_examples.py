"""Every Python or shell block of the manual runs here, unless one of two lists says why not."""

import json
import re
import shutil
import sys
import tomllib

import pytest
import vcr

import softprobe_otel as sp
from support.collectors import Sink
from support.evaluations import Model
from support.manual import AGENT, KEY, PAGES, ROOT, RUNNABLE, Reader, blocks_of, examples_of, steps_of
from support.mcp import HERE as MCP_SERVERS

NOT_RUN = {
    r"curl .*/uv/install\.sh": "installs uv from the internet",
    r"uv add |pip install ": "installs packages; .ci/run installs the wheel",
    r"uv run pytest +#": "is this suite",
    r"uv run softprobe-otel demo": "tests/cli/test_commands.py runs the demo",
    r".* -- (tox|uv run pytest) ": "needs a project's environment; tests/launch/test_runners.py runs tox and xdist",
    r".* (--ray|--group ray) ": "needs Ray; tests/batch/test_ray.py runs it",
    r".*python -m benchmarks": "takes minutes, and checks nothing",
}
# The pages and languages whose blocks another test runs, as `examples_of` makes sure.
RUN_ELSEWHERE = {
    found
    for test in (ROOT / "tests").rglob("test_*.py")
    for found in re.findall(r'(?m)^ +with examples_of\("(.+?)", "(\w+)"\)', test.read_text(encoding="utf-8"))
}
SCENES = {}


def steps_to_run(page):
    return [
        (kind, step)
        for language, text in blocks_of(page)
        if language in RUNNABLE and (page, language) not in RUN_ELSEWHERE
        for kind, step in steps_of(language, text)
        if kind == "python" or not any(re.match(pattern, step) for pattern in NOT_RUN)
    ]


def scene(page):
    """What a page takes for granted. A scene may take some steps itself; the reader takes the rest."""
    return lambda prepare: SCENES.setdefault(page, prepare)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if steps_to_run(page)])
def test_the_examples_run(page, tmp_path, world):
    reader = Reader(steps_to_run(page), tmp_path / "project", world)
    SCENES.get(page, Reader.finish)(reader)
    reader.finish()


def test_a_test_that_leaves_out_a_block_of_its_page_fails(tmp_path):
    (page := tmp_path / "page.md").write_text("```python\nfirst = 1\n```\n\n```python\nsecond = 2\n```\n")
    with pytest.raises(AssertionError, match=r"not run: \['second = 2"), examples_of(page, "python") as blocks:
        exec(blocks[0], {})


def test_every_other_block_is_data_or_output():
    parsers = {"toml": tomllib.loads, "json": json.loads, "text": str}
    for page in PAGES:
        for language, text in blocks_of(page):
            if language not in RUNNABLE:
                assert language in parsers, f"{page} has a block in {language!r}, which nothing runs"
                parsers[language](text)


@scene("architecture.md")
def an_instrumentor_of_ones_own(reader):
    (entry_point,) = (text for language, text in blocks_of("architecture.md") if language == "toml")
    ((group, points),) = tomllib.loads(entry_point)["project"]["entry-points"].items()
    reader.write("my_package.py", reader.take())
    reader.write("my_package-1.dist-info/METADATA", "Name: my-package\nVersion: 1\n")
    reader.write("my_package-1.dist-info/entry_points.txt", f"[{group}]\nweather = {points['weather']}\n")
    reader.write("weather.py", "import os\ndef forecast(city): return {'Oslo': {'sky': os.urandom(8).hex()}}[city]")
    printed = reader.python("""
        import softprobe_otel as sp, weather

        for mode in ("record", "replay"):
            with sp.episode("weather.tape", mode=mode, instrument=["weather"]):
                try:
                    print(weather.forecast("Oslo"), end=" ")
                    weather.forecast("Atlantis")
                except KeyError as error:
                    print(repr(error))
    """)
    recorded, replayed = printed.stdout.splitlines()
    assert recorded == replayed
    assert replayed.endswith("KeyError('Atlantis')")


@scene("batches.md")
def a_tape_with_a_task(reader):
    replay, swap, reads_task = reader.take(), reader.take(), reader.take()
    reader.write("agent.py", f"{reads_task}assert task == 7\n{(reader.folder / 'agent.py').read_text()}")
    reader.type("softprobe-otel record tapes/refund.tape --input 7 -- python agent.py")
    with reader.world.unreached():
        assert "1 passed" in reader.type(replay).stdout
    reader.type(swap)
    assert json.loads((reader.folder / "results.jsonl").read_text())["live"] == 1
    assert (reader.folder / "swapped" / "refund.tape").exists()


@scene("commands.md")
def an_agent_that_runs_a_command(reader):
    reader.write(
        "agent.py",
        """
        import subprocess

        print(subprocess.check_output("echo $$; : --since=today", shell=True, env={"BUILD_ID": "1"}))
        """,
    )
    recorded = reader.type("softprobe-otel record run.tape -- python agent.py").stdout
    source = (reader.folder / "agent.py").read_text()
    for old, new in (('"1"', '"2"'), ("today", "yesterday")):
        reader.write("agent.py", source.replace(old, new))
        assert reader.next().stdout == recorded
    reader.write("agent.py", source + "subprocess.run(['notify-send', 'done'], check=True)")


@scene("live-rules.md")
def a_tape_to_swap_the_model_on(reader):
    reader.type("softprobe-otel record run.tape -- python agent.py")


@scene("native-code.md")
def a_store_that_a_fresh_clone_lacks(reader):
    reads_natively = """
    import ctypes

    libc, rows = ctypes.CDLL(None), ctypes.create_string_buffer(99)
    libc.read(libc.open(b"chroma_db/rows", 0), rows, 98)
    print(rows.value)
    """
    for folder in (".", "../fresh-clone"):
        reader.write(f"{folder}/agent.py", AGENT + reads_natively)
    reader.write("chroma_db/rows", "stored rows")
    record, _, replay = (reader.type(reader.take()) for _ in range(3))
    assert "stored rows" in record.stdout
    assert "stored rows" in replay.stdout


@scene("editing.md")
def a_tape_and_an_editor(reader):
    reader.write("agent.py", AGENT + "    post('/fourth', {}), post('/fifth', {})")
    reader.type("softprobe-otel record run.tape -- python agent.py")
    reader.write("editor.py", "import pathlib, sys; pathlib.Path(sys.argv[1]).write_text('edited')")
    reader.env["EDITOR"] = "python editor.py"
    reader.finish()
    third, _, fifth = (entry.response for entry in sp.load_tape(reader.folder / "run.tape").entries[2:])
    assert (json.loads(bytes(third.head))["status"], fifth.body.text) == (500, "edited")
    assert "overloaded" in third.body.text


@scene("evaluations.md")
def a_model_that_evaluates(reader):
    model = Model(reader.world)
    reader.env |= model.addresses
    shutil.copy(ROOT / "examples" / "decision-probes" / "request.json", reader.folder)
    reader.write("agent.py", next(text for language, text in blocks_of("evaluations.md") if language == "python"))
    assert json.loads(reader.next().stdout)["outcome"]["kind"] == "answered"
    reader.next()
    assert len(sp.load_tape(reader.folder / "probes.tape").entries) == 1


@scene("files.md")
def a_fresh_clone(reader):
    writes = """
    os.makedirs("reports", exist_ok=True)
    for name in ("agent.log", "reports/today.md"):
        with open(name, "a") as file:
            file.write("done")
    """
    for name in ("agent.py", "../fresh-clone/agent.py"):
        reader.write(name, AGENT + writes)
    reader.finish()
    clone = reader.folder.parent / "fresh-clone"
    assert sorted(path.name for path in clone.iterdir()) == ["agent.py", "kept"]
    assert (clone / "kept" / "reports" / "today.md").read_text() == "done"


@scene("mcp.md")
def an_agent_with_a_server(reader):
    log = reader.folder.parent / "server.log"
    arguments = ["-S", str(MCP_SERVERS / "plain.py"), str(log)]
    reader.write(
        "agent.py",
        f"""
        import anyio, mcp

        async def main():
            server = mcp.StdioServerParameters(command={sys.executable!r}, args={arguments!r})
            async with mcp.stdio_client(server) as streams, mcp.ClientSession(*streams) as session:
                await session.initialize()
                for tool in ("echo", "search"):
                    print((await session.call_tool(tool, {{}})).content[0].text)

        anyio.run(main)
        """,
    )
    recorded, replayed, mixed = (reader.next().stdout.splitlines() for _ in range(3))
    assert replayed == recorded
    assert [old == new for old, new in zip(recorded, mixed, strict=True)] == [True, False]


@scene("moving-from-vcrpy.md")
def cassettes(reader):
    with vcr.use_cassette(reader.folder / "cassette.yaml"), pytest.MonkeyPatch.context() as patch:
        for name, value in reader.env.items():
            patch.setenv(name, value)
        exec((reader.folder / "agent.py").read_text(), {})
    reader.write("tests/cassettes/test_shop/test_refund.yaml", (reader.folder / "cassette.yaml").read_text())
    reader.finish()
    assert KEY not in (reader.folder / "tests/tapes/test_shop/test_refund.tape").read_text()


@scene("opentelemetry.md")
def a_collector(reader):
    assert reader.take().startswith("export OTEL_EXPORTER_OTLP_ENDPOINT=")  # the sink's port is not the page's
    with Sink() as sink:
        reader.env |= sink.env
        reader.next()
        assert sink.named("episode")
        assert not sink.named("softprobe.payload")
        sink.messages.clear()
        reader.next()
        (reader.folder / "episodes").mkdir()
        sink.write(reader.folder / "episodes" / "spans.jsonl")
        reader.next()
        reader.next()

        sink.messages.clear()
        service = "import asyncio, uuid, softprobe_otel as sp\nasync def handle(body): return body, uuid.uuid4()\n"
        served = reader.python(f"{service}{reader.take()}print(asyncio.run(serve({{'order': 13}})))")
        sink.write(reader.folder / "request.jsonl")
        reader.type("softprobe-otel import request.jsonl failed.tape")
        assert reader.python(service + reader.take()).stdout == served.stdout
        reader.finish()


@scene("workers.md")
def scripts_that_start_others(reader):
    reader.write("plan.py", "import uuid; print(uuid.uuid4())")
    reader.write("act.py", AGENT)
    reader.write("start.py", "import subprocess; subprocess.run(['python', 'agent.py'], check=True)")
    assert "A-2" in reader.next().stdout
    for _ in range(2):
        assert "3 HTTP_CLIENT" in reader.next().stderr


@scene("workspaces.md")
def a_seed(reader):
    reader.write("fixtures/repo/notes.txt", "seed")
    for name in ("agent.py", "fixtures/repo/agent.py"):
        reader.write(name, AGENT + "    open('notes.txt', 'w').write('fixed')")
    reader.finish()
    assert [(reader.folder / top / "notes.txt").read_text() for top in ("fixtures/repo", "result")] == ["seed", "fixed"]
