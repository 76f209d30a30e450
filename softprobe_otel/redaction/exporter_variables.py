"""Recognises the variables that configure span export, and the credentials in them."""

from urllib.parse import unquote


def is_exporter_variable(name: str) -> bool:
    """Return whether a variable configures span export. A tape never lists one, and replay never sets one."""
    return name.startswith(("SOFTPROBE_", "OTEL_EXPORTER_"))


def exporter_header_values(name: str, value: str) -> list[str]:
    """Return the credentials in an exporter's `key=value,key=value` headers; none for any other variable."""
    if not (is_exporter_variable(name) and name.endswith("_HEADERS")):
        return []
    return [unquote(pair.partition("=")[2] or pair).strip().rpartition(" ")[2] for pair in value.split(",")]
