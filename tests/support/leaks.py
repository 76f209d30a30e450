"""Searches all that a recording left for planted secrets."""

from urllib.parse import quote

import softprobe_otel as sp
from softprobe_otel.report.leaks import find_leaks
from softprobe_otel.tape import codings
from support.programs import tape_bytes


def everything_on(tape):
    """The tape's files, and each of its payloads rebuilt and decompressed."""
    loaded = sp.load_tape(tape)
    parts = [tape_bytes(tape)]
    for entry in loaded.entries:
        for payload in entry.payloads():
            parts.append(data := loaded.store.read(payload))
            coding = "gzip" if data.startswith(b"\x1f\x8b") else entry.response.coding
            parts += codings.decode_leniently([data], coding)
    return b"".join(parts).decode("latin-1")


def assert_absent(tape, *secrets):
    held = everything_on(tape)
    for secret in secrets:
        assert secret not in held
        assert quote(secret, safe="") not in held
    assert list(find_leaks(sp.load_tape(tape))) == []
