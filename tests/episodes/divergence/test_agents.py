import re
import socket
import time
from pathlib import Path

import pytest

import softprobe_otel as sp
from support.desk import MODEL_REQUEST
from support.manual import examples_of
from support.programs import BIN, run, tape_bytes

ROOT = Path(__file__).parents[3]
KEY = {"OPENAI_API_KEY": "sk-made-up-4815162342"}
SUPPORT_AGENT = """
    import json, os, httpx

    url = os.environ["URL"]
    client = httpx.Client(base_url=url, verify=False)
    tools = {
        "get_balance": lambda: client.get("/balance"),
        "list_invoices": lambda: client.get("/invoices"),
        "refund": lambda cents: client.post("/refunds", json={"cents": cents}),
    }
    key = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}
    messages = [{"role": "user", "content": "I was charged twice."}]
    while True:
        body = {"model": os.environ["MODEL"], "messages": messages, "tools": list(tools)}
        message = client.post("/v1/chat/completions", json=body, headers=key).json()["choices"][0]["message"]
        if "tool_calls" not in message:
            break
        call = message["tool_calls"][0]["function"]
        try:
            result = tools[call["name"]](**json.loads(call["arguments"])).text
        except Exception as error:  # as frameworks do
            result = f"error: {error}"
        print(call["name"], result)
        messages += [message, {"role": "tool", "content": result}]
"""


@pytest.mark.slow
def test_a_support_agent_under_three_models(program, desk, out):
    agent, env = program(SUPPORT_AGENT), {"URL": desk.url}
    assert agent.record(env=env | KEY | {"MODEL": "model-a"}).returncode == 0
    reached = desk.reached_since()

    keyless = agent.replay("--live", "model", env=env | {"MODEL": "model-b"})
    assert (keyless.returncode, reached()) == (3, set())
    assert "needs OPENAI_API_KEY, which is not set" in keyless.stderr

    swapped = agent.replay("--live", "model", "--out", out, env=env | KEY | {"MODEL": "model-b"})
    assert swapped.returncode == 0, swapped.stderr
    assert re.findall(r'"cents": (\d+)', swapped.stdout) == ["5000", "5000", "3800"]
    assert "wrote this run to" in swapped.stderr
    assert KEY["OPENAI_API_KEY"].encode() not in tape_bytes(out)

    astray = agent.replay("--live", "model", env=env | KEY | {"MODEL": "model-c"})
    assert astray.returncode == 3
    assert "9900" in astray.stderr
    allowed = agent.replay("--live", "model", "--allow-misses", env=env | KEY | {"MODEL": "model-c"})
    assert (allowed.returncode, "refund error: replay miss" in allowed.stdout) == (0, True)
    assert (reached(), desk.balance) == ({MODEL_REQUEST}, 3800)

    fallen_back = agent.replay("--fallback", "http:*", env=env | KEY | {"MODEL": "model-c"})
    assert (fallen_back.returncode, desk.balance) == (0, 3800 - 9900)


def test_the_summary_names_an_answer_from_under_other_writes(program, desk):
    agent = program("""
        import os, urllib.request
        if os.environ.get("REFUND"):
            urllib.request.urlopen(os.environ["URL"] + "/refunds", b'{"cents": 1}')
        urllib.request.urlopen(os.environ["URL"] + "/balance")
    """)
    agent.record(env={"URL": desk.url, "REFUND": 1})
    swapped = agent.replay("--live", "model", env={"URL": desk.url})
    assert re.search(r"recorded under other writes: entry \d+, GET \S+/balance", swapped.stderr)


@pytest.fixture
def guide(tmp_path):
    """Runs the guide's first and last block, which start and stop its model. Gives the rest, and their variables."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with examples_of("swapping-the-model.md", "sh") as (start, *steps, stop):
        names = ["model", "example", "OPENAI_BASE_URL", "OPENAI_API_KEY"]
        show = "printf '%s\\n' " + " ".join(f'"${name}"' for name in names)
        script = f'PATH="{BIN}:$PATH"\nexec 2> /dev/null\n{re.sub("(?<=[ :])8765", str(port), start)}{show}'
        env = dict(
            zip(names, run("sh", "-ec", script, cwd=ROOT, env={"TMPDIR": tmp_path}).stdout.splitlines(), strict=True)
        )
        try:
            wait_for_port(port)
            yield steps, env
        finally:
            assert run("sh", "-ec", stop, cwd=tmp_path, env=env).returncode == 0


def wait_for_port(port):
    for _ in range(600):
        with socket.socket() as client:
            if client.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.05)
    pytest.fail("the model did not start")


@pytest.mark.slow
def test_the_guide_runs_and_the_coding_agent_reaches_only_its_model(guide, tmp_path):
    steps, env = guide
    model_url = env["OPENAI_BASE_URL"]
    spies = tmp_path / "spies"
    spies.mkdir()
    (spies / "git").write_text(f"#!/bin/sh\n: > {tmp_path}/git-ran\n")
    (spies / "git").chmod(0o755)

    def step(text, path=""):
        return run("sh", "-ec", f'PATH="{path}{BIN}:$PATH"\n{text}', cwd=tmp_path / "work", env=env)

    done = [step(steps[0]), *(step(text, f"{spies}:") for text in steps[1:])]
    recorded, swapped, compared, viewed, replayed, astray, forked = done
    assert [one.returncode for one in done] == [0, 0, 1, 0, 0, 3, 0], [one.stderr for one in done]
    assert re.findall(r"tool: (\w+)", recorded.stdout)[0] == "run_tests"
    assert re.findall(r"tool: (\w+)", swapped.stdout)[0] == "list_files"
    assert "The tests pass, and the fix is committed" in swapped.stdout
    assert re.findall(r"ran live: (.*)", swapped.stderr) == [f"POST {model_url}/chat/completions"]
    assert "model-b" in compared.stdout
    assert "model-b" in (tmp_path / "work" / "swap.html").read_text(encoding="utf-8"), viewed.stderr
    assert replayed.stdout == swapped.stdout
    assert "replay miss: CHILD_PROCESS git add --all" in astray.stderr
    assert forked.stdout == recorded.stdout
    assert not (tmp_path / "git-ran").exists()
    assert not any(entry.under_other_writes for entry in sp.load_tape(tmp_path / "work" / "b.tape").entries)
