import asyncio
import contextlib
from asyncio.subprocess import PIPE

import anyio
import pytest

import softprobe_otel as sp

pytestmark = pytest.mark.interpreter


@pytest.fixture(params=["asyncio", "uvloop"])
def run(request):
    return asyncio.run if request.param == "asyncio" else pytest.importorskip("uvloop").run


async def send(stage, data):
    child = await asyncio.create_subprocess_shell(
        stage.line("cat; echo $$ >&2; exit 2"), stdin=PIPE, stdout=PIPE, stderr=PIPE
    )
    return *await child.communicate(data), child.returncode


def test_concurrent_commands(stage, run):
    async def main():
        return await asyncio.gather(*(send(stage, b"%d" % n) for n in range(5)))

    assert [(out, code) for out, _, code in stage.both(lambda: run(main()))] == [(b"%d" % n, 2) for n in range(5)]


def test_other_input_raises_in_the_task(stage, run):
    stage.record(lambda: run(send(stage, b"a")))

    async def main():
        with pytest.raises(sp.ReplayMissError):
            await send(stage, b"b")
        await asyncio.sleep(0.05)

    assert stage.miss(lambda: run(main())).reason == "differs"


def test_a_dialogue_with_a_read_that_times_out(stage, run):
    async def main():
        line = "read x; echo $x $$; sleep 0.6; echo late"
        child = await asyncio.create_subprocess_exec(*stage.sh(line), stdin=PIPE, stdout=PIPE)
        child.stdin.write(b"hi\n")
        heard = [await child.stdout.readline()]
        with contextlib.suppress(TimeoutError):
            heard.append(await asyncio.wait_for(child.stdout.readline(), 0.01))
        return heard, await child.stdout.read(), await child.wait()

    assert stage.both(lambda: run(main()))[2] == 0


def test_a_timeout_and_a_kill(stage, run):
    async def main():
        child = await asyncio.create_subprocess_exec(*stage.sh("exec sleep 600"), stdout=PIPE, stderr=PIPE)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(child.communicate(), 0.05)
        child.kill()
        returncode = await child.wait()
        await child.communicate()  # `wait` may return a moment before the pipes end
        return returncode

    assert stage.both(lambda: run(main())) == -9


def test_on_uvloop_wait_does_not_wait_for_a_background_job(stage):
    async def main():
        line = "exec 3<&0; read go; cat <&3 &"
        child = await asyncio.create_subprocess_exec(*stage.sh(line), stdin=PIPE, stdout=PIPE)
        child.stdin.write(b"go\n")
        return await asyncio.wait_for(child.wait(), 30), (await child.communicate(b"late"))[0]

    run = pytest.importorskip("uvloop").run
    assert run(main()) == stage.both(lambda: run(main())) == (0, b"late")


def test_not_found(stage, run):
    async def main():
        with pytest.raises(FileNotFoundError) as raised:
            await asyncio.create_subprocess_exec("./absent", stdin=PIPE, stdout=PIPE)
        return raised.value.errno

    assert stage.both(lambda: run(main())) == 2


def test_anyio(stage):
    async def main():
        done = await anyio.run_process(stage.sh("cat; echo $$"), input=b"in ")
        async with await anyio.open_process(stage.sh("read x; echo $x; exec sleep 600")) as child:
            await child.stdin.send(b"ping\n")
            answer = await child.stdout.receive()
            child.terminate()
        return done.stdout[:3], done.stdout, answer, child.returncode

    assert stage.both(lambda: anyio.run(main))[::2] == (b"in ", b"ping\n")
