"""The GenAI conventions for a model call. Prompts and completions are payload, and never become attributes."""

from __future__ import annotations

import re
from typing import Any

from softprobe_otel.conversation.events import documents_in
from softprobe_otel.conversation.usage import LARGEST_READ, requested_model, usage_in
from softprobe_otel.episodes.calls import Answer, Call
from softprobe_otel.tape import codings
from softprobe_otel.tape.format import Category
from softprobe_otel.tape.spool import Spool

_OPERATIONS = (
    (re.compile(r"/embed(dings)?/?$"), "embeddings"),
    (re.compile(r"[gG]enerateContent$"), "generate_content"),
    (re.compile(r"(?<!/chat)/(completions|complete|generate)/?$"), "text_completion"),
)
# The first that occurs in the URL names the provider. An unknown host is named for the API that it speaks.
_PROVIDERS = {
    ".openai.azure.com": "azure.ai.openai",
    ".ai.azure.com": "azure.ai.inference",
    "//bedrock": "aws.bedrock",
    "aiplatform.googleapis.com": "gcp.vertex_ai",
    "generativelanguage.googleapis.com": "gcp.gemini",
    "api.groq.com": "groq",
    "api.mistral.ai": "mistral_ai",
    "api.deepseek.com": "deepseek",
    "api.perplexity.ai": "perplexity",
    "api.x.ai": "x_ai",
    "/v1/messages": "anthropic",
    "/models/": "gcp.gen_ai",
    "/model/": "aws.bedrock",
    "/api/chat": "ollama",
    "/api/generate": "ollama",
}
_SETTINGS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "seed": "seed",
    "max_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
}


def request_attributes(call: Call) -> tuple[str, dict[str, Any]]:
    """Return the span name and the attributes for a model call."""
    if call.category is not Category.EVALUATION:
        return _from_request(call.operation, call.request.get("json"))
    policy = call.request["params"]["policy"]
    return f"evaluate {call.operation}", _from_request("", policy)[1] | {"gen_ai.provider.name": policy["provider"]}


def _from_request(url: str, body: Any) -> tuple[str, dict[str, Any]]:
    operation = next((name for pattern, name in _OPERATIONS if pattern.search(url)), "chat")
    provider = next((name for mark, name in _PROVIDERS.items() if mark in url), "openai")
    attributes: dict[str, Any] = {"gen_ai.operation.name": operation, "gen_ai.provider.name": provider}
    body = body if isinstance(body, dict) else {}
    attributes |= {
        f"gen_ai.request.{as_}": body[n] for n, as_ in _SETTINGS.items() if type(body.get(n)) in (int, float)
    }
    if (model := requested_model(url, body)) is None:
        return operation, attributes
    return f"{operation} {model}", attributes | {"gen_ai.request.model": model}


def response_attributes(answer: Answer) -> dict[str, Any]:
    """Return the model and token usage in an answer. Use it only for a real call, whose usage is new spend."""
    body = Spool((answer.body,)) if isinstance(answer.body, bytes) else answer.body
    if body is None or body.size > LARGEST_READ:
        return {}
    usage = usage_in(documents_in(b"".join(codings.decode_leniently(body.blocks(), answer.coding))))
    attributes = {
        "gen_ai.response.model": usage.model,
        "gen_ai.usage.cache_read.input_tokens": usage.cache_read,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_creation,
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
    }
    return {name: value for name, value in attributes.items() if value is not None}
