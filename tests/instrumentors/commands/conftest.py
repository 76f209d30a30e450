import contextlib
import os
import tempfile

import pytest

import softprobe_otel as sp
from softprobe_instrumentors.subprocess import timeouts


class Stage:
    """Records and replays an action. Each shell line from `sh` leaves a mark whenever it really runs."""

    def __init__(self, tape, marks):
        self.tape = tape
        self._marks = marks

    def sh(self, line):
        return ["sh", "-c", self.line(line)]

    def line(self, line):
        return f"echo >> {self._marks.name}; {line}"

    def runs(self):
        return os.fstat(self._marks.fileno()).st_size

    def record(self, action, **options):
        with sp.episode(self.tape, mode="record", **options):
            return action()

    @contextlib.contextmanager
    def replaying(self, **options):
        before = self.runs()
        try:
            with sp.episode(self.tape, mode="replay", **options) as episode:
                yield episode
        finally:
            assert self.runs() == before, "a command ran during the replay"

    def replay(self, action, **options):
        with self.replaying(**options):
            return action()

    def both(self, action, **options):
        """Returns what the action gave, which must be the same both times."""
        recorded = self.record(action, **options)
        assert self.replay(action, strict=True) == recorded
        return recorded

    def miss(self, action):
        with pytest.raises(sp.ReplayMissError) as raised:
            self.replay(action)
        return raised.value.diagnostic

    def entries(self):
        return [entry for entry in sp.load_tape(self.tape).entries if entry.category == "CHILD_PROCESS"]


@pytest.fixture
def stage(tape, tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    with tempfile.NamedTemporaryFile(dir=tmp_path) as marks:
        yield Stage(tape, marks)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(timeouts, "GRACE_S", 0.2)
    monkeypatch.setattr(timeouts, "STUCK_S", 0.2)
