"""Turns a finished call into a dependency span for the tape exporter."""

from __future__ import annotations

import hmac
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Raw

from softprobe_otel._util.clock import steady_ns
from softprobe_otel._util.unobserved import unobserved
from softprobe_otel.episodes.calls import Answer, Call
from softprobe_otel.redaction import placeholders
from softprobe_otel.redaction.bodies import is_one_document
from softprobe_otel.redaction.scrubber import Scrubber
from softprobe_otel.shared_state.plan import Plan
from softprobe_otel.shared_state.run_state import SharedRunState
from softprobe_otel.tape.files import store_path
from softprobe_otel.tape.format import (
    INLINE_LIMIT,
    NOTHING,
    Entry,
    Payload,
    Request,
    Response,
    Setup,
    encode_head,
    encode_sorted,
)
from softprobe_otel.tape.spool import Spool, pack_sizes
from softprobe_otel.tape.store import FolderStore, inline
from softprobe_otel.tape.writer import Journal

if TYPE_CHECKING:
    from softprobe_otel.episodes.late_secrets.journal import JournalScrubber


class Recorder:
    scrubber: Scrubber  # set by the gate, which needs a recorder to make one

    def __init__(self, plan: Plan, journal: Path, run_state: SharedRunState) -> None:
        self._plan = plan
        self._run_state = run_state
        self._path = journal
        self._late: JournalScrubber | None = None
        self._journal = Journal(journal)
        self._store = FolderStore(store_path(journal))
        self._export: Callable[[Entry], object] = self._export_first
        self._remembered: set[bytes] = set()

    def record(
        self, call: Call, canonical: bytes, digest: str, answer: Answer, started_ns: int, source: Entry | None = None
    ) -> None:
        """`source` is the entry of another tape that gave the answer."""
        duration_ns = steady_ns() - started_ns
        request = Request(digest)
        if len(canonical) <= INLINE_LIMIT:
            request.canonical = Raw(canonical)
        else:
            request.stored = self._put(canonical)
        if call.body is not None:
            request.body = self._put(call.body)
        entry = Entry(
            category=call.category,
            operation=call.operation,
            call_site=call.call_site or "",
            causal_parent=call.causal_parent,
            read_only=call.read_only,
            model_call=call.model_call,
            edits=call.edits,
            request=request,
            response=self._response(answer),
            start_us=(started_ns - self._plan.started_ns) // 1000,
            duration_us=duration_ns // 1000,
        )
        if source is not None:
            entry.duration_us, entry.under_other_writes = source.duration_us, source.under_other_writes
            entry.response.redacted |= source.response.redacted
        self._export(entry)

    def _export_first(self, entry: Entry) -> None:
        """The SDK is imported for a process's first entry, which a worker may never have."""
        try:  # not unobserved, or a call that a finalizer makes meanwhile would go untaped
            from softprobe_otel.tape.exporter import DependencySpan, SpanOrigin, TapeExporter
        except Exception:  # Python is shutting down, or the call has come in the middle of that very import
            self._journal.add(entry)
            return
        plan, export = self._plan, TapeExporter(self._journal).export
        origin = SpanOrigin(plan.episode_id, plan.mode, int(plan.trace_id, 16), plan.started_wall_ns)
        self._export = lambda entry: export((DependencySpan(entry, "recorded", origin),))
        self._export(entry)

    def _response(self, answer: Answer) -> Response:
        scrubber, body = self.scrubber, answer.body
        head = encode_head(answer.head) if answer.head else b""
        if body is not None and (data := self._clean_document(answer, body, head)):
            response = Response(answer.runtime_type, Raw(head) if head else NOTHING, inline(data))
            if type(body) is Spool:
                response.chunks = pack_sizes(body.sizes)
            return response
        response = Response(answer.runtime_type, coding=answer.coding, end=answer.end)
        if isinstance(body, bytes) and not answer.coding and len(body) <= INLINE_LIMIT and body.startswith(_JSON):
            scrubbed = scrubber.scrub(scrubber.scrub_json_paths(body))
            response.body, response.redacted = self._store.put(scrubbed), scrubbed != body
        elif body is not None:
            whole = answer.end == "complete" and answer.error is None
            spool, response.redacted, response.decoded = scrubber.scrub_body(_spool(body), answer.coding, whole=whole)
            response.body, response.chunks = self._put(spool), pack_sizes(spool.sizes)
        if answer.attachments:
            response.attachments = {
                scrubber.scrub_text(name): self._attached(data) for name, data in answer.attachments.items()
            }
        if answer.error is not None:
            response.error = self._put(scrubber.scrub(answer.error))
        if head:
            response.head = Raw(scrubber.scrub_json(head))
        return response

    def _clean_document(self, answer: Answer, body: bytes | Spool, head: bytes) -> bytes | None:
        """Most answers are small JSON with no secret, and one search of body and head together shows it."""
        if answer.coding or answer.attachments or answer.error is not None or answer.end != "complete":
            return None
        data = body if isinstance(body, bytes) else body.read() if body.size <= INLINE_LIMIT else b""
        if len(data) > INLINE_LIMIT or not is_one_document(data) or self.scrubber.secrets.redact.spelled:
            return None
        return None if self.scrubber.find(b"%b\n%b" % (data, head) if head else data) else data

    def _attached(self, data: bytes | Spool) -> Payload:
        """One that came whole is stored from memory, so that a large file which a call changes again is a delta."""
        scrubbed = self.scrubber.scrub_body(_spool(data)).body
        return self._put(scrubbed.read() if isinstance(data, bytes) else scrubbed)

    def _put(self, data: bytes | Spool) -> Payload:
        if (data.size if isinstance(data, Spool) else len(data)) <= INLINE_LIMIT:
            return self._store.put(data)
        with unobserved():
            return self._store.put(data)

    def remember(self, more: Setup) -> None:
        if (spelled := encode_sorted(more)) not in self._remembered:
            self._remembered.add(spelled)
            self._journal.add_setup(more)

    def agree(self, value: str, *, issued_as: str | None) -> str | None:
        subject = hmac.digest(self._plan.trace_id.encode(), value.encode(errors="surrogatepass"), "sha256")
        label = (issued_as and "".join(letter if letter.isalnum() else "_" for letter in issued_as[:40])) or issued_as
        if label and self._plan.out:  # the tape that is being replayed has numbered its own from 1
            label += f"_{self._plan.trace_id[:6]}"
        agreed = self._run_state.number(subject[:16].hex().encode(), label)
        return placeholders.placeholder("issued", agreed[1], agreed[0]) if agreed else None

    def scrub_earlier(self, value: str, placeholder: str) -> None:
        if self._late is None:
            from softprobe_otel.episodes.late_secrets.journal import JournalScrubber

            self._late = JournalScrubber(self._plan, self._path, self._journal, self._run_state)
        if self._late.learnt(value, placeholder):
            self._store = FolderStore(self._store.folder)

    def close(self) -> None:
        self._journal.close()


_JSON = (b"{", b"[", b'"')


def _spool(data: bytes | Spool) -> Spool:
    return data if isinstance(data, Spool) else Spool((data,))
