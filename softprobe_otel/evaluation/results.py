"""What an evaluation gives back: an outcome, and a receipt."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, Literal, Self

import msgspec
from msgspec import Struct

from softprobe_otel._util.unobserved import unobserved
from softprobe_otel.errors import UsageError

Kind = Literal[
    "answered",
    "low_confidence",
    "refused",
    "budget_cut",
    "unavailable",
    "state_too_large",
    "question_invalid",
    "rate_limited",
    "overloaded",
    "cancelled",
]
Source = Literal["live", "tape", "cache"]
AccountingStatus = Literal["settled", "not_dispatched", "usage_unknown", "price_unknown", "reused"]


class _Record(Struct, kw_only=True, omit_defaults=True, frozen=True, repr_omit_defaults=True):
    def to_dict(self) -> dict[str, Any]:
        """Return the record as JSON values."""
        return msgspec.to_builtins(self)  # type: ignore[no-any-return]

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Build a record from the output of `to_dict`, or raise UsageError."""
        try:
            return msgspec.convert(stored, cls)
        except msgspec.ValidationError as error:
            raise UsageError(f"this is no {cls.__name__}: {error}") from None


class QuestionAnswer(_Record, kw_only=True, frozen=True):
    """The answer to one question. Its kind says which of `verdict`, `choice` and `level` is set."""

    kind: Literal["boolean", "choice", "score"]
    verdict: bool | None = None
    choice: str | None = None
    level: str | None = None
    confidence: float
    evidence: str


class EvaluationOutcome(_Record, kw_only=True, frozen=True):
    """How an evaluation ended, with its answers if it has any."""

    kind: Kind
    reason: str  # a fixed word, for programs
    detail: str = ""  # a sentence, for people
    value: dict[str, QuestionAnswer] | None = None  # only when answered
    candidates: dict[str, QuestionAnswer] | None = None  # the answers that fell short of the threshold, and the rest
    retry_after_s: float | None = None
    receipt: str = ""  # the handle of its receipt


class EvaluationReceipt(_Record, kw_only=True, frozen=True):
    """The source, token usage and cost of an evaluation. An unknown value is None."""

    evaluation_id: str
    invocation_id: str | None = None  # a stored receipt may lack it
    site_id: str
    source: Source
    requested_model: str
    served_model: str | None
    physical_attempts: int
    input_tokens: int | None
    output_tokens: int | None
    cost_usd: float | None
    accounting_status: AccountingStatus
    reused_from: EvaluationReceipt | None

    @property
    def handle(self) -> str:
        """The id by which an outcome refers to this receipt."""
        return self.invocation_id or self.evaluation_id


class EvaluationResult(_Record, frozen=True):
    """The outcome and the receipt that `evaluate` returns."""

    outcome: EvaluationOutcome
    receipt: EvaluationReceipt


class EvaluationStopped(Exception):
    """Ends an evaluation with an outcome that holds no answers. It never reaches the program."""

    def __init__(self, kind: Kind, reason: str, detail: str, retry_after_s: float | None = None) -> None:
        self.outcome = EvaluationOutcome(kind=kind, reason=reason, detail=detail, retry_after_s=retry_after_s)


decode_result = msgspec.json.Decoder(EvaluationResult).decode


def new_invocation_id() -> str:
    """Return a random id that is neither taped nor seeded."""
    with unobserved():  # it is no draw of the program's, to be taped or seeded
        return "inv_" + os.urandom(16).hex()


def result_of(outcome: EvaluationOutcome, receipt: EvaluationReceipt) -> EvaluationResult:
    """Pair an outcome with its receipt, and set the outcome's `receipt` to its handle."""
    return EvaluationResult(msgspec.structs.replace(outcome, receipt=receipt.handle), receipt)


def reused(original: EvaluationResult, source: Source) -> EvaluationResult:
    """Return a copy of an earlier result, with a new receipt that shows no cost."""
    receipt = msgspec.structs.replace(
        original.receipt,
        invocation_id=new_invocation_id(),
        source=source,
        physical_attempts=0,
        input_tokens=0,
        output_tokens=0,
        cost_usd=0.0,
        accounting_status="reused",
        reused_from=original.receipt,
    )
    return result_of(original.outcome, receipt)
