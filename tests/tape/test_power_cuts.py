"""What must be on the disk before a tape replaces an older one."""

import os
from pathlib import Path

import pytest

import softprobe_otel as sp
from softprobe_otel._util import real_os

pytestmark = pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="names descriptors through /proc")


def record(tape, *answers):
    with sp.episode(tape, mode="record", instrument=False):
        for answer in answers:
            sp.wrap_tool_call(operation="read", fn=lambda answer=answer: answer)


def test_new_payloads_are_synced_before_the_tape_and_old_ones_removed_after(tape, monkeypatch):
    store = tape.with_name("run.tape.cas")
    record(tape, "a" * 5000)
    old_tape, old_files = tape.read_bytes(), set(store.iterdir())
    synced, fsync = {}, os.fsync

    def noting(descriptor):
        fsync(descriptor)
        synced[Path(os.readlink(f"/proc/self/fd/{descriptor}"))] = tape.read_bytes() == old_tape, set(store.iterdir())

    monkeypatch.setattr(real_os.os, "fsync", noting)
    record(tape, "b" * 5000, "c" * 6000)
    assert len(new_files := set(store.iterdir()) - old_files) == 2
    assert all(synced[path][0] for path in (*new_files, store, tape.with_name("run.tape.writing")))
    is_old, files = synced[tape.parent]
    assert not is_old
    assert old_files <= files


def test_a_payload_that_the_old_tape_needs_is_replaced_only_if_it_is_damaged(tape):
    record(tape, "a" * 5000)
    (payload,) = tape.with_name("run.tape.cas").glob("[0-9a-f]*")
    os.link(payload, kept := tape.with_name("kept"))
    record(tape, "a" * 5000)
    assert payload.samefile(kept)
    payload.write_bytes(b"b" * payload.stat().st_size)
    record(tape, "a" * 5000)
    assert len(sp.load_tape(tape).entries) == 1
