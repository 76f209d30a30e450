"""What counts as the same seed."""

import subprocess
from pathlib import Path

import pytest

import softprobe_otel as sp
from support.disks import fill

COMMITTED = {".gitignore": "*.tmp\n!kept.tmp\nbuild/\n", "app/calc.py": "x = 1\n", "app/kept.tmp": "", "README": ""}
UNTRACKED = {"app/a.tmp": "", "app/build/data": "built", "app/.tool_cache/.gitignore": "*", "app/.tool_cache/v": ""}


@pytest.fixture
def clones(tmp_path, folder):
    folder("project")
    dev = fill(tmp_path / "dev", COMMITTED)
    steps = "git init -q; git add -A; git -c user.name=A -c user.email=a@example.com commit -qm a; git clone -q . ../ci"
    subprocess.run(["sh", "-ec", steps], cwd=dev, check=True)
    fill(dev, UNTRACKED)
    (dev / "app/empty").mkdir()
    return dev, tmp_path / "ci"


@pytest.mark.parametrize("inner", [".", "app"])
def test_a_fresh_clone_is_the_same_seed(clones, tape, inner):
    for clone in clones:
        with sp.episode(tape, workspace=clone / inner):
            subprocess.run("echo done > out", shell=True, check=True)
            assert Path("out").read_text() == "done\n"


def test_a_mismatch_names_the_files(clones, tape):
    dev, ci = clones
    with sp.episode(tape, workspace=dev):
        pass
    fill(ci, {"app/kept.tmp": "other", "new.py": ""})
    (ci / "README").unlink()
    named = r"README is missing, app/kept\.tmp is changed, new\.py is new"
    with pytest.raises(sp.UsageError, match=named), sp.episode(tape, workspace=ci):
        pass
    with sp.episode(tape, mode="record"):
        sp.create_workspace(seed_root=dev)
    with pytest.raises(sp.ReplayMissError, match=named), sp.episode(tape):
        sp.create_workspace(seed_root=ci)


def test_an_ignored_file_counts_once_the_program_reads_it(clones, tape):
    dev, ci = clones
    for _ in ("record", "replay"):
        with sp.episode(tape, workspace=dev):
            assert Path("app/build/data").read_text() == "built"
    with pytest.raises(sp.UsageError, match="app/build/data is missing"), sp.episode(tape, workspace=ci):
        pass


def test_all_counts_in_a_seed_that_is_itself_ignored(clones):
    seed = clones[0] / "app/build"
    before = sp.create_workspace(seed_root=seed).seed_digest
    fill(seed, {"data": "other"})
    assert sp.create_workspace(seed_root=seed).seed_digest != before
