"""What a provider translates to and from."""

from __future__ import annotations

import abc
from typing import Any, NamedTuple, TypeVar

import msgspec

from softprobe_otel.evaluation.prompt import Prompt
from softprobe_otel.evaluation.request import Policy
from softprobe_otel.evaluation.results import EvaluationStopped

T = TypeVar("T")


class Post(NamedTuple):
    """An HTTP POST with a JSON body. Its path is relative to the provider's base URL."""

    path: str
    headers: dict[str, str]
    body: dict[str, Any]


class Provider(abc.ABC):
    """Translates prompts and replies to and from one API's wire format."""

    reasoning_tokens = 4096  # a reasoning model's thoughts count against the output limit

    @abc.abstractmethod
    def post(self, prompt: Prompt, policy: Policy, max_output: int, key: str) -> Post:
        """Build the request for a prompt, with a limit of `max_output` tokens on the reply."""

    @abc.abstractmethod
    def text(self, reply: dict[str, Any]) -> str:
        """Return the model's whole answer, or raise EvaluationStopped if there is none."""


def reply_as(shape: type[T], reply: Any) -> T:
    """Convert a JSON reply to `shape`, or raise EvaluationStopped."""
    try:
        return msgspec.convert(reply, shape)
    except msgspec.ValidationError as error:
        raise not_a_reply(str(error)) from None


def not_a_reply(cause: str) -> EvaluationStopped:
    """Return the error for a response that is not in the provider's format."""
    return EvaluationStopped(
        "unavailable", "invalid_response", f"the server's answer is not in the provider's format: {cause}"
    )


def declined(explanation: str | None) -> EvaluationStopped:
    """Return the error for a provider's refusal to answer."""
    return EvaluationStopped("refused", "provider_refusal", explanation or "the provider declined to answer")


def cut_short(ending: str) -> EvaluationStopped:
    """Return the error for a reply that ended early."""
    return EvaluationStopped("refused", "incomplete_reply", f"the reply ended early, with {ending}")
