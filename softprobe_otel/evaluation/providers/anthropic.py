"""Anthropic's Messages API, with the schema in `output_config`."""

from __future__ import annotations

from typing import Any

from msgspec import Struct

from softprobe_otel.evaluation.prompt import Prompt
from softprobe_otel.evaluation.providers.base import Post, Provider, cut_short, declined, reply_as
from softprobe_otel.evaluation.request import Policy

_VERSION = "2026-10-21"
_LAST_VERSION_WITH_TEMPERATURE = "2023-06-01"


class _Block(Struct):
    type: str
    text: str = ""


class _StopDetails(Struct):
    explanation: str | None = None


class _Message(Struct):
    content: list[_Block]
    stop_reason: str | None = None
    stop_details: _StopDetails | None = None


class Anthropic(Provider):
    """The wire format of Anthropic's Messages API."""

    def post(self, prompt: Prompt, policy: Policy, max_output: int, key: str) -> Post:
        """Build the request for `/v1/messages`."""
        body: dict[str, Any] = {
            "model": policy.model,
            "max_tokens": max_output,
            "system": prompt.system,
            "messages": [{"role": "user", "content": prompt.user}],
            "output_config": {"format": {"type": "json_schema", "schema": prompt.schema}},
        }
        # The SDK's second major version sends the key as a bearer token; gateways built on its first read x-api-key.
        headers = {"Authorization": f"Bearer {key}", "x-api-key": key, "anthropic-version": _VERSION}
        if policy.temperature is not None:
            body["temperature"] = policy.temperature
            headers["anthropic-version"] = _LAST_VERSION_WITH_TEMPERATURE
        return Post("/v1/messages", headers, body)

    def text(self, reply: dict[str, Any]) -> str:
        """Return the message's text, or raise EvaluationStopped if it is a refusal or was cut off."""
        message = reply_as(_Message, reply)
        if message.stop_reason == "refusal":
            raise declined(message.stop_details.explanation if message.stop_details else None)
        if message.stop_reason not in ("end_turn", None):
            raise cut_short(f"stop_reason {message.stop_reason}")
        return "".join(block.text for block in message.content if block.type == "text")
