"""One POST, with no retry and no redirect, and what each failure means."""

from __future__ import annotations

import contextlib
import email.utils
import functools
import math
import re
import ssl
from collections.abc import Iterator
from typing import Any

import httpx
import msgspec

from softprobe_otel._util.clock import wall_ns
from softprobe_otel.evaluation.endpoints import Endpoint, is_loopback
from softprobe_otel.evaluation.providers.base import Post, not_a_reply
from softprobe_otel.evaluation.results import EvaluationStopped

_TIMEOUT = httpx.Timeout(300, connect=10)
_TOO_LONG = re.compile(
    r"context_length_exceeded|exceed_context_size|maximum context length|prompt is too long|context window", re.I
)
_NO_CREDIT = re.compile(r"insufficient_quota|billing_error|credit balance", re.I)


class Unbilled(EvaluationStopped):
    """The request never arrived, or was turned away before any model ran."""


@functools.cache
def _tls() -> ssl.SSLContext:
    return httpx.create_ssl_context()


def _client_options(endpoint: Endpoint) -> dict[str, Any]:
    # What is addressed to this machine must not leave it through a proxy.
    verify = _tls() if endpoint.base_url.lower().startswith("https") else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    return {"timeout": _TIMEOUT, "verify": verify, "trust_env": not is_loopback(endpoint.host)}


def send(endpoint: Endpoint, post: Post) -> dict[str, Any]:
    """Send the request and return the JSON reply, or raise EvaluationStopped."""
    with _translated(endpoint), httpx.Client(**_client_options(endpoint)) as client:
        return _reply_in(client.post(endpoint.base_url + post.path, headers=post.headers, json=post.body))


async def send_async(endpoint: Endpoint, post: Post) -> dict[str, Any]:
    """Do what `send` does, without blocking the event loop."""
    with _translated(endpoint):
        async with httpx.AsyncClient(**_client_options(endpoint)) as client:
            return _reply_in(await client.post(endpoint.base_url + post.path, headers=post.headers, json=post.body))


@contextlib.contextmanager
def _translated(endpoint: Endpoint) -> Iterator[None]:
    try:
        yield
    except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
        raise Unbilled("unavailable", "connection_failed", f"{endpoint.host} cannot be reached: {error!r}") from None
    except httpx.TimeoutException:
        raise EvaluationStopped(
            "unavailable", "timeout", f"{endpoint.host} was silent for {_TIMEOUT.read:g} s"
        ) from None
    except httpx.HTTPError as error:
        raise EvaluationStopped("unavailable", "connection_lost", f"{endpoint.host} broke off: {error!r}") from None
    except (httpx.InvalidURL, ImportError, OSError, ValueError) as error:  # its text may quote a URL's password
        detail = f"the base URL, proxy or certificate settings cannot be used ({type(error).__name__})"
        raise Unbilled("unavailable", "invalid_settings", detail) from None


def _reply_in(response: httpx.Response) -> dict[str, Any]:
    if not response.is_success:
        raise _rejection(response)
    try:
        return msgspec.json.decode(response.content, type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise not_a_reply(str(error)) from None


def _rejection(response: httpx.Response) -> EvaluationStopped:
    status, text = response.status_code, response.text
    if status in (401, 403):  # the server's words are left out, since they quote parts of the key
        return Unbilled("unavailable", "not_authorised", f"the provider does not accept the key (HTTP {status})")
    detail = f"HTTP {status}: {_message_in(text)}".removesuffix(": ")
    if status == 402 or (status < 500 and _NO_CREDIT.search(text)):
        return Unbilled("unavailable", "no_credit", detail)
    if status == 429:
        return Unbilled("rate_limited", "provider_rate_limit", detail, _retry_after(response))
    if status in (503, 529):
        return Unbilled("overloaded", "provider_overloaded", detail, _retry_after(response))
    if status == 413 or (status == 400 and _TOO_LONG.search(text)):
        return Unbilled("state_too_large", "context_window", detail)
    if status >= 500:
        return EvaluationStopped("unavailable", "provider_error", detail)
    return Unbilled("unavailable", "request_rejected", detail)


def _message_in(text: str) -> str:
    try:
        error = msgspec.json.decode(text)["error"]
        return str(error if isinstance(error, str) else error["message"])
    except (ValueError, LookupError, TypeError, RecursionError):
        return text


def _retry_after(response: httpx.Response) -> float | None:
    """Return the seconds to wait by the Retry-After header, which holds seconds or a date."""
    given = response.headers.get("retry-after", "")
    with contextlib.suppress(ValueError):
        return max(float(given), 0.0) if math.isfinite(float(given)) else None
    with contextlib.suppress(ValueError, OverflowError):
        return max(round(email.utils.parsedate_to_datetime(given).timestamp() - wall_ns() / 1e9, 3), 0.0)
    return None
