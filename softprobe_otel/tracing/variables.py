"""The variables that configure export. Every episode imports this module, so it stays light."""

import os

OTLP_ENDPOINTS = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
_SWITCHES = (*OTLP_ENDPOINTS, "OTEL_TRACES_EXPORTER", "SOFTPROBE_BASE_URL", "SOFTPROBE_OTLP_ENDPOINT")


def export_is_configured() -> bool:
    """Return whether the environment may name a place to send spans to."""
    return any(os.environ.get(name, "") not in ("", "none") for name in _SWITCHES)
