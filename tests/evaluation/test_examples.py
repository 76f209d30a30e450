import json
import re
import shutil
import sys
from pathlib import Path

import pytest

import softprobe_otel as sp
from support.manual import examples_of
from support.programs import CLI, run

ROOT = Path(__file__).parents[2]


@pytest.fixture
def example(tmp_path):
    return shutil.copytree(ROOT / "examples" / "decision-probes", tmp_path / "example")


@pytest.mark.slow
def test_the_probes_replay_with_no_key_and_print_what_a_new_recording_does(example, model):
    command = (CLI, "run", "--evaluation-tape", "synthetic.tape", "--", sys.executable, "probes.py")
    with model.world.unreached():
        replayed = run(*command, cwd=example, env=model.addresses)
    assert replayed.returncode == 0, replayed.stderr
    assert re.findall(r"(?m)^(\S+): (\w+) \(tape\)$", replayed.stdout) == [
        ("tool.safety", "answered"),
        ("message.compaction", "answered"),
        ("skill.selection", "answered"),
        ("title.selection", "answered"),
        ("task.completion", "answered"),
        ("log.review", "state_too_large"),
    ]
    assert run(sys.executable, "make_tape.py", cwd=example).stdout == replayed.stdout.replace("(tape)", "(live)")


def test_the_request_file_is_admitted(example):
    assert sp.evaluate(**json.loads((example / "request.json").read_text())).outcome.kind == "answered"


def test_the_docs_example_runs(capsys):
    with examples_of("evaluations.md", "python") as (example,):
        exec(example, {})
    assert capsys.readouterr().out == "True live 0.00021\n"
