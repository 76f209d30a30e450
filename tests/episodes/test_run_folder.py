"""A run's temporary folder."""

import contextlib
import os
import shutil
import tempfile

import pytest

import softprobe_otel as sp


def add(number):
    return sp.wrap_tool_call(operation="add", args=[number], fn=lambda: number + 1)


@pytest.fixture
def temporary(tmp_path, tape, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    with sp.episode(tape, mode="record"):
        add(1)
    return folder


def test_it_is_private_and_is_removed(tape, temporary):
    with pytest.raises(sp.ReplayMissError), sp.episode(tape, instrument=False):
        with contextlib.suppress(sp.ReplayMissError):
            add(2)
        (folder,) = temporary.iterdir()
        assert folder.stat().st_mode & 0o077 == 0
    assert not os.listdir(temporary)


def test_a_miss_that_cannot_be_written_down_still_fails_the_replay(tape, temporary):
    with pytest.raises(sp.RecordingError, match="were lost"), sp.episode(tape, instrument=False):
        shutil.rmtree(temporary)
        with contextlib.suppress(sp.ReplayMissError):
            add(2)


@pytest.mark.parametrize("mode", ["record", "replay"])
def test_a_run_without_one_does_not_start(tape, temporary, mode, monkeypatch):
    temporary.rmdir()
    monkeypatch.setattr("softprobe_otel.runs.run.private_root", lambda: str(temporary))
    with pytest.raises(sp.RecordingError, match="temporary folder"), sp.episode(tape, mode=mode):
        pytest.fail("the program started")
    assert len(sp.load_tape(tape).entries) == 1
