"""Our own I/O does not pass through the patches that a program puts on its own."""

import sys

import pytest

from support.programs import CLI, run

AGENT = """
import asyncio, contextlib, io, os, pathlib, sys, time, unittest.mock as mock
import httpx, softprobe_otel as sp

@contextlib.contextmanager
def blockbuster():
    from blockbuster import BlockingError, blockbuster_ctx
    with blockbuster_ctx():
        yield
        for blocking in (lambda: os.stat("data.txt"), lambda: os.getcwd(), lambda: time.sleep(0.001)):
            try:
                blocking()
            except BlockingError as error:
                print(error)

@contextlib.contextmanager
def pyfakefs():
    from pyfakefs.fake_filesystem_unittest import Patcher
    with Patcher() as patcher:
        patcher.fs.create_file("data.txt", contents="fake")
        yield
        print(sorted(os.path.join(folder, name) for folder, _, names in os.walk("/") for name in names))

@contextlib.contextmanager
def mocks():
    names = "write open mkdir replace unlink makedirs path.exists path.isfile".split()
    names = ["builtins.open", *("os." + name for name in names)]
    with contextlib.ExitStack() as stack:
        sp.wrap_tool_call(operation="first", fn=list)
        made = [stack.enter_context(mock.patch(name, side_effect=AssertionError(name))) for name in names]
        calls()
        with io.open('data.txt') as source, io.open('copy.txt', 'w') as copy:
            print(copy.write(source.read()))
    print([one.call_count for one in made])
    yield

def calls():
    for size in (9000, 5_000_000):
        print(len(sp.wrap_tool_call(operation="read", args=[size], fn=lambda: "xy " * (size // 3))))
    token = sp.wrap_tool_call(operation="login", fn=lambda: os.environ["GIVEN"])
    print(sp.wrap_tool_call(operation="use", args=[{"api_key": token}], fn=lambda: "used"), time.time() > 0)

async def main(patches, order, url, mode):
    episode = sp.episode("../run.tape", mode=mode) if order != "launcher" else contextlib.nullcontext()
    outer, inner = (patches(), episode) if order == "patches first" else (episode, patches())
    async with httpx.AsyncClient() as client:
        with outer, inner:
            calls()
            print((await client.get(url)).status_code)
            print(await asyncio.to_thread(pathlib.Path("data.txt").read_text))

asyncio.run(main(globals()[sys.argv[1]], *sys.argv[2:]))
print(end="", flush=True)
if sys.argv[1] == "blockbuster":  # whose patches of built-in types can by themselves crash Python at its exit
    os._exit(0)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("patches", "order"),
    [
        ("mocks", "launcher"),
        pytest.param("mocks", "episode first", marks=pytest.mark.slow),
        *(
            pytest.param(patches, order, marks=pytest.mark.slow)
            for patches in ("blockbuster", "pyfakefs")
            for order in ("launcher", "episode first", "patches first")
        ),
    ],
)
def test_a_program_that_patches_io_runs_as_it_does_with_no_recorder(world, tmp_path, patches, order):
    world.route("/page")(lambda exchange: exchange.reply("text"))
    (project := tmp_path / "project").mkdir()
    (project / "agent.py").write_text(AGENT)
    (project / "data.txt").write_text("real")

    def printed(mode):
        launcher = [CLI, mode, "../run.tape", "--"] if mode and order == "launcher" else []
        arguments = [patches, order if mode else "launcher", world.url + "/page", mode]
        given = {} if mode == "replay" else {"GIVEN": "Zq8Wm3Kd9Xp2Lr7Vb4Nt"}
        done = run(*launcher, sys.executable, "agent.py", *arguments, cwd=project, env=given)
        assert done.returncode == 0, done.stderr
        return done.stdout

    plain = printed("")
    assert printed("record") == plain
    (project / "data.txt").unlink()
    with world.unreached():
        assert printed("replay") == plain
    assert b"Zq8Wm3" not in (tmp_path / "run.tape").read_bytes()
