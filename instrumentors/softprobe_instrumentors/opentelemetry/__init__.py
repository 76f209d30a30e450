"""Keeps OpenTelemetry's exports off the tape, and lets only the user's own leave during a replay.

Exporters are known by their classes. A suppression key would not do: any code may set one around an ordinary call.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any
from urllib.parse import urlsplit

from softprobe_instrumentors.opentelemetry.ownership import endpoint_of, is_users, is_vendors
from softprobe_otel._util import is_unobserved, listen_to_audit_events
from softprobe_otel.guard import internet_address
from softprobe_otel.instrumentor import Category, Episode, Instrumentor, unobserved
from softprobe_otel.tracing import application_provider, follow

_OTLP_MODULES = {
    f"opentelemetry.exporter.otlp.proto.{protocol}.{module}": f"OTLP{signal}Exporter"
    for protocol in ("http", "grpc")
    for module, signal in (
        ("trace_exporter", "Span"),
        ("metric_exporter", "Metric"),
        ("log_exporter", "Log"),
        ("_log_exporter", "Log"),
    )
}
# For each module: a class that calls an exporter, the method that does, and the field that holds the exporter.
_PROCESSORS = {
    "opentelemetry.sdk.trace.export": ("SimpleSpanProcessor", "on_end", "span_exporter"),
    "opentelemetry.sdk.logs._internal.export": ("SimpleLogRecordProcessor", "on_emit", "_exporter"),
    "opentelemetry.sdk.metrics._internal.export": ("PeriodicExportingMetricReader", "_receive_metrics", "_exporter"),
}

_episodes: list[Episode] = []
_queued_in_replay: weakref.WeakSet[Any] = weakref.WeakSet()  # batch processors
# The class of the private exporter that is running, "" beneath one of the user's, and None outside any export.
_private_exporter: ContextVar[str | None] = ContextVar("softprobe_private_exporter", default=None)
_allowed_port: ContextVar[int | None] = ContextVar("softprobe_allowed_export_port", default=None)


class OpenTelemetryInstrumentor(Instrumentor):
    """Lets the user's telemetry pass, mutes a library's during a replay, and follows the global tracer provider."""

    def patchers(self) -> Mapping[str, Callable[[Any], None]]:
        """Return the patchers for the OTLP exporters, and for the SDK's processors, which cover all other exporters."""
        return {
            **dict.fromkeys(_OTLP_MODULES, self._patch_otlp),
            **dict.fromkeys(_PROCESSORS, self._patch_processor),
            "opentelemetry.sdk._shared_internal": self._patch_batch_processor,
            "opentelemetry.trace": self._watch_provider,
        }

    def _patch_otlp(self, module: Any) -> None:
        exporter = vars(module).get(_OTLP_MODULES[module.__name__])
        if getattr(exporter, "__module__", "") == module.__name__:  # and not imported from a newer name
            self.wrap(exporter, "export", functools.partial(_export, module))
            for method in vars(exporter).keys() & {"__init__", "shutdown"}:
                self.wrap(exporter, method, _unobserved)

    def _patch_processor(self, module: Any) -> None:
        name, method, field = _PROCESSORS[module.__name__]
        self.wrap(getattr(module, name), method, functools.partial(_process, field))

    def _patch_batch_processor(self, module: Any) -> None:
        self.wrap(module.BatchProcessor, "_export", functools.partial(_process, "_exporter"))
        self.wrap(module.BatchProcessor, "emit", _queue)

    def _watch_provider(self, trace: Any) -> None:
        # The private one is also reached by a name that was imported before we were.
        name = "_set_tracer_provider" if hasattr(trace, "_set_tracer_provider") else "set_tracer_provider"
        self.wrap(trace, name, _set_provider)

    @contextlib.contextmanager
    def attached_to(self, episode: Episode) -> Iterator[None]:
        """Watch exports while an episode runs. What a library has queued in a replay is dropped before that ends."""
        _episodes.append(episode)
        try:
            yield
        finally:
            try:
                for processor in list(_queued_in_replay) if episode.plan.is_isolated else ():
                    _queued_in_replay.discard(processor)
                    if not is_users(processor) or is_vendors(processor._exporter):
                        processor.force_flush()
            finally:
                _episodes.remove(episode)


def _replays() -> list[Episode]:
    """An exporter's thread is in no episode, and one batch may hold the spans of several, so any replay counts."""
    return [episode for episode in _episodes.copy() if episode.plan.is_isolated]


def _set_provider(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    before = application_provider()
    wrapped(*args, **kwargs)
    with unobserved():
        for episode in _episodes.copy() if application_provider() is not before else ():
            follow(episode)


def _unobserved(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with unobserved():
        return wrapped(*args, **kwargs)


def _queue(wrapped: Any, processor: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if _replays():
        _queued_in_replay.add(processor)
    return wrapped(*args, **kwargs)


@contextlib.contextmanager
def _exporting(private_exporter: str | None) -> Iterator[None]:
    token, port_token = _private_exporter.set(private_exporter), _allowed_port.set(None)
    try:
        with unobserved():
            yield
    finally:
        _private_exporter.reset(token)
        _allowed_port.reset(port_token)


def _process(field: str, wrapped: Any, processor: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A private exporter of unknown kind still runs, since it may only print or collect. It cannot connect."""
    is_private = bool(_replays()) and _private_exporter.get() != "" and not is_users(processor)
    if is_private:
        _add_audit_hook()
    with _exporting(type(getattr(processor, field, processor)).__name__ if is_private else ""):
        return wrapped(*args, **kwargs)


def _export(module: Any, wrapped: Any, exporter: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    outer = _private_exporter.get()
    is_allowed = outer == "" or (outer is None and is_unobserved())  # this package's own sender is unobserved
    if _replays() and (is_vendors(exporter) or not (is_allowed or is_users(exporter))):
        endpoint = endpoint_of(exporter)
        parts = urlsplit(endpoint if "://" in endpoint else f"http://{endpoint}")
        if _is_muted(type(exporter).__name__, parts.scheme, parts.netloc.rpartition("@")[2], parts.path):
            return next(kind for name, kind in vars(module).items() if name.endswith("ExportResult")).SUCCESS
    with _exporting(""):
        return wrapped(*args, **kwargs)


@functools.cache
def _add_audit_hook() -> None:
    sends = dict.fromkeys(("socket.connect", "socket.sendto", "socket.sendmsg"), lambda _, to: _refuse_if_private(to))
    listen_to_audit_events({**sends, "socket.getaddrinfo": lambda host, port, *_: _refuse_if_private((host, port))})


def _refuse_if_private(address: Any) -> None:
    if (exporter := _private_exporter.get()) and isinstance(address, tuple):
        target = internet_address(*address[:2])
        if target.is_number and target.port == _allowed_port.get():
            return
        if _is_muted(exporter, "http", str(target), ""):
            raise ConnectionRefusedError(errno.ECONNREFUSED, "muted during a replay")
        _allowed_port.set(target.port)  # the connection that follows a lookup is to a number


def _is_muted(exporter: str, scheme: str, address: str, path: str) -> bool:
    """Return whether a private export is to be dropped, which it is unless every replay has a `live` rule for it."""
    operation, is_muted = f"POST {scheme}://{address}{path}", False
    with unobserved():
        for episode in _replays():
            if not episode.policy.live.cover(Category.HTTP_CLIENT, operation):
                is_muted = True
                episode.gate.touch(Category.HTTP_CLIENT.value, operation, "simulated", "")
                episode.note(f"muted a private {exporter}; to let it send, add --live http:{address}")
    return is_muted
