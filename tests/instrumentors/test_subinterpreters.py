"""Nothing in another interpreter is taped, so a replay must not start one unasked."""

import sys

import pytest

pytestmark = [
    pytest.mark.interpreter,
    pytest.mark.skipif(sys.version_info < (3, 14), reason="concurrent.interpreters came with Python 3.14"),
]

POOL = """
    import os
    from concurrent.futures import InterpreterPoolExecutor
    import softprobe_otel as sp

    def fetch(url):
        import urllib.request
        return urllib.request.urlopen(url).read()

    def pooled():
        with InterpreterPoolExecutor(1) as pool:
            return pool.submit(fetch, os.environ["WORLD"]).result()

    if __name__ == "__main__":
        print(sp.tool(pooled)() if os.getenv("WRAPPED") else pooled())
"""


def test_a_pool_runs_while_recording_and_is_a_miss_on_replay(program, world):
    app, env = program(POOL), {"WORLD": world.url}
    recorded = app.record(env=env)
    assert (recorded.returncode, world.requests) == (0, ["GET /"]), recorded.stderr
    assert "subinterpreter" in recorded.stderr
    with world.unreached():
        replayed = app.replay(env=env)
    assert replayed.returncode == 3
    assert "--live process:subinterpreter" in replayed.stderr
    rules = ("--live=process:subinterpreter", f"--live=socket:127.0.0.1:{world.server_port}")
    assert app.replay(*rules, env=env).returncode == 0
    assert world.requests == ["GET /"] * 2


def test_a_tool_around_it_replays(program, world):
    assert "mark" in program(POOL).round_trip(world, env={"WORLD": world.url, "WRAPPED": 1})
