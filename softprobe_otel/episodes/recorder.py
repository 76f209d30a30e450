"""Turns a finished call into a dependency span for the tape exporter."""

from __future__ import annotations

import re
from collections.abc import Callable

from msgspec import Raw

from softprobe_otel.episodes.calls import Answer, Call
from softprobe_otel.episodes.journal_writer import JournalWriter
from softprobe_otel.episodes.order.timeline import Times, as_steps
from softprobe_otel.redaction.own_fields import Document, document_of, document_of_attachment
from softprobe_otel.redaction.scrubber import Scrubber
from softprobe_otel.shared_state.plan import Plan
from softprobe_otel.tape.format import (
    INLINE_LIMIT,
    Category,
    Entry,
    Payload,
    Request,
    Response,
    encode_head,
)
from softprobe_otel.tape.spool import Spool, pack_sizes


class Recorder:
    """Scrubs a finished call's answer, stores its payloads, and exports its span to the tape."""

    def __init__(self, plan: Plan, writer: JournalWriter, scrubber: Scrubber) -> None:
        self._plan, self._journal, self._scrubber = plan, writer.journal, scrubber
        self._put, self.remember = writer.put, writer.remember
        self._export: Callable[[Entry], object] = self._export_first

    def record(
        self,
        call: Call,
        canonical: bytes,
        digest: str,
        answer: Answer,
        interval_ns: tuple[int, int],
        source: Entry | None = None,
        times: Times | None = None,
    ) -> None:
        """Write a call to the tape. `source` is the entry of another tape that gave the answer."""
        self._scrubber.secrets.refresh()
        started_ns, ended_ns = interval_ns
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
            response=self._response(answer, call.category),
            start_us=(started_ns - self._plan.started_ns) // 1000,
            duration_us=(ended_ns - started_ns) // 1000,
            strand=call.strand or "",
            timeline_us=as_steps(times) if times else None,
        )
        if source is not None:
            entry.duration_us, entry.under_other_writes = source.duration_us, source.under_other_writes
            entry.other_values = source.other_values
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

    def _response(self, answer: Answer, category: Category) -> Response:
        scrubber, body = self._scrubber, answer.body
        head = encode_head(answer.head) if answer.head else b""
        response = Response(answer.runtime_type, coding=answer.coding, end=answer.end)
        document = document_of(category, answer.runtime_type)
        if isinstance(body, bytes) and not answer.coding and len(body) <= INLINE_LIMIT and body.startswith(_JSON):
            scrubbed = scrubber.scrub(
                scrubber.scrub_json_paths(body) if document is Document.PAYLOAD else body, None, document
            )
            response.body, response.redacted = self._put(scrubbed), scrubbed != body
        elif body is not None:
            whole = answer.end == "complete" and answer.error is None
            spool, response.redacted, response.decoded = scrubber.scrub_body(
                _spool(body), answer.coding, whole=whole, document=document
            )
            response.body, response.chunks = self._put(spool), pack_sizes(spool.sizes)
        if answer.attachments:
            response.attachments = {
                self._attachment_name(name): self._attached(name, data) for name, data in answer.attachments.items()
            }
        if answer.error is not None:
            response.error = self._put(scrubber.scrub(answer.error))
        if head:
            response.head = Raw(scrubber.scrub_json(head, Document.HEAD))
        return response

    def _attachment_name(self, name: str) -> str:
        """A file's path may hold a secret. A plain word such as `stderr` is the tape's own."""
        return name if re.fullmatch(r"[a-z_]{1,16}", name) else self._scrubber.scrub_text(name)

    def _attached(self, name: str, data: bytes | Spool) -> Payload:
        """One that came whole is stored from memory, so that a large file which a call changes again is a delta."""
        scrubbed = self._scrubber.scrub_body(_spool(data), document=document_of_attachment(name)).body
        return self._put(scrubbed.read() if isinstance(data, bytes) else scrubbed)

    def close(self) -> None:
        """Close the journal."""
        self._journal.close()


_JSON = (b"{", b"[", b'"')


def _spool(data: bytes | Spool) -> Spool:
    return data if isinstance(data, Spool) else Spool((data,))
