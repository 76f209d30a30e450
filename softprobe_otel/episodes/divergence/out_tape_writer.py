"""`out`: puts what a replay serves, and what it misses, on the new tape beside its live calls."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import msgspec

from softprobe_otel._util.clock import steady_ns
from softprobe_otel._util.unobserved import unobserved
from softprobe_otel.diagnostics import MissDiagnostic
from softprobe_otel.episodes.calls import Answer, Call
from softprobe_otel.episodes.canonicaliser import Canonicaliser
from softprobe_otel.episodes.damage import as_tape_error
from softprobe_otel.episodes.recorder import Recorder
from softprobe_otel.episodes.turns import Served
from softprobe_otel.errors import ReplayMissError
from softprobe_otel.serialization.exceptions import dump_exception, recorded_message
from softprobe_otel.tape.format import MISSED, Entry
from softprobe_otel.tape.spool import Spool

if TYPE_CHECKING:
    from softprobe_otel.episodes.episode import Episode

_DIAGNOSTIC = "diagnostic"


class OutTapeWriter:
    """Copies a replay's served answers and misses to its `out` tape."""

    def __init__(self, recorder: Recorder, canonicaliser: Canonicaliser, episode: Episode) -> None:
        self._canonicaliser = canonicaliser
        self._episode = episode
        self._recorder = recorder

    def served(self, call: Call, canonical: bytes | None, served: Served) -> None:
        """Copy a served entry.

        It is scrubbed afresh, since this run may know more secrets. With no `canonical`, the entry's is kept.
        """
        entry, response = served.entry, served.response
        with self._failing_the_run(call):
            body = entry.request.body if canonical is None else None
            call = msgspec.structs.replace(call, body=Spool(served.blocks(body)) if body else call.body)
            if canonical is None:
                call.operation, canonical = entry.operation, self._canonicaliser.canonical_of(entry)
            answer = Answer(response.runtime_type, head=served.head(), coding=response.coding, end=response.end)
            answer.body = Spool(served.chunks()) if response.chunks else _in_one_piece(served)
            answer.error = served.read(response.error) if response.error else None
            answer.attachments = {name: Spool(served.blocks(one)) for name, one in (response.attachments or {}).items()}
            self._add(call, canonical, answer, entry, served.held.times if served.held else None)

    def missed(self, call: Call, canonical: bytes, error: ReplayMissError, *, allowed: bool) -> None:
        """Tape a miss. The model may have been told the error, so a replay must raise it word for word."""
        with self._failing_the_run(call):
            answer = Answer(MISSED, head={"allowed": allowed}, error=dump_exception(error))
            answer.attachments = {_DIAGNOSTIC: msgspec.json.encode(error.diagnostic)}
            self._add(call, canonical, answer, None)

    def _add(
        self, call: Call, canonical: bytes, answer: Answer, source: Entry | None, times: list[int] | None = None
    ) -> None:
        digest = self._episode.keys.digest(canonical)
        self._recorder.record(call, canonical, digest, answer, (now := steady_ns(), now), source, times)

    @contextlib.contextmanager
    def _failing_the_run(self, call: Call) -> Iterator[None]:
        try:
            with unobserved():
                yield
        except Exception as error:  # the program must not notice
            if self._episode.is_open:
                self._episode.fail(f"{call.operation} could not be written to the new tape: {error!r}")


def _in_one_piece(served: Served) -> Spool | None:
    if served.response.body is None:
        return None
    spool = Spool()
    for block in served.blocks(served.response.body):
        spool.append(block, joined=True)
    return spool


def recorded_miss(served: Served) -> tuple[MissDiagnostic, str, bool]:
    """Return the diagnostic of a MISSED entry, the error's text, and whether its run was allowed to go on."""
    with as_tape_error(served.episode, served.entry):
        diagnostic = served.read((served.response.attachments or {}).get(_DIAGNOSTIC))
        message = recorded_message(served.read(served.response.error))
        return msgspec.json.decode(diagnostic, type=MissDiagnostic), message, served.head() == {"allowed": True}
