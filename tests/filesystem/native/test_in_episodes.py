"""In sp.episode() native code uses the real disk, so a replay starts only if that is safe and right."""

import fcntl
import os
import re
import subprocess
import sys

import pytest

import softprobe_otel as sp
from support.disks import fill, state_of
from support.native import LIBC

native = {}
exec(LIBC, native)
read, write, append = native["read"], native["write"], native["append"]


def test_an_input_replays_only_while_it_is_as_recorded(folder, tape):
    project = folder("project", {"price.bin": "12"})
    for mode in ("record", "replay"):
        with sp.episode(tape, mode=mode, strict=mode == "replay"):
            assert read("price.bin") == b"12"
    for change in (lambda: fill(project, {"price.bin": "99"}), (project / "price.bin").unlink):
        change()
        with pytest.raises(sp.ReplayMissError, match=r"real price\.bin"), sp.episode(tape, allow_misses=True):
            pytest.fail("the replay began")


@pytest.mark.parametrize(
    "action",
    [
        lambda: append("store/a.bin", b"!"),
        lambda: write("store/new.bin", b"new") and write("other.bin", b"new"),
        lambda: native["pathlib"].Path("store/a.bin").write_bytes(b"b") and read("store/a.bin"),
    ],
    ids=["changes", "makes", "reads what Python wrote"],
)
def test_a_run_that_needs_the_shadow_tree_is_warned_of_and_refused(folder, tape, caplog, action):
    project = folder("project", {"store/a.bin": "a"})
    with sp.episode(tape, mode="record"):
        recorded = action()
    assert re.search(r"cannot replay in sp.episode\(\).* store/\w+\.bin", caplog.text)
    before = state_of(project)
    with pytest.raises(sp.ReplayMissError, match=r"store/\w+\.bin") as refused, sp.episode(tape):
        action()
    assert state_of(project) == before
    rules = re.findall(r"--live '?(file:[^\s']+)", str(refused.value))
    with sp.episode(tape, live=rules):
        assert action() == recorded


def test_a_tool_keeps_a_store_out_of_the_replay(folder, tape, caplog):
    project = folder("project", {"a.bin": "a"})

    @sp.tool
    def remember():
        return append("a.bin", b"!")

    for mode in ("record", "replay"):
        with sp.episode(tape, mode=mode):
            assert remember()
    assert ((project / "a.bin").read_text(), caplog.text) == ("a!", "")


def test_recording_keeps_the_programs_locks_and_leaves_no_descriptor(folder, tape):
    folder("project", {"a.db": "a"})
    rival = [sys.executable, "-Sc", "import fcntl; fcntl.lockf(open('a.db', 'r+'), fcntl.LOCK_EX | fcntl.LOCK_NB)"]
    with open("a.db", "r+") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        with sp.episode(tape, mode="record"):
            pass
        assert b"BlockingIOError" in subprocess.run(rival, capture_output=True, check=False).stderr
    links = [os.path.realpath(f"/proc/self/fd/{number}") for number in os.listdir("/proc/self/fd")]
    assert not [link for link in links if "notify" in link]


def test_a_path_that_proc_gives_may_be_resolved(folder, tape, tmp_path):
    folder("project")
    with sp.episode(tape, mode="record"):
        pass
    elsewhere = fill(tmp_path / "other" / "agent", {})
    with subprocess.Popen(["cat"], cwd=elsewhere, stdin=subprocess.PIPE) as other, sp.episode(tape):
        assert os.path.realpath(os.readlink(f"/proc/{other.pid}/cwd")) == str(elsewhere)


def test_a_write_that_the_recording_did_not_make_fails_the_replay(folder, tape):
    folder("project", {"a.db": "a"})
    with sp.episode(tape, mode="record"):
        read("a.db")
    with pytest.raises(sp.SoftprobeError, match=r"the real a\.db, which native code uses, changed"), sp.episode(tape):
        append("a.db", b"!")
