"""Delivers batches to one destination, through OpenTelemetry's own exporters."""

from __future__ import annotations

import contextlib
import importlib
import logging
import random
import sys
import threading
from collections.abc import Sequence
from typing import Any

from opentelemetry.instrumentation.utils import suppress_instrumentation
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanLimits
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SpanExporter, SpanExportResult
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Status, StatusCode

from softprobe_otel._util.forks import renew_in_forked_children
from softprobe_otel.tape import span_names
from softprobe_otel.tracing.settings import Destination, ExportSettings
from softprobe_otel.tracing.spans import PendingSpan

_MODULES = {
    "http/protobuf": "opentelemetry.exporter.otlp.proto.http.trace_exporter",
    "grpc": "opentelemetry.exporter.otlp.proto.grpc.trace_exporter",
}
_IMPORTED_LATE = {
    "http/protobuf": ("requests", "netrc", "encodings.idna"),
    "grpc": ("grpc._channel", "grpc.experimental"),
}
_RETRYING_MODULES = ("opentelemetry.exporter.otlp.common.http", "opentelemetry.exporter.otlp.proto.grpc.exporter")
_LOGGERS = (*_MODULES.values(), *_RETRYING_MODULES, "opentelemetry.util.re")
_SCOPE = InstrumentationScope(span_names.SCOPE)
_UNSET = Status(StatusCode.UNSET)
_LONGEST_VALUE = 2048


class DeliveryError(Exception):
    """A batch did not arrive. The message holds no credential."""


class _LogCapture(logging.Filter, threading.local):
    """Keeps what the exporters log on our threads out of the program's logs: it may quote a header."""

    active = False
    messages: list[str] = []  # the first and the last

    def filter(self, record: logging.LogRecord) -> bool:
        if self.active and record.levelno >= logging.WARNING:
            self.messages = [*self.messages[:1], record.getMessage()]
        return not self.active


_log_capture = _LogCapture()


class Exporter:
    """Sends batches of spans to one destination. Calling it raises DeliveryError if a batch is lost."""

    def __init__(self, destination: Destination, settings: ExportSettings, resource: Resource) -> None:
        self._destination = destination
        self._settings = settings
        self._resource = resource
        self._longest = min(SpanLimits().max_span_attribute_length or _LONGEST_VALUE, _LONGEST_VALUE)
        self._exporter: SpanExporter | None = None
        # Imported now: on the sending thread, a fork, an episode's start or the exit could catch an import half done.
        for name in _IMPORTED_LATE.get(destination.protocol, ()):
            with contextlib.suppress(ImportError):
                importlib.import_module(name)
        self._module: Any = destination.protocol in _MODULES and importlib.import_module(_MODULES[destination.protocol])
        for module in map(sys.modules.get, _RETRYING_MODULES):
            if getattr(module, "random", None) is random:  # each export draws a jitter from the program's sequence
                vars(module)["random"] = random.SystemRandom()
        for name in _LOGGERS:
            logging.getLogger(name).addFilter(_log_capture)
        renew_in_forked_children(self)

    def renew_after_fork(self) -> None:
        """Drop the parent's exporter without closing its connections."""
        self._inherited, self._exporter = self._exporter, None  # its connections are the parent's, to use and to close

    def __call__(self, batch: Sequence[PendingSpan]) -> None:
        _log_capture.active = True
        try:
            self._exporter = self._exporter or self._open()
            _log_capture.messages = []
            with suppress_instrumentation():  # or the official requests instrumentor would trace the export
                if self._exporter.export([*map(self._readable, batch)]) is SpanExportResult.SUCCESS:
                    return
            cause = " ".join(_log_capture.messages)
        except Exception as error:
            cause = repr(error)
        raise DeliveryError(self._settings.without_credentials(cause))

    def _open(self) -> Any:
        destination = self._destination
        if destination.protocol == "console":
            return ConsoleSpanExporter(out=sys.stderr)
        if not destination.key:
            return self._module.OTLPSpanExporter(endpoint=destination.endpoint or None)
        session = importlib.import_module("requests").Session()
        session.auth = self._authorise
        return self._module.OTLPSpanExporter(endpoint=destination.endpoint, session=session)

    def _authorise(self, request: Any) -> Any:
        # The exporter adds the standard variables' headers, which are another backend's credentials.
        for name in self._settings.standard_header_names():
            request.headers.pop(name, None)
        request.headers["Authorization"] = f"Bearer {self._destination.key}"
        return request

    def _shortened(self, pending: PendingSpan) -> dict[str, Any]:
        longest = None if pending.name == span_names.PIECE_SPAN else self._longest
        return {key: _encodable(value, longest) for key, value in pending.attributes.items()}

    def _readable(self, pending: PendingSpan) -> ReadableSpan:
        return ReadableSpan(
            name=_encodable(pending.name, _LONGEST_VALUE),
            context=pending.span.get_span_context(),
            parent=pending.parent,
            resource=self._resource,
            attributes=self._shortened(pending),
            kind=pending.kind,
            status=_UNSET if pending.error is None else Status(StatusCode.ERROR, pending.error or None),
            start_time=pending.start_ns,
            end_time=pending.end_ns,
            instrumentation_scope=_SCOPE,
        )


def _encodable(value: Any, longest: int | None) -> Any:
    """Shorten a value, and replace what protobuf would refuse: a lone surrogate, or an integer of over 64 bits."""
    if type(value) is list:
        return [_encodable(item, longest) for item in value]
    if type(value) in (float, bool) or (type(value) is int and value.bit_length() < 64):
        return value
    return str(value)[:longest].encode(errors="replace").decode()
