"""Dependency spans, and the exporter that writes them to a tape."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, Status, StatusCode, TraceFlags

from softprobe_otel.tape.format import Entry
from softprobe_otel.tape.span_names import SCOPE, dependency_attributes
from softprobe_otel.tape.writer import Journal

_SUCCESS = SpanExportResult.SUCCESS


class SpanOrigin(NamedTuple):
    """The facts about a run that all its dependency spans share."""

    episode_id: str
    mode: str
    trace_id: int
    started_wall_ns: int


class DependencySpan(ReadableSpan):
    """A finished call.

    It is built here and not by a tracer, so no sampler, limit or OTEL_SDK_DISABLED can drop or shorten it.
    The standard fields are filled in when an exporter first asks for one.
    """

    def __init__(self, entry: Entry, provider: str, origin: SpanOrigin) -> None:
        self.entry = entry
        self.provider = provider
        self.origin = origin

    def __getattr__(self, name: str) -> Any:
        if "_name" in vars(self) or name.startswith("__"):
            raise AttributeError(name)
        entry, origin = self.entry, self.origin
        start = origin.started_wall_ns + entry.start_us * 1000
        span_id = int.from_bytes(os.urandom(8))  # the SDK's generator would advance the program's `random`
        super().__init__(
            name=entry.operation,
            context=SpanContext(origin.trace_id, span_id, False, TraceFlags(TraceFlags.SAMPLED)),
            resource=Resource.get_empty(),
            attributes=dependency_attributes(
                entry, entry.request.canonical_digest, self.provider, origin.episode_id, origin.mode
            ),
            status=Status(StatusCode.ERROR if entry.response.error else StatusCode.UNSET),
            start_time=start,
            end_time=start + entry.duration_us * 1000,
            instrumentation_scope=InstrumentationScope(SCOPE),
        )
        return getattr(self, name)


class TapeExporter(SpanExporter):
    """Writes each dependency span to the journal before it returns. A write that fails raises."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        """Append the entry of each dependency span to the journal, and skip other spans."""
        for span in spans:
            if type(span) is DependencySpan:
                self._journal.add(span.entry)
        return _SUCCESS

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        """Return True, since nothing is buffered."""
        return True

    def shutdown(self) -> None:
        """Close the journal."""
        self._journal.close()
