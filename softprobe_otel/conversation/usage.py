"""Which model answered, and how many tokens that took."""

from __future__ import annotations

import re
from typing import Any

from msgspec import Struct

from softprobe_otel.conversation.events import Document, objects

LARGEST_READ = 16 << 20  # of an answer

_MODEL_IN_PATH = re.compile(r"/(?:models?|deployments)/([^/]+?)(?::[a-zA-Z]+$|/)")
_WRAPPERS = ("message", "response", "receipt", "metadata")
_USAGES = ("usage", "usageMetadata", "amazon-bedrock-invocationMetrics")
_DETAILS = ("prompt_tokens_details", "input_tokens_details")
_FIELD_NAMES = {
    "input": "prompt_tokens promptTokenCount prompt_eval_count prompt_token_count",
    "other input": "input_tokens inputTokens",
    "output": "output_tokens completion_tokens candidatesTokenCount outputTokens eval_count generation_token_count",
    "input in all": "inputTokenCount",
    "output in all": "outputTokenCount",
    "thoughts": "thoughtsTokenCount",
    "cache_read": "cache_read_input_tokens cacheReadInputTokens",
    "cache_creation": "cache_creation_input_tokens cacheWriteInputTokens",
    "read, of the input": "cached_tokens cachedContentTokenCount",
    "written, of the input": "cache_write_tokens",
}
_COUNTS = {name: count for count, names in _FIELD_NAMES.items() for name in names.split()}
_PLAUSIBLE = range(10**12)
_FIRST, _LAST = 2, 4  # the events of a stream that may count something


class Usage(Struct, gc=False):
    """The model and token counts that an answer reports, or None for what it does not.

    Input includes cached tokens, and output includes reasoning.
    """

    model: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read: int | None = None
    cache_creation: int | None = None


def requested_model(url: str, body: Any) -> str | None:
    """Return the model that a request names in its body or URL, or None."""
    model = (isinstance(body, dict) and body.get("model")) or ((found := _MODEL_IN_PATH.search(url)) and found[1])
    return model if isinstance(model, str) else None


def usage_in(documents: list[Document]) -> Usage:
    """Return the usage that a response reports. In a stream, a later count replaces an earlier one."""
    model = None
    counts: dict[str, int] = {}
    for document in (*documents[:_FIRST], *documents[_FIRST:][-_LAST:]):
        for part in (document, *map(document.get, _WRAPPERS)):
            if type(part) is dict:
                named = part.get("model") or part.get("modelVersion") or part.get("served_model")
                model = named if type(named) is str else model
                for usage in objects(part, *map(part.get, _USAGES)):
                    counts |= _counts_in(usage)
    read, created = counts.get("cache_read"), counts.get("cache_creation")
    sent, got = counts.get("input"), counts.get("output", counts.get("output in all"))
    # Anthropic and Bedrock count cached input apart, and Gemini its thoughts.
    if sent is None and (sent := counts.get("other input", counts.get("input in all"))) is not None:
        sent += (read or 0) + (created or 0)
    got = (got or 0) + counts["thoughts"] if "thoughts" in counts else got
    if "input" in counts or (read is None and created is None):
        read, created = counts.get("read, of the input", read), counts.get("written, of the input", created)
    return Usage(model, sent, got, read, created)


def _counts_in(usage: Document) -> dict[str, int]:
    return {
        _COUNTS[name]: count
        for fields in objects(usage, *map(usage.get, _DETAILS))
        for name, count in fields.items()
        if name in _COUNTS and type(count) is int and count in _PLAUSIBLE
    }
