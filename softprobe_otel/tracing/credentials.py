"""The variables that configure export. Every episode imports this module, so it stays light."""

import os
from urllib.parse import unquote

OTLP_ENDPOINTS = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
_SWITCHES = (*OTLP_ENDPOINTS, "OTEL_TRACES_EXPORTER", "SOFTPROBE_BASE_URL", "SOFTPROBE_OTLP_ENDPOINT")


def export_is_configured() -> bool:
    """Whether the environment may name a place to send spans to."""
    return any(os.environ.get(name, "") not in ("", "none") for name in _SWITCHES)


def is_exporter_variable(name: str) -> bool:
    """These belong to the machine, not to the run: a tape never lists them, and replay never sets them."""
    return name.startswith(("SOFTPROBE_", "OTEL_EXPORTER_"))


def exporter_header_values(name: str, value: str) -> list[str]:
    """The credentials in an exporter's `key=value,key=value` list of headers; none for any other variable."""
    if not (is_exporter_variable(name) and name.endswith("_HEADERS")):
        return []
    return [unquote(pair.partition("=")[2] or pair).strip().rpartition(" ")[2] for pair in value.split(",")]
