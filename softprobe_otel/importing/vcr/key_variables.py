"""The variable that an SDK took its key from. It refuses to start without one, and a cassette does not name it."""

from __future__ import annotations

import re

from softprobe_otel.http.request import HttpRequest

# What gives an SDK away in `HOST/PATH USER-AGENT`. The first to match counts: many hosts take OpenAI's client.
_SDKS = (
    (r"^\S*\.openai\.azure\.com/| (Async)?AzureOpenAI/", "AZURE_OPENAI_API_KEY"),
    (r"^\S*\.amazonaws\.com/| (Boto3|Botocore|aiobotocore)/", "AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY"),
    (r"^api\.anthropic\.com/| (Async)?Anthropic/", "ANTHROPIC_API_KEY"),
    (r"^generativelanguage\.googleapis\.com/|^\S*/v1\w*/models/\S+:\S* google-genai-sdk/", "GOOGLE_API_KEY"),
    (r"^api\.groq\.com/| (Async)?Groq/", "GROQ_API_KEY"),
    (r"^api\.mistral\.ai/", "MISTRAL_API_KEY"),
    (r"^api\.cohere\.(com|ai)/", "CO_API_KEY"),
    (r"^api\.deepseek\.com/", "DEEPSEEK_API_KEY"),
    (r"^api\.together\.(xyz|ai)/", "TOGETHER_API_KEY"),
    (r"^api\.x\.ai/", "XAI_API_KEY"),
    (r"^openrouter\.ai/", "OPENROUTER_API_KEY"),
    (r"^api\.tavily\.com/", "TAVILY_API_KEY"),
    (r"^api\.openai\.com/| (Async)?OpenAI/|^\S*/(chat/completions|v1/responses) ", "OPENAI_API_KEY"),
)
_KEY_HEADERS = (b"x-api-key", b"api-key", b"x-goog-api-key", b"authorization")


def key_variables(request: HttpRequest) -> list[str]:
    """Return the variables from which the SDK that sent this request takes its key."""
    marks = f"{request.host}{request.target.partition('?')[0]} {request.header(b'user-agent')}"
    known = next((names.split() for pattern, names in _SDKS if re.search(pattern, marks)), [])
    return known or (["ANTHROPIC_API_KEY"] if request.header(b"anthropic-version") else [])


def key_sent(request: HttpRequest) -> str:
    """Return the key in the request's headers, or ""."""
    value = next(filter(None, map(request.header, _KEY_HEADERS)), "")
    signed = re.search(r"Credential=([^/]+)/", value)
    return signed[1] if signed else value.removeprefix("Bearer ")
