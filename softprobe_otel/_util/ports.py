"""The port that a URL leaves out."""

DEFAULT_PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443}
