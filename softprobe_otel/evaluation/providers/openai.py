"""Chat Completions with a strict `json_schema`, at OpenAI or at any server that follows it."""

from __future__ import annotations

from typing import Annotated, Any

from msgspec import Meta, Struct

from softprobe_otel.evaluation.prompt import Prompt
from softprobe_otel.evaluation.providers.base import Post, Provider, cut_short, declined, reply_as
from softprobe_otel.evaluation.request import Policy


class _Message(Struct):
    content: str | None = None
    refusal: str | None = None


class _Choice(Struct):
    message: _Message
    finish_reason: str | None = None


class _Completion(Struct):
    choices: Annotated[list[_Choice], Meta(min_length=1)]


class OpenAI(Provider):
    """The wire format of OpenAI's Chat Completions API."""

    output_limit_field = "max_completion_tokens"

    def post(self, prompt: Prompt, policy: Policy, max_output: int, key: str) -> Post:
        """Build the request for `/chat/completions`."""
        body: dict[str, Any] = {
            "model": policy.model,
            "messages": [{"role": "system", "content": prompt.system}, {"role": "user", "content": prompt.user}],
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "evaluation", "strict": True, "schema": prompt.schema},
            },
            self.output_limit_field: max_output,
        }
        if policy.temperature is not None:
            body["temperature"] = policy.temperature
        return Post("/chat/completions", {"Authorization": f"Bearer {key}"} if key else {}, body)

    def text(self, reply: dict[str, Any]) -> str:
        """Return the first choice's text, or raise EvaluationStopped if it is a refusal or was cut off."""
        choice = reply_as(_Completion, reply).choices[0]
        if choice.message.refusal or choice.finish_reason == "content_filter":
            raise declined(choice.message.refusal)
        if choice.finish_reason in ("length", "tool_calls", "function_call"):
            raise cut_short(f"finish_reason {choice.finish_reason}")
        return choice.message.content or ""


class Local(OpenAI):
    """The wire format of an OpenAI-compatible server, such as llama.cpp or Ollama."""

    output_limit_field = "max_tokens"  # the older name, which every compatible server knows
    reasoning_tokens = 1024  # some servers refuse a limit that their small context cannot hold
