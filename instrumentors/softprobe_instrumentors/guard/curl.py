"""curl_cffi, which connects through libcurl and so raises no audit event."""

import contextlib
import os
from typing import Any
from urllib.parse import urlsplit

from softprobe_instrumentors.guard.addresses import check_connection
from softprobe_instrumentors.guard.verdict import Patcher, Wrap, before
from softprobe_otel.episodes.addresses import Address, internet_address

_PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443}


def _address(url: str) -> Address:
    with contextlib.suppress(ValueError):  # libcurl has its own words for a bad one
        parts = urlsplit(url if "://" in url else f"http://{url}")
        return internet_address(parts.hostname, parts.port or _PORTS.get(parts.scheme))
    return Address("unknown-curl-target")


def _patch(wrap: Wrap, module: Any) -> None:
    """A transfer has several ways to start, some with no method to patch. Each request sets its URL first."""
    url_option = module.CurlOpt.URL

    def setting(_: Any, option: int, value: Any) -> None:
        if option == url_option and isinstance(value, str | bytes):
            check_connection(_address(os.fsdecode(value)), "curl_cffi")

    wrap(module.Curl, "setopt", before(setting))


PATCHERS: dict[str, Patcher] = {"curl_cffi.curl": _patch}
