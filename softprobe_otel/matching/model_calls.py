"""Recognises a call to a language model, by its path and its body together."""

import functools
import re
from collections.abc import Callable
from typing import Any

Needs = list[list[str]]  # for each field that a body must have, its possible names

# A path, and the fields that a body there must all have. `a|b` asks for either.
_APIS = (
    (r"/deployments/[^/]+/(chat/completions|completions|embeddings)", "messages|prompt|input"),  # Azure OpenAI
    (r"/chat/completions", "messages"),  # a server with one model needs no name for it
    (r"/responses(/compact|/input_tokens)?", "model input|previous_response_id|instructions|conversation|prompt"),
    (r"/responses", "stored_prompt"),
    (r"/completions|/v1/complete", "model prompt"),
    (r"/embeddings|/api/embed", "model input|prompt"),
    (r"/v1/messages(/count_tokens)?", "model messages"),  # Anthropic
    (r":(stream)?[rR]awPredict", "anthropic_version|model messages"),  # other vendors on Vertex AI
    (r"/(models|tunedModels|endpoints)/[^/]+:(generateContent|streamGenerateContent)", "contents"),  # Gemini
    (r"/models/[^/]+:(countTokens|computeTokens)", "contents|generateContentRequest"),
    (r"/models/[^/]+:(embedContent|batchEmbedContents)", "content|requests"),
    (r"/models/[^/]*embedding[^/]*:predict", "instances"),
    (r"/v1(alpha|beta)\d?/(projects/[^/]+/locations/[^/]+/)?interactions", "model input"),
    (r"/model/.+/converse(-stream)?", "messages|promptVariables"),  # Bedrock
    (r"/model/.+/invoke(-with-response-stream)?", "messages|prompt|inputText|texts"),
    (r"/model/.+/count-tokens", "input"),
    (r"/api/chat|/v2/chat", "model messages"),  # Ollama, Cohere
    (r"/api/generate", "model prompt"),
)
_MODEL_IN_URL = re.compile(r"(/(?:deployments|models|tunedModels)/)[^/:]+|(/model/).+(?=/(?:converse|invoke|count))")


def _is_dialogue(messages: Any) -> bool:
    """Return whether `messages` have roles, which those of an SMS or mail API do not."""
    return isinstance(messages, list) and all(isinstance(one, dict) and "role" in one for one in messages[:1])


_HAS: dict[str, Callable[[dict[str, Any]], bool]] = {
    "model": lambda body: isinstance(body.get("model"), str),
    "messages": lambda body: _is_dialogue(body.get("messages")),
    "stored_prompt": lambda body: isinstance(p := body.get("prompt"), dict) and str(p.get("id")).startswith("pmpt_"),
}


@functools.lru_cache(maxsize=256)
def fields_of_model_call(path: str) -> list[Needs]:
    """Return, for each model API at this path, the fields that its body must have."""
    path = path.replace("%3A", ":")
    return [[need.split("|") for need in needs.split()] for end, needs in _APIS if re.search(f"(?:{end})/?$", path)]


def is_model_call(apis: list[Needs], body: Any) -> bool:
    """Return whether a JSON body has the fields of one of the `apis`."""
    return isinstance(body, dict) and any(all(_has_one(body, need) for need in needs) for needs in apis)


def _has_one(body: dict[str, Any], fields: list[str]) -> bool:
    return any(_HAS[field](body) if field in _HAS else field in body for field in fields)


def for_any_model(request: dict[str, Any]) -> dict[str, Any]:
    """Return a canonical request without the model's name and the cookies that its server hands out."""
    rest = dict(request, url=_MODEL_IN_URL.sub(r"\1\2", str(request.get("url"))))
    for part, name in (("json", "model"), ("headers", "cookie")):
        if isinstance(fields := request.get(part, {}), dict):
            rest[part] = {key: value for key, value in fields.items() if key != name}
    return rest
