"""Lets the application's own telemetry pass, and notices when it sets its tracer provider.

Exporters are known by their classes. A suppression key would not do: any code may set one around an ordinary call.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from softprobe_otel.instrumentor import Episode, Instrumentor, unobserved
from softprobe_otel.tracing import application_provider, follow

_OTLP = "opentelemetry.exporter.otlp.proto"
_EXPORTER = ("__init__", "export", "shutdown")
_SIGNALS = {
    "trace_exporter": "OTLPSpanExporter",
    "metric_exporter": "OTLPMetricExporter",
    "log_exporter": "OTLPLogExporter",
    "_log_exporter": "OTLPLogExporter",
}
# module: a class in it, and its methods that export. The SDK's processors cover exporters of any other kind.
_EXPORTING = {
    **{f"{_OTLP}.{way}.{module}": (name, _EXPORTER) for way in ("http", "grpc") for module, name in _SIGNALS.items()},
    "opentelemetry.sdk.trace.export": ("SimpleSpanProcessor", ("on_end",)),
    "opentelemetry.sdk._shared_internal": ("BatchProcessor", ("_export",)),
}


class OpenTelemetryInstrumentor(Instrumentor):
    """Keeps OpenTelemetry's exports off the tape, and follows the application's tracer provider."""

    _episodes: list[Episode] = []

    def patchers(self) -> Mapping[str, Callable[[Any], None]]:
        """Return the patchers for the SDK's processors and the OTLP exporters."""
        return self._patchers

    @functools.cached_property
    def _patchers(self) -> Mapping[str, Callable[[Any], None]]:
        exporting = {module: functools.partial(self._let_pass, *where) for module, where in _EXPORTING.items()}
        return {**exporting, "opentelemetry.trace": self._watch_provider}

    def _let_pass(self, name: str, methods: tuple[str, ...], module: Any) -> None:
        owner = vars(module).get(name)
        for method in methods if getattr(owner, "__module__", "") == module.__name__ else ():
            if method in vars(owner):
                self.wrap(owner, method, _unobserved)

    def _watch_provider(self, trace: Any) -> None:
        # The private one is also reached by a name that was imported before we were.
        self.wrap(
            trace,
            "_set_tracer_provider" if hasattr(trace, "_set_tracer_provider") else "set_tracer_provider",
            self._set,
        )

    def _set(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        before = application_provider()
        wrapped(*args, **kwargs)
        with unobserved():
            for episode in self._episodes.copy() if application_provider() is not before else ():
                follow(episode)

    @contextlib.contextmanager
    def attached_to(self, episode: Episode) -> Iterator[None]:
        """Give an episode spans if the application sets its provider while it runs."""
        self._episodes.append(episode)
        try:
            yield
        finally:
            self._episodes.remove(episode)


def _unobserved(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with unobserved():
        return wrapped(*args, **kwargs)
