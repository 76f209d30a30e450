"""The variables that configure export. Every episode imports this module, so it stays light."""

import os

OTLP_ENDPOINTS = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
_SWITCHES = (*OTLP_ENDPOINTS, "OTEL_TRACES_EXPORTER", "SOFTPROBE_BASE_URL", "SOFTPROBE_OTLP_ENDPOINT")


def export_is_configured() -> bool:
    """Return whether the environment may name a place to send spans to."""
    return any(os.environ.get(name, "") not in ("", "none") for name in _SWITCHES)


def is_configured_endpoint(endpoint: str) -> bool:
    """Return whether an OTEL_EXPORTER_OTLP_*ENDPOINT variable names this URL, or this `host:port` for gRPC."""
    for signal in ("", "TRACES_", "METRICS_", "LOGS_"):
        if url := os.environ.get(f"OTEL_EXPORTER_OTLP_{signal}ENDPOINT", "").strip().rstrip("/"):
            paths = () if signal else ("traces", "metrics", "logs")
            if endpoint.rstrip("/") in (url, url.rpartition("://")[2], *(f"{url}/v1/{path}" for path in paths)):
                return True
    return False
