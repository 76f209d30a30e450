"""Where spans go and whose they are, as the environment says."""

from __future__ import annotations

import functools
import logging
import os
import re
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, ParamSpec, TypeVar
from urllib.parse import unquote

from softprobe_otel.redaction.exporter_variables import exporter_header_values, is_exporter_variable
from softprobe_otel.tracing.variables import OTLP_ENDPOINTS

P = ParamSpec("P")
T = TypeVar("T")
Protocol = Literal["http/protobuf", "grpc", "console"]

logger = logging.getLogger("softprobe_otel.tracing")

_ON_RESOURCE = {"SOFTPROBE_SERVICE_NAME": "service.name", "SOFTPROBE_ENVIRONMENT": "deployment.environment.name"}
_ON_SPANS = {"SOFTPROBE_SESSION_ID": "session.id", "SOFTPROBE_USER_ID": "user.id"}
_HEADERS = ("OTEL_EXPORTER_OTLP_TRACES_HEADERS", "OTEL_EXPORTER_OTLP_HEADERS")
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@|\?\S*")


def never_raising(function: Callable[P, T]) -> Callable[P, T | None]:
    """Decorate a function to log its exceptions, since telemetry must not fail the program.

    The error's own message is left out, since it may quote a credential.
    """

    @functools.wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T | None:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            logger.warning("softprobe-otel: tracing failed: %s in %s", type(error).__name__, place.name)
            return None

    return guarded


@dataclass(frozen=True)
class Destination:
    """An endpoint for spans, and its protocol."""

    protocol: Protocol
    endpoint: str = field(repr=False)  # empty for the exporter's own default
    key: str = field(default="", repr=False)  # only Softprobe's destination has one

    def __str__(self) -> str:
        return _URL_CREDENTIALS.sub("", self.endpoint) or f"the default {self.protocol} endpoint"


def current_variables() -> tuple[tuple[str, str], ...]:
    """Return the OTEL_* and SOFTPROBE_* variables that are set, sorted by name."""
    names = sorted(name for name in os.environ if name.startswith(("OTEL_", "SOFTPROBE_")))
    return tuple((name, value) for name in names if (value := os.environ.get(name, "").strip()))


class ExportSettings:
    """The destinations, attributes and limits that the environment configures."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self._variables = variables
        self.resource_attributes = self._attributes(_ON_RESOURCE)
        self.span_attributes = self._attributes(_ON_SPANS)
        self.captures_response_headers = "OTEL_INSTRUMENTATION_HTTP_CAPTURE_HEADERS_CLIENT_RESPONSE" in variables
        disabled = variables.get("OTEL_SDK_DISABLED", "").lower() == "true"
        self.destinations = [] if disabled else [*self._standard(), *self._softprobe()]

    def _attributes(self, names: Mapping[str, str]) -> dict[str, str]:
        return {key: self._variables[name] for name, key in names.items() if name in self._variables}

    def _first(self, *names: str) -> str:
        return next(filter(None, map(self._variables.get, names)), "")

    def _standard(self) -> Iterator[Destination]:
        own, shared = (self._first(name) for name in OTLP_ENDPOINTS)
        named = self._first("OTEL_TRACES_EXPORTER").lower() or ("otlp" if own or shared else "none")
        for name in dict.fromkeys(map(str.strip, named.split(","))):
            if name == "console":
                yield Destination("console", "")
            elif name in ("otlp", "otlp_proto_http", "otlp_proto_grpc"):
                if self._uses_grpc(name, own or shared):
                    yield Destination("grpc", own or shared)
                else:
                    yield Destination("http/protobuf", own or (shared and shared.rstrip("/") + "/v1/traces"))
            elif name != "none":
                logger.warning("softprobe-otel has no %s exporter; it needs a tracer provider of your own", name)

    def _uses_grpc(self, exporter: str, endpoint: str) -> bool:
        if exporter != "otlp":
            return exporter.endswith("grpc")
        protocol = self._first("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL").lower()
        if protocol not in ("", "grpc", "http/protobuf"):
            logger.warning("softprobe-otel cannot export as %s, and uses http/protobuf", protocol)
        # The specification's default is HTTP, and the Python SDK's is gRPC. The endpoint shows which one is meant.
        return protocol == "grpc" or (not protocol and bool(re.search(r":4317/?$|^[^/]+$", endpoint)))

    def _softprobe(self) -> Iterator[Destination]:
        base, key = self._first("SOFTPROBE_BASE_URL"), self._first("SOFTPROBE_PUBLIC_KEY")
        endpoint = self._first("SOFTPROBE_OTLP_ENDPOINT") or (base and base.rstrip("/") + "/v1/traces")
        if endpoint and key:
            yield Destination("http/protobuf", endpoint, key)
        elif endpoint:
            logger.warning("softprobe-otel sends nothing to Softprobe, since SOFTPROBE_PUBLIC_KEY is not set")

    def seconds(self, name: str, default: float) -> float:
        """Return, in seconds, a variable that gives milliseconds."""
        return self.number(name, round(default * 1000)) / 1000

    def number(self, name: str, default: int) -> int:
        """Return a variable's positive integer value, or `default`."""
        text = self._first(name)
        return int(text) if text.isdecimal() and int(text) else default

    def standard_header_names(self) -> list[str]:
        """Return the names of the headers in the OTEL_EXPORTER_OTLP_*HEADERS variables."""
        pairs = ",".join(self._first(name) for name in _HEADERS).split(",")
        return [unquote(pair.partition("=")[0]).strip() for pair in pairs if pair]

    def without_credentials(self, message: str) -> str:
        """Remove the configured credentials from an exporter's or collector's message."""
        secrets = {self._first("SOFTPROBE_PUBLIC_KEY")}
        for name, value in self._variables.items():
            if is_exporter_variable(name) and name.endswith("_HEADERS"):
                secrets.update(exporter_header_values(name, value), re.split(r"[,=\s]+", value))
        encoded = {form for secret in secrets if len(secret) > 3 for form in (secret, repr(secret)[1:-1])}
        for secret in sorted(encoded, key=len, reverse=True):
            message = message.replace(secret, "***")
        return _URL_CREDENTIALS.sub("", message)
