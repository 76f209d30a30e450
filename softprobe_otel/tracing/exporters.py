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
from softprobe_otel.tracing import names
from softprobe_otel.tracing.settings import Destination, Settings
from softprobe_otel.tracing.spans import PendingSpan

_MODULES = {
    "http/protobuf": "opentelemetry.exporter.otlp.proto.http.trace_exporter",
    "grpc": "opentelemetry.exporter.otlp.proto.grpc.trace_exporter",
}
_ENCODING = "softprobe_otel.tracing.encoding"
_IMPORTED_LATE = {
    "http/protobuf": ("requests", "netrc", "encodings.idna"),
    "grpc": ("grpc._channel", "grpc.experimental"),
}
_RETRYING_MODULES = ("opentelemetry.exporter.otlp.common.http", "opentelemetry.exporter.otlp.proto.grpc.exporter")
_LOGGERS = (*_MODULES.values(), *_RETRYING_MODULES, "opentelemetry.util.re")
_SCOPE = InstrumentationScope(names.SCOPE)
_UNSET = Status(StatusCode.UNSET)
_LONGEST_VALUE = 2048


class DeliveryError(Exception):
    """A batch did not arrive. The message holds no credential."""


class _Complaints(logging.Filter, threading.local):
    """Keeps what the exporters log on our threads out of the program's logs: it may quote a header."""

    listening = False
    heard: list[str] = []  # the first and the last

    def filter(self, record: logging.LogRecord) -> bool:
        if self.listening and record.levelno >= logging.WARNING:
            self.heard = [*self.heard[:1], record.getMessage()]
        return not self.listening


_complaints = _Complaints()


class Exporter:
    def __init__(self, destination: Destination, settings: Settings, resource: Resource) -> None:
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
        self._encoding: Any = destination.protocol == "http/protobuf" and importlib.import_module(_ENCODING)
        for module in map(sys.modules.get, _RETRYING_MODULES):
            if getattr(module, "random", None) is random:  # each export draws a jitter from the program's sequence
                vars(module)["random"] = random.SystemRandom()
        for name in _LOGGERS:
            logging.getLogger(name).addFilter(_complaints)
        renew_in_forked_children(self)

    def renew_after_fork(self) -> None:
        self._inherited, self._exporter = self._exporter, None  # its connections are the parent's, to use and to close

    def __call__(self, batch: Sequence[PendingSpan]) -> None:
        _complaints.listening = True
        try:
            self._exporter = self._exporter or self._open()
            _complaints.heard = []
            with suppress_instrumentation():  # or the official requests instrumentor would trace the export
                if self._export(self._exporter, batch):
                    return
            cause = " ".join(_complaints.heard)
        except Exception as error:
            cause = repr(error)
        raise DeliveryError(self._settings.without_credentials(cause))

    def _export(self, exporter: Any, batch: Sequence[PendingSpan]) -> bool:
        # The HTTP exporter's client takes bytes. It is private, so without it the exporter does the encoding.
        send = self._encoding and getattr(getattr(exporter, "_client", None), "export", None)
        if send:
            bare = [self._readable(draft, None) for draft in batch]
            return bool(send(self._encoding.encode(bare, [draft.attributes for draft in batch], self._longest)).success)
        return exporter.export([self._readable(d, self._shortened(d)) for d in batch]) is SpanExportResult.SUCCESS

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

    def _shortened(self, draft: PendingSpan) -> dict[str, Any]:
        longest = None if draft.name == names.PIECE_SPAN else self._longest
        return {key: value[:longest] if type(value) is str else value for key, value in draft.attributes.items()}

    def _readable(self, draft: PendingSpan, attributes: dict[str, Any] | None) -> ReadableSpan:
        return ReadableSpan(
            name=draft.name[:_LONGEST_VALUE],
            context=draft.span.get_span_context(),
            parent=draft.parent,
            resource=self._resource,
            attributes=attributes,
            kind=draft.kind,
            status=_UNSET if draft.error is None else Status(StatusCode.ERROR, draft.error or None),
            start_time=draft.start_ns,
            end_time=draft.end_ns,
            instrumentation_scope=_SCOPE,
        )
