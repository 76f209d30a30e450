"""What is left of a recording that did not end well."""

import contextlib
import os
import re
from pathlib import Path

import pytest

import softprobe_otel as sp
from softprobe_otel.runs.run import Run


def calls(count, size=5000):
    for number in range(count):
        sp.wrap_tool_call(operation="f", args=[{"category": number}], fn=lambda: os.urandom(size).hex())


def fail_after(tape, count):
    with contextlib.suppress(ZeroDivisionError), sp.episode(tape, instrument=False):
        calls(count)
        raise ZeroDivisionError


def lengths(tape):
    files = (path for path in tape.parent.iterdir() if path.is_file())
    return {path.name.removeprefix("run.tape"): len(sp.load_tape(path).entries) for path in files}


@pytest.fixture
def journal(tape):
    with sp.episode(tape, instrument=False, input="the task"):
        calls(3, size=2)
        return Path(sp.get_episode_context().plan.journal).read_bytes().splitlines(keepends=True)


def test_a_write_torn_anywhere_costs_only_its_own_call(journal, tmp_path):
    *before, torn, last = journal
    last = re.sub(rb'"sequence":\d+', b'"sequence":1', last)  # as the first line of another process
    for length in range(len(torn)):
        (path := tmp_path / "torn.partial").write_bytes(b"".join([*before, torn[:length], last]))
        kept = [bytes(entry.request.canonical)[-4:-3] for entry in sp.load_tape(path).entries]
        assert kept == ([b"0", b"1", b"2"] if length == len(torn) - 1 else [b"0", b"2"])


def test_a_run_with_a_torn_write_is_sealed(tape):
    with sp.episode(tape, instrument=False):
        calls(1)
        with open(sp.get_episode_context().plan.journal, "ab") as journal:
            journal.write(b'{"category":"TOOL_CALL","operation":"of a worker that was kil')
        calls(2)
    assert lengths(tape) == {"": 3}


def test_no_changed_byte_of_a_journal_goes_unnoticed(journal, tmp_path):
    whole, path = b"".join(journal), tmp_path / "changed.partial"
    counts = {found.start(1) for found in re.finditer(rb'"sequence":(\d)', whole)}  # a lower one is as true
    for at in sorted(set(range(len(whole) - 1)) - counts):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        with pytest.raises(sp.TapeError, match=r"changed\.partial"):
            sp.load_tape(path)


def test_an_unfinished_recording_outlives_shorter_ones_until_one_succeeds(tape):
    fail_after(tape, 3)
    Run(tape, {}).abandon()  # as when the command is mistyped
    assert lengths(tape) == {".partial": 3}
    fail_after(tape, 1)
    fail_after(tape, 2)
    assert lengths(tape) == {".earlier.partial": 3, ".partial": 2}
    with sp.episode(tape, instrument=False):
        calls(1, size=2)
    assert os.listdir(tape.parent) == ["run.tape"]
