import anyio
import pytest

import softprobe_otel as sp
from support.mcp import Log, call, session


@pytest.mark.slow
def test_a_servers_reads_are_served_again_and_fallback_starts_it(tape, out, tmp_path):
    log = Log(tmp_path / "server.log")

    def agent(*steps):
        async def run():
            async with session(log.desk()) as client:
                await client.list_tools()
                return [
                    await (call(client, "refund", cents=step) if step else call(client, "search", query="policy"))
                    for step in steps
                ]

        return anyio.run(run)

    with sp.episode(tape, mode="record"):
        before, refund, after = agent(0, 1200, 0)
    with log.unreached(), sp.episode(tape, live="model"):
        assert agent(0, 0, 1200, 0, 0) == [before, before, refund, after, after]
    with log.unreached(), pytest.raises(sp.ReplayMissError, match="already used"), sp.episode(tape, live="model"):
        agent(1200, 1200)
    with sp.episode(tape, fallback="mcp:refund", out=out):
        seen = agent(1200, 1, 0)
    assert seen[::2] == [refund, after]
    assert seen[1].startswith("refunded 1 ")
    with log.unreached(), sp.episode(out, strict=True):
        assert agent(1200, 1, 0) == seen


def test_a_live_server_is_given_no_placeholder(tape, tmp_path):
    log = Log(tmp_path / "server.log")

    async def run():
        async with session(log.plain(env={"DESK_API_KEY": "__secret_env_DESK_API_KEY__"})):
            pass

    with sp.episode(tape, mode="record"):
        pass
    with log.unreached(), pytest.raises(sp.ReplayMissError, match="set DESK_API_KEY"), sp.episode(tape, live="mcp:*"):
        anyio.run(run)
