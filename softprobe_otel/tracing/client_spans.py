"""Sends httpx requests through opentelemetry-instrumentation-httpx, for its CLIENT span and its `traceparent`.

Its instrumentor is never switched on: that is the application's to do, and its removal takes off whichever patch is
outermost. Its transport is put around the client's own instead, and the span that it starts is the dependency's span.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from opentelemetry.metrics import NoOpMeterProvider
from opentelemetry.trace import NoOpTracer, ProxyTracer

from softprobe_otel._util.unobserved import unobserved
from softprobe_otel.instrumentor import Instrumentor
from softprobe_otel.tracing import application_provider

if TYPE_CHECKING:
    from softprobe_otel.tracing.span_observer import SpanObserver
    from softprobe_otel.tracing.spans import PendingSpan

_OFFICIAL = "opentelemetry.instrumentation.httpx"

current_hop: ContextVar[Hop | None] = ContextVar("softprobe_hop", default=None)


class ClientSpans(Instrumentor):
    """Puts a `Hop` around the transport of each httpx request."""

    observer_here: Callable[[], SpanObserver | None]

    def patchers(self) -> Mapping[str, Callable[[Any], None]]:
        """Return the patchers for httpx and httpx2."""
        return {"httpx": self._patch, "httpx2": self._patch}

    def _patch(self, httpx: Any) -> None:
        for client, transport, method in (
            (httpx.Client, httpx.HTTPTransport, "handle_request"),
            (httpx.AsyncClient, httpx.AsyncHTTPTransport, "handle_async_request"),
        ):
            if hasattr(client, "_transport_for_url"):  # without it, the gate's span is the CLIENT span
                self.wrap(client, "_transport_for_url", functools.partial(self._choose, httpx, transport, method))

    def _choose(self, httpx: Any, network: type, method: str, wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        transport = wrapped(*args, **kwargs)
        observer = self.observer_here()
        if observer is None or not isinstance(transport, network) or _has_client_spans(getattr(transport, method)):
            return transport
        return Hop(observer, transport, httpx.__name__)


def _has_client_spans(method: Any) -> bool:
    """Return whether the application has switched the official instrumentor on, with somewhere to send spans."""
    while method is not None:
        wrapper = getattr(method, "_self_wrapper", None)
        if isinstance(wrapper, functools.partial) and wrapper.func.__module__.startswith(_OFFICIAL):
            tracer = wrapper.keywords.get("tracer")
            if isinstance(tracer, ProxyTracer):
                return application_provider() is not None
            return not isinstance(tracer, NoOpTracer)
        method = getattr(method, "__wrapped__", None)
    return False


class Hop:
    """One HTTP request. It acts as the transport for httpx, and as the span for the official instrumentation."""

    def __init__(self, observer: SpanObserver, transport: Any, library: str) -> None:
        self.observer = observer
        self.transport = transport
        self.pending: PendingSpan | None = None
        self.reported: dict[str, Any] = {}
        self.status = 0
        self.error_type = ""
        self.claimed = False  # by a call at the gate; beneath a tool there is none
        self.under_way = True
        self.then: Callable[[], None] | None = None
        self._library = library

    def __getattr__(self, name: str) -> Any:
        return getattr(self.transport, name)

    def handle_request(self, request: Any) -> Any:
        """Send the request through the official instrumentation."""
        with self._as_current(request):
            return self._answered(_official("Sync", self._library).handle_request(request))

    async def handle_async_request(self, request: Any) -> Any:
        """Send the request through the official async instrumentation."""
        with self._as_current(request):
            return self._answered(await _official("Async", self._library).handle_async_request(request))

    def _answered(self, response: Any) -> Any:
        self.status = response.status_code
        return response

    @contextlib.contextmanager
    def _as_current(self, request: Any) -> Iterator[None]:
        token = current_hop.set(self)
        try:
            yield
        except BaseException as error:
            self.error_type = type(error).__qualname__
            raise
        finally:
            with contextlib.suppress(ValueError):  # the garbage collector is closing a coroutine
                current_hop.reset(token)
            self.under_way = False
            self.observer.hop_ended(self, request)

    def __enter__(self) -> Hop:
        self.pending = self.observer.start_client_span()
        self.pending.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        if self.pending is not None:
            self.pending.__exit__()

    def is_recording(self) -> bool:
        """Return whether response headers are captured: nothing else is wanted, and reading them is slow."""
        return self.observer.captures_response_headers

    def set_attribute(self, key: str, value: Any) -> None:
        """Keep an attribute that the official instrumentation reports."""
        self.reported[key] = value

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        """Keep several reported attributes."""
        self.reported.update(attributes)

    def set_status(self, *_: object) -> None:
        """Ignore the reported status, which follows from the status code."""


class _ToCurrentHop:
    """The provider, tracer and pool of the official transport, which all requests share since making one is slow."""

    def get_tracer(self, *_: object, **__: object) -> _ToCurrentHop:
        return self

    def start_as_current_span(self, name: str, *, attributes: Mapping[str, Any], **_: object) -> Any:
        hop: Any = current_hop.get()
        hop.reported.update(attributes)
        return hop

    def handle_request(self, request: Any) -> Any:
        hop: Any = current_hop.get()
        return hop.transport.handle_request(request)

    def handle_async_request(self, request: Any) -> Any:
        hop: Any = current_hop.get()
        return hop.transport.handle_async_request(request)


@functools.cache
def _official(flavour: str, library: str) -> Any:
    """Return the official transport.

    It is imported on first use: it imports both httpx and httpx2, after which one can no longer stand in for the other.
    """
    with unobserved():
        name = f"{flavour}OpenTelemetryTransport{'Httpx2' if library == 'httpx2' else ''}"
        transport = getattr(importlib.import_module(_OFFICIAL), name)
        return transport(_ToCurrentHop(), tracer_provider=_ToCurrentHop(), meter_provider=NoOpMeterProvider())
