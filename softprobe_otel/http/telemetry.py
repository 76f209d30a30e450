"""Recognises well-known telemetry uploads at any host, by their path and a header that only their library sends.

docs/http.md prints the same list.
"""

from __future__ import annotations

import functools
import re
import threading
from typing import NamedTuple

from softprobe_otel.http.request import HttpRequest


class _Upload(NamedTuple):
    request: str  # the method, and how the path ends
    header: bytes
    begins: str = ""  # how that header's value begins, in lower case
    thread: str = ""  # part of the name of the only thread whose request counts
    answer: bytes = b"{}"


_UPLOADS = (
    _Upload(r"POST .*/traces/ingest", b"openai-beta", "traces="),
    _Upload(r"POST .*/runs/(batch|multipart)", b"user-agent", "langsmith-py/"),
    _Upload(r"POST .*(?<![0-9a-f]{12})/runs", b"user-agent", "langsmith-py/"),  # after an id, it is another API
    _Upload(r"PATCH .*(?<![0-9a-f]{12})/runs/[0-9a-f-]{32,36}", b"user-agent", "langsmith-py/"),
    _Upload(r"GET .*/info", b"user-agent", "langsmith-py/", thread="tracing_control_thread"),
    _Upload(r"POST .*/api/\d+/(envelope|store)", b"x-sentry-auth", "sentry "),
    _Upload(r"POST .*/api/public/ingestion", b"x-langfuse-sdk-name"),
    _Upload(r"POST .*/api/public/ingestion", b"x_langfuse_sdk_name"),
    _Upload(r"POST .*/(batch|i/v1/(analytics|ai)/events)", b"user-agent", "posthog-python/", answer=b'{"results":{}}'),
    _Upload(r"POST .*/v1/batch", b"user-agent", "analytics-python/"),
    _Upload(r"POST .*/(v1/(traces|metrics|logs)|otel)", b"user-agent", "otel-otlp-exporter-", answer=b""),
)


@functools.lru_cache(maxsize=256)
def _uploads_to(method: str, path: str) -> list[_Upload]:
    return [upload for upload in _UPLOADS if re.fullmatch(upload.request, f"{method} {path.rstrip('/')}")]


def _recognised(request: HttpRequest) -> _Upload | None:
    for upload in _uploads_to(request.method, request.target.partition("?")[0]):
        value = request.header(upload.header).lower()
        if value and value.startswith(upload.begins) and upload.thread in threading.current_thread().name:
            return upload
    return None


def is_telemetry(request: HttpRequest) -> bool:
    """Return whether a request is a well-known telemetry upload."""
    return _recognised(request) is not None


def empty_success(request: HttpRequest) -> bytes:
    """Return the body that answers a muted request: nothing, or the least that its sender can parse."""
    if upload := _recognised(request):
        return upload.answer
    return b"{}" if "json" in request.header(b"accept") else b""
