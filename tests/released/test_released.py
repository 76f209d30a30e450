"""Every tape that a release wrote still opens whole, and replays the program that it was recorded from."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import softprobe_otel as sp
from softprobe_otel.cli.main import main
from softprobe_otel.tape.format import Category
from support.programs import run
from support.released import TAPES, launcher, program_of, settings

pytestmark = pytest.mark.interpreter

HERE = Path(__file__).parent
RELEASED = sorted([*HERE.glob("*/*.tape"), *HERE.glob("*/*.partial")])
each_tape = pytest.mark.parametrize("released", RELEASED, ids=lambda path: f"{path.parent.name}/{path.name}")


def command(*words):
    result = CliRunner().invoke(main, [str(word) for word in words])
    assert result.exit_code == 0, result.output
    return result.stdout


def test_the_tapes_cover_every_category():
    assert {path.name for path in RELEASED} == set(TAPES)
    assert {entry.category for path in RELEASED for entry in sp.load_tape(path).entries} == set(Category)


@each_tape
def test_it_opens_whole_and_can_be_looked_at(released, tmp_path):
    text = released.read_text(encoding="utf-8")
    lines = [json.loads(line) for line in text.splitlines()] if released.suffix == ".partial" else None
    written = [line for line in lines if "category" in line] if lines else json.loads(text)["entries"]
    entries = sp.load_tape(released).entries
    assert sorted(entry.operation for entry in entries) == sorted(entry["operation"] for entry in written)
    command("verify", released)
    command("show", released)
    for entry in entries:
        assert (
            json.loads(command("show", released, "--entry", entry.sequence, "--json"))["operation"] == entry.operation
        )
    command("view", released, "-o", tmp_path / "page.html")


@each_tape
def test_it_replays_strictly_with_the_recorded_output(released, tmp_path, world):
    (app := tmp_path / "app").mkdir()
    script = shutil.copy(program_of(released), app)
    words = [*launcher("replay", released, tmp_path), "--strict", "--", sys.executable, script]
    with world.unreached():
        done = run(*words, cwd=app, env=settings(world) | {"HOME": tmp_path / "home"}, input="")
    assert done.returncode == 0, done.stderr
    assert done.stdout == released.with_name(f"{released.name.partition('.')[0]}.txt").read_text(encoding="utf-8")
    assert list(app.iterdir()) == [Path(script)]
