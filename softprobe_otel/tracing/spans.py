"""A span of ours, from its start until it is handed over."""

from __future__ import annotations

import os
import random
from typing import TYPE_CHECKING, Any

from opentelemetry import context as otel_context
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.trace import NonRecordingSpan, Span, SpanContext, SpanKind, set_span_in_context

from softprobe_otel._util.forks import renew_in_forked_children

if TYPE_CHECKING:
    from contextvars import Token

    from opentelemetry.context import Context


class _Ids(IdGenerator):
    """The SDK's generator draws from the program's `random`, and would shift a seeded sequence."""

    def __init__(self) -> None:
        self.renew_after_fork()
        renew_in_forked_children(self)

    def renew_after_fork(self) -> None:
        self._random = random.Random(os.urandom(16))

    def generate_span_id(self) -> int:
        return self._random.getrandbits(64) or 1

    def generate_trace_id(self) -> int:
        return self._random.getrandbits(128) or 1


ids = _Ids()


class PendingSpan:
    """A span that has not been sent yet.

    Its name and attributes stay here until it ends, so that they can be scrubbed once more before anyone sees them.

    `span` is the application's, when that has a provider. Otherwise it only carries the ids.
    """

    __slots__ = ("_token", "attributes", "end_ns", "error", "kind", "name", "parent", "sampled", "span", "start_ns")

    def __init__(self, span: Span, parent: SpanContext | None, name: str, kind: SpanKind, start_ns: int) -> None:
        self.span = span
        self.parent = parent
        self.name = name
        self.kind = kind
        self.start_ns = self.end_ns = start_ns
        self.sampled = span.get_span_context().trace_flags.sampled
        self.attributes: dict[str, Any] = {}
        self.error: str | None = None  # the description of an error status

    def fail(self, error_type: str, description: str = "") -> None:
        """Mark the span as failed. An exception's message is payload, so it is never the description."""
        self.attributes["error.type"] = error_type
        self.error = description

    def child(self, name: str) -> PendingSpan:
        """Return a child span with no duration, at this one's end."""
        own = self.span.get_span_context()
        context = SpanContext(own.trace_id, ids.generate_span_id(), False, own.trace_flags, own.trace_state)
        return PendingSpan(NonRecordingSpan(context), own, name, SpanKind.INTERNAL, self.end_ns)

    def __enter__(self) -> None:
        self._token: Token[Context] = otel_context.attach(set_span_in_context(self.span))

    def __exit__(self, *_: object) -> None:
        otel_context.detach(self._token)
