"""Tells the exporters that the user set up from those that a library keeps for its own usage data."""

from __future__ import annotations

import contextlib
import re
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from softprobe_otel.tracing import is_configured_endpoint

_GLOBAL_PROVIDERS = {
    "opentelemetry.trace": "_TRACER_PROVIDER",
    "opentelemetry.metrics._internal": "_METER_PROVIDER",
    "opentelemetry.logs._internal": "_LOGGER_PROVIDER",
    "opentelemetry._logs._internal": "_LOGGER_PROVIDER",
}
_VENDOR = re.compile(r"\btelemetry\.crewai\.com\b")  # some of its releases make their provider the global one
_SIGNAL_PATH = re.compile(r"/v1/(traces|metrics|logs)/?$")

_global_parts: weakref.WeakSet[Any] = weakref.WeakSet()


def endpoint_of(exporter: Any) -> str:
    """Return an OTLP exporter's URL, or its `host:port` for gRPC. Any other object has none."""
    endpoint = getattr(exporter, "_endpoint", "")
    return endpoint if isinstance(endpoint, str) else ""


def is_vendors(exporter: Any) -> bool:
    """Return whether an exporter sends to a host that is known to collect a library's usage data."""
    return bool(_VENDOR.search(endpoint_of(exporter)))


def is_users(part: Any) -> bool:
    """Return whether a processor or exporter belongs to a global provider, or sends to the user's own collector."""
    with contextlib.suppress(TypeError):  # it cannot be hashed or weakly referred to
        if part in _global_parts:
            return True
    endpoint = endpoint_of(part)
    for other in _parts_of_global_providers():
        if other is part:
            with contextlib.suppress(TypeError):
                _global_parts.add(part)
            return True
        # A provider for another signal, which was never made global, may share the collector.
        if endpoint and type(other).__name__ != type(part).__name__ and _base(endpoint_of(other)) == _base(endpoint):
            return True
    return bool(endpoint) and is_configured_endpoint(endpoint)


def _base(endpoint: str) -> str:
    return _SIGNAL_PATH.sub("", endpoint)


def _parts_of_global_providers() -> Iterator[Any]:
    """Yield the processors, readers and exporters that the global providers hold, however they wrap each other."""
    waiting = [getattr(sys.modules.get(module), name, None) for module, name in _GLOBAL_PROVIDERS.items()]
    seen: set[int] = set()
    while waiting:
        if id(part := waiting.pop()) not in seen and _is_part(part):
            seen.add(id(part))
            yield part
            for held in list(getattr(part, "__dict__", {}).values()):
                values = held.values() if type(held) is dict else held if type(held) in (list, tuple, set) else [held]
                waiting += list(values)


def _is_part(thing: object) -> bool:
    kind = type(thing)
    return hasattr(kind, "shutdown") or hasattr(kind, "export") or kind.__name__ == "SdkConfiguration"
