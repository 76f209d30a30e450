import os
from pathlib import Path

import pytest

import softprobe_otel as sp
from support.disks import fill, state_of


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Enters a folder with these files."""

    def enter(name, files=None):
        path = fill(tmp_path / name, files or {})
        monkeypatch.chdir(path)
        return path

    return enter


@pytest.fixture
def on_files(folder, tape, tmp_path):
    """Records `action()` among `files` and replays it in an empty folder, and then in the first. Returns its result."""

    def run(action, files=None, prepare=None, **options):
        recorded_in = folder("recorded", files)
        if prepare:
            prepare()
        with sp.episode(tape, mode="record"):
            recorded = action()
        for place in (fill(tmp_path / "deeper" / "empty", {}), recorded_in):
            os.chdir(place)
            before = state_of(tmp_path)
            with sp.episode(tape, mode="replay", strict=True, **options):
                replayed = action()
            assert replayed == recorded
            assert state_of(tmp_path) == before
            assert Path.cwd() == place
        return recorded

    return run
