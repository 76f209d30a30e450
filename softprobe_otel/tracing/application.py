"""The application's own tracer provider, as a place to send spans to. Nothing of it is replaced."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import wrapt
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.trace import NonRecordingSpan, Span, Status, StatusCode, Tracer, set_span_in_context

from softprobe_otel.tape import span_names
from softprobe_otel.tape.tape import Tape
from softprobe_otel.tracing.sender import BATCH_BYTES, Sender, flush_all
from softprobe_otel.tracing.settings import ExportSettings
from softprobe_otel.tracing.spans import PendingSpan, ids
from softprobe_otel.tracing.tape_archive import PIECE_BYTES, TapeArchive

_SMALLEST_PIECE = 768


class ApplicationProvider:
    """Sends our spans through the application's tracer provider."""

    def __init__(self, provider: Any, settings: ExportSettings) -> None:
        self.provider = provider
        self.tracer = _with_our_ids(provider.get_tracer(span_names.SCOPE))
        self.before_shutdown: list[Callable[[], None]] = []
        self._unflushed = 0
        self._sender = Sender("the application's tracer provider", self._hand_over_and_flush, settings)
        self._processors = getattr(provider, "_active_span_processor", None)
        if self._processors is not None:
            # A processor of ours would come after the application's, which would have shut down by then.
            wrapt.wrap_function_wrapper(self._processors, "shutdown", self._shut_down)

    def _shut_down(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for callback in self.before_shutdown.copy():
            callback()
        flush_all(exiting=True)
        return wrapped(*args, **kwargs)

    def exports_elsewhere_only(self) -> bool:
        """Return whether it is certain that the provider does not send to the endpoint of the standard variables."""
        processors = getattr(self._processors, "_span_processors", None)
        if processors is None:
            return False
        exporters = [getattr(processor, "span_exporter", None) for processor in processors]
        kinds = [kind.__name__ for exporter in exporters for kind in type(exporter).__mro__]
        return all(exporter is not None for exporter in exporters) and "OTLPSpanExporter" not in kinds

    def end(self, pending: PendingSpan, span: Span) -> None:
        """Copy a finished span's name, attributes and status to the provider's span, and end that."""
        span.update_name(pending.name)
        span.set_attributes(pending.attributes)
        if pending.error is not None:
            span.set_status(Status(StatusCode.ERROR, pending.error or None))
        span.end(pending.end_ns)

    def send_tape(self, tape: Tape, episode: PendingSpan) -> None:
        """Send a tape as payload spans.

        The provider batches by count, so it is flushed before the pieces in it outgrow a receiver's limit.
        """
        longest = getattr(getattr(self.provider, "_span_limits", None), "max_span_attribute_length", None)
        fitting = PIECE_BYTES if longest is None else min(max(longest // 4 * 3, _SMALLEST_PIECE), PIECE_BYTES)
        archive = TapeArchive(tape, episode, fitting)
        if archive.size <= fitting and self._unflushed + archive.size < BATCH_BYTES // 4:
            self._unflushed += archive.size
            self._hand_over([piece for piece, _ in archive.pieces()])
        else:
            self._sender.add_archive(archive)
            self._sender.wake()

    def _hand_over(self, pieces: Sequence[PendingSpan]) -> None:
        for piece in pieces:
            parent = piece.parent and set_span_in_context(NonRecordingSpan(piece.parent))
            self.end(piece, self.tracer.start_span(piece.name, parent, start_time=piece.start_ns))

    def _hand_over_and_flush(self, pieces: Sequence[PendingSpan]) -> None:
        self._hand_over(pieces)
        if hasattr(self.provider, "force_flush"):
            self.provider.force_flush()
        self._unflushed = 0


def _with_our_ids(tracer: Any) -> Tracer:
    if type(getattr(tracer, "id_generator", None)) is RandomIdGenerator:
        tracer = copy.copy(tracer)
        tracer.id_generator = ids
    return tracer  # type: ignore[no-any-return]
