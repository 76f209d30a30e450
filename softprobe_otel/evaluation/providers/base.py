"""What a provider translates to and from."""

from __future__ import annotations

import abc
from typing import Any, NamedTuple, TypeVar

import msgspec

from softprobe_otel.evaluation.prompt import Prompt
from softprobe_otel.evaluation.request import Policy
from softprobe_otel.evaluation.results import Stopped

T = TypeVar("T")


class Post(NamedTuple):
    path: str
    headers: dict[str, str]
    body: dict[str, Any]


class Provider(abc.ABC):
    tokens_to_think = 4096  # a reasoning model's thoughts count against the output limit

    @abc.abstractmethod
    def post(self, prompt: Prompt, policy: Policy, most_output: int, key: str) -> Post: ...

    @abc.abstractmethod
    def text(self, reply: dict[str, Any]) -> str:
        """The model's whole answer. Raises Stopped if there is none."""


def reply_as(shape: type[T], reply: Any) -> T:
    try:
        return msgspec.convert(reply, shape)
    except msgspec.ValidationError as error:
        raise not_a_reply(str(error)) from None


def not_a_reply(cause: str) -> Stopped:
    return Stopped("unavailable", "invalid_response", f"the server's answer is not in the provider's format: {cause}")


def declined(explanation: str | None) -> Stopped:
    return Stopped("refused", "provider_refusal", explanation or "the provider declined to answer")


def cut_short(ending: str) -> Stopped:
    return Stopped("refused", "incomplete_reply", f"the reply ended early, with {ending}")
