import re
import subprocess
import sys
from pathlib import Path

import pytest

import softprobe_otel as sp
from support.programs import CLI, run, tape_bytes

EXAMPLE = Path(__file__).parents[2] / "examples" / "coding-agent"
AGENT = (sys.executable, EXAMPLE / "agent.py")
KEY = "sk-made-up-4815162342"


@pytest.fixture
def model():
    with subprocess.Popen([sys.executable, EXAMPLE / "model.py"], stdout=subprocess.PIPE, text=True) as server:
        yield server
        server.kill()


def without_random_values(text):
    return re.sub(r"\d{4}-\S+|[0-9a-f-]{36}|\b[0-9a-f]{7}\b", "…", text)


@pytest.mark.slow
def test_the_coding_agent_replays_in_an_empty_folder(model, tape, tmp_path):
    env = {"OPENAI_BASE_URL": model.stdout.readline().strip()}
    plain = run(*AGENT, cwd=tmp_path / "plain", env=env | {"OPENAI_API_KEY": KEY})
    recorded = run(CLI, "record", tape, "--", *AGENT, cwd=tmp_path / "live", env=env | {"OPENAI_API_KEY": KEY})
    assert recorded.returncode == 0, recorded.stderr
    assert "The tests pass, and the fix is committed" in recorded.stdout
    assert recorded.stdout != plain.stdout
    assert without_random_values(recorded.stdout) == without_random_values(plain.stdout)
    assert "Job " in run("git", "log", "-1", cwd=tmp_path / "live" / "repository").stdout

    (tmp_path / "bin").mkdir()
    (git := tmp_path / "bin" / "git").write_text(f"#!/bin/sh\n: > {tmp_path}/git-ran\n")
    git.chmod(0o755)
    replayed = run(
        CLI, "replay", tape, "--strict", "--", *AGENT, cwd=tmp_path / "empty", env=env | {"PATH": git.parent}
    )
    assert replayed.returncode == 0, replayed.stderr
    assert replayed.stdout == recorded.stdout

    model.kill()
    entries = sp.load_tape(tape).entries
    assert len(model.stdout.readlines()) == 2 * sum(entry.model_call for entry in entries) == 14
    assert not (tmp_path / "git-ran").exists()
    assert not list((tmp_path / "empty").iterdir())
    assert [entry.operation for entry in entries].count("<python> -B -m unittest") == 2
    assert KEY.encode() not in tape_bytes(tape)
