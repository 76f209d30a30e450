import contextlib

import pytest

import softprobe_otel as sp


@pytest.fixture
def record(tape):
    def recording(action, **options):
        with sp.episode(tape, mode="record", **options):
            return action()

    return recording


@pytest.fixture
def replay(world, tape):
    """Replays `action()`, and proves that no server was reached."""

    def replaying(action, *servers, **options):
        with contextlib.ExitStack() as stack:
            for server in (world, *servers):
                stack.enter_context(server.unreached())
            with sp.episode(tape, mode="replay", **options):
                return action()

    return replaying


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
