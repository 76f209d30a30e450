"""An evaluation that runs for real: admission, one request, and the accounts."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import msgspec

from softprobe_otel.conversation.usage import Usage, usage_in
from softprobe_otel.evaluation import admission, transport
from softprobe_otel.evaluation.budget import Budget
from softprobe_otel.evaluation.endpoints import Endpoint, endpoint_of
from softprobe_otel.evaluation.prices import price_of, worst_price
from softprobe_otel.evaluation.prompt import parse_reply, prompt_for
from softprobe_otel.evaluation.providers import PROVIDERS
from softprobe_otel.evaluation.providers.base import Post
from softprobe_otel.evaluation.request import Request
from softprobe_otel.evaluation.results import (
    AccountingStatus,
    EvaluationOutcome,
    EvaluationReceipt,
    EvaluationResult,
    EvaluationStopped,
    new_invocation_id,
    result_of,
)
from softprobe_otel.redaction.values import is_distinctive

_TOKENS_PER_ANSWER = 256
_FRAMING_TOKENS = 1024  # what a provider adds to a prompt
_MAX_DETAIL_LENGTH = 400
_CANCELLED = EvaluationOutcome(kind="cancelled", reason="caller_cancelled", detail="it was stopped before it ended")


class Attempt:
    """One request to a provider, with its checks and its cost accounting."""

    def __init__(self, request: Request, evaluation_id: str, budget: Budget) -> None:
        self._request = request
        self._ids = evaluation_id, new_invocation_id()
        self._budget = budget
        self._outcome = _CANCELLED
        self._key = ""
        self._reserved = Decimal(0)
        self._dispatched = False
        self._usage = Usage(input_tokens=0, output_tokens=0)
        self._cost: Decimal | None = Decimal(0)
        self._served_model: str | None = None

    def run(self) -> None:
        """Check and send the request. A failure becomes the outcome, and is not raised."""
        with self._stoppable():
            self._handle_reply(transport.send(*self._admit()))

    async def run_async(self) -> None:
        """Do what `run` does, without blocking the event loop."""
        with self._stoppable():
            self._handle_reply(await transport.send_async(*self._admit()))

    @contextlib.contextmanager
    def _stoppable(self) -> Iterator[None]:
        try:
            yield
        except EvaluationStopped as stop:
            if isinstance(stop, transport.Unbilled):
                self._settle(Decimal(0))
            detail = stop.outcome.detail
            detail = detail.replace(self._key, "[key]") if is_distinctive(self._key) else detail
            self._outcome = msgspec.structs.replace(stop.outcome, detail=detail[:_MAX_DETAIL_LENGTH])

    def _admit(self) -> tuple[Endpoint, Post]:
        request, policy = self._request, self._request.policy
        endpoint = endpoint_of(policy.provider)
        admission.check_questions(request.questions)
        admission.check_state(request)
        provider = PROVIDERS[policy.provider]
        max_output = provider.reasoning_tokens + _TOKENS_PER_ANSWER * len(request.questions)
        post = provider.post(prompt_for(request), policy, max_output, endpoint.key)
        max_input = len(msgspec.json.encode(post.body)) + _FRAMING_TOKENS  # no token is shorter than a byte
        worst = worst_price(policy.provider, policy.model, max_input, max_output)
        self._reserved = admission.reserve_cost(worst, policy, self._budget)
        self._key, self._dispatched, self._usage, self._cost = endpoint.key, True, Usage(), None
        return endpoint, post

    def _handle_reply(self, reply: dict[str, Any]) -> None:
        """Account for the reply's cost, then parse it: an unusable reply has been paid for all the same."""
        policy = self._request.policy
        self._served_model, tier = (_nonempty_string(reply.get(name)) for name in ("model", "service_tier"))
        self._usage = usage_in([{"usage": reply.get("usage")}])
        models = filter(None, (self._served_model, policy.model))
        prices = (price_of(self._usage, policy.provider, model, tier) for model in models)
        self._cost = next((price for price in prices if price is not None), None)
        if self._cost is not None:  # otherwise the worst case stays on the run's account
            self._settle(self._cost)
        self._outcome = parse_reply(PROVIDERS[policy.provider].text(reply), self._request)

    def _settle(self, cost: Decimal) -> None:
        if cost != self._reserved:
            self._budget.reserve(cost - self._reserved, None)

    def result(self) -> EvaluationResult:
        """Return the outcome and its receipt. Until a run has ended, the outcome is `cancelled`."""
        receipt = EvaluationReceipt(
            evaluation_id=self._ids[0],
            invocation_id=self._ids[1],
            site_id=self._request.site_id,
            source="live",
            requested_model=self._request.policy.model,
            served_model=self._served_model,
            physical_attempts=int(self._dispatched),
            input_tokens=self._usage.input_tokens,
            output_tokens=self._usage.output_tokens,
            cost_usd=None if self._cost is None else float(self._cost),
            accounting_status=self._status(),
            reused_from=None,
        )
        return result_of(self._outcome, receipt)

    def _status(self) -> AccountingStatus:
        if not self._dispatched:
            return "not_dispatched"
        if self._usage.input_tokens is None or self._usage.output_tokens is None:
            return "usage_unknown"
        return "price_unknown" if self._cost is None else "settled"


def _nonempty_string(value: Any) -> str | None:
    return value if isinstance(value, str) and value else None
