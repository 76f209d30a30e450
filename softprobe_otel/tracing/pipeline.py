"""Starts our spans, and hands each finished one to the application's provider and to the configured destinations."""

from __future__ import annotations

from typing import Any

from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.sampling import DEFAULT_ON
from opentelemetry.trace import NonRecordingSpan, SpanContext, SpanKind, TraceFlags, get_current_span

from softprobe_otel._util.unobserved import unobserved
from softprobe_otel.tape.tape import Tape
from softprobe_otel.tracing import application_provider
from softprobe_otel.tracing.application import ApplicationProvider
from softprobe_otel.tracing.exporters import Exporter
from softprobe_otel.tracing.sender import Sender
from softprobe_otel.tracing.settings import Destination, ExportSettings, current_variables
from softprobe_otel.tracing.spans import PendingSpan, ids
from softprobe_otel.tracing.tape_archive import TapeArchive

_SAMPLED, _UNSAMPLED = TraceFlags(TraceFlags.SAMPLED), TraceFlags(TraceFlags.DEFAULT)
_pipelines: dict[object, Pipeline] = {}


def current_pipeline() -> Pipeline | None:
    """Return the pipeline for the current variables and provider, or None if there is nowhere to send a span."""
    variables, provider = current_variables(), application_provider()
    key = (variables, id(provider))  # the pipeline keeps the provider alive, which need not be hashable
    if (pipeline := _pipelines.get(key)) is None:
        with unobserved():
            pipeline = _pipelines.setdefault(key, Pipeline(ExportSettings(dict(variables)), provider))
    return pipeline if pipeline.application or pipeline.settings.destinations else None


class Pipeline:
    """Routes our spans to the application's provider and to the destinations that the environment names."""

    def __init__(self, settings: ExportSettings, provider: Any) -> None:
        self.settings = settings
        self._senders: dict[Destination, Sender] = {}
        self.application = None if provider is None else ApplicationProvider(provider, settings)
        # Made only for the sampler and the resource that the standard variables describe.
        self._defaults = TracerProvider(shutdown_on_exit=False, resource=_resource_of(provider))

    @property
    def senders(self) -> list[Sender]:
        """The senders for the destinations that the application's provider does not serve. Imports their exporters.

        It is decided anew each time: `opentelemetry-instrument` adds its exporter only after it has set the provider.
        """
        application, destinations = self.application, self.settings.destinations
        if application is not None and not all(destination.key for destination in destinations):
            standard = application.exports_elsewhere_only()
            destinations = [one for one in destinations if one.key or (standard and one.protocol != "console")]
        return [self._senders.get(destination) or self._add_sender(destination) for destination in destinations]

    def _add_sender(self, destination: Destination) -> Sender:
        with unobserved():
            resource = self._defaults.resource.merge(Resource(self.settings.resource_attributes))
            sender = Sender(str(destination), Exporter(destination, self.settings, resource), self.settings)
        return self._senders.setdefault(destination, sender)

    def start(self, name: str, kind: SpanKind, beneath: Context, start_ns: int) -> PendingSpan:
        """Start a span.

        `name` is shown to samplers and processors at once, so it must hold nothing that the program chose.
        """
        parent = get_current_span(beneath).get_span_context()
        if self.application:
            with unobserved():
                span = self.application.tracer.start_span(name, beneath, kind, start_time=start_ns)
            pending = PendingSpan(span, parent if parent.is_valid else None, name, kind, start_ns)
            pending.sampled = span.is_recording()
            return pending
        trace_id = parent.trace_id if parent.is_valid else ids.generate_trace_id()
        sampler = self._defaults.sampler
        if sampler is DEFAULT_ON:
            sampled = not parent.is_valid or parent.trace_flags.sampled
        else:
            sampled = sampler.should_sample(beneath, trace_id, name, kind).decision.is_sampled()  # type: ignore[no-untyped-call]
        flags = _SAMPLED if sampled else _UNSAMPLED
        context = SpanContext(trace_id, ids.generate_span_id(), False, flags, parent.trace_state)
        return PendingSpan(NonRecordingSpan(context), parent if parent.is_valid else None, name, kind, start_ns)

    def end(self, pending: PendingSpan) -> None:
        """Send a finished span, if it is sampled."""
        if not pending.sampled:
            return
        pending.attributes.update(self.settings.span_attributes)
        if self.application and pending.span.is_recording():
            with unobserved():
                self.application.end(pending, pending.span)
        for sender in self.senders:
            sender.add(pending)

    def send_tape(self, tape: Tape, episode: PendingSpan) -> None:
        """Send a tape as payload spans beneath the episode's span."""
        if self.application:
            self.application.send_tape(tape, episode)
        for sender in self.senders:
            sender.add_archive(TapeArchive(tape, episode))


def _resource_of(provider: Any) -> Resource | None:
    resource = getattr(provider, "resource", None)
    return resource if isinstance(resource, Resource) else None
