"""Where each provider is, and its key. No other module reads a provider's variables."""

from __future__ import annotations

import ipaddress
import os
import re
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from softprobe_otel.evaluation.results import EvaluationStopped
from softprobe_otel.redaction.stand_ins import placeholders_behind

# provider: the variable for its address, the default address, and the variable for its key
_SETTINGS = {
    "openai": ("OPENAI_BASE_URL", "https://api.openai.com/v1", "OPENAI_API_KEY"),
    "anthropic": ("ANTHROPIC_BASE_URL", "https://api.anthropic.com", "ANTHROPIC_API_KEY"),
    "local": ("LOCAL_LLM_BASE_URL", "http://127.0.0.1:8080/v1", None),
}


@dataclass(frozen=True)
class Endpoint:
    """A provider's address and API key."""

    base_url: str = field(repr=False)  # which may hold a password
    host: str
    key: str = field(repr=False)


def base_url_of(provider: str) -> str:
    """Return a provider's base URL, or "" for an unknown provider."""
    variable, default, _ = _SETTINGS.get(provider, ("", "", None))
    url = _variable(variable) if variable else ""
    # Local servers are often set up under OpenAI's variable. But what is meant to stay local must not follow it away.
    if provider == "local" and not url and is_loopback(_host_of(shared := _variable("OPENAI_BASE_URL"))):
        url = shared
    return (url or default).rstrip("/")


def endpoint_of(provider: str) -> Endpoint:
    """Return a provider's address and key, or raise EvaluationStopped if one is missing or invalid."""
    if provider not in _SETTINGS:
        raise EvaluationStopped(
            "unavailable", "unknown_provider", f"{provider} is none of the providers: {', '.join(_SETTINGS)}"
        )
    url_variable, _, key_variable = _SETTINGS[provider]
    key = _variable(key_variable) if key_variable else ""
    if key_variable and (not key or placeholders_behind(key)):  # a replay lends a placeholder for a key that is absent
        raise EvaluationStopped("unavailable", "missing_key", f"{key_variable} is not set")
    if not re.fullmatch(r"[!-~]*", key):
        raise EvaluationStopped("unavailable", "invalid_key", f"{key_variable} holds a character that no key has")
    url = base_url_of(provider)
    if not (host := _host_of(url)):
        raise EvaluationStopped("unavailable", "invalid_base_url", f"{url_variable} is not an http:// or https:// URL")
    return Endpoint(url + "/v1" if provider == "local" and not urlsplit(url).path else url, host, key)


def is_loopback(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback address."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _host_of(url: str) -> str:
    try:
        parts = urlsplit(url)
        return (parts.hostname or "") if parts.scheme in ("http", "https") and parts.port != 0 else ""
    except ValueError:
        return ""
