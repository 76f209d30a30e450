"""The checks that come before any request."""

from __future__ import annotations

from decimal import Decimal

from softprobe_otel.evaluation.budget import Budget
from softprobe_otel.evaluation.prompt import labels_of
from softprobe_otel.evaluation.request import Policy, Question, Request
from softprobe_otel.evaluation.results import EvaluationStopped
from softprobe_otel.tape.format import encode_sorted

MAX_QUESTIONS = 32
MAX_LABELS = 255  # of one question
MAX_LABELS_IN_ALL = 1000  # OpenAI's limit on the enum values of one schema
MAX_NAME_LENGTH = 128
MAX_QUESTION_BYTES = 64 << 10
MAX_STATE_BYTES = 256 << 10


def check_questions(questions: dict[str, Question]) -> None:
    """Raise EvaluationStopped if the questions are malformed, too many or too large."""
    if not 1 <= len(questions) <= MAX_QUESTIONS:
        raise _invalid("question_count", f"there are {len(questions)} questions, and must be 1 to {MAX_QUESTIONS}")
    for name, question in questions.items():
        _check_question(name, question)
    if (count := sum(len(labels_of(question) or ()) for question in questions.values())) > MAX_LABELS_IN_ALL:
        raise _invalid("label_count", f"the questions have {count:,} labels, and may have {MAX_LABELS_IN_ALL:,}")
    if (size := len(encode_sorted(questions))) > MAX_QUESTION_BYTES:
        raise _invalid("questions_too_large", f"the questions are {size:,} bytes, and may be {MAX_QUESTION_BYTES:,}")


def _check_question(name: str, question: Question) -> None:
    labels = labels_of(question)
    if any(not word.strip() or len(word) > MAX_NAME_LENGTH for word in (name, *(labels or ()))):
        raise _invalid(
            "bad_name", f"{name[:MAX_NAME_LENGTH]!r}: an id or label is blank, or over {MAX_NAME_LENGTH} letters"
        )
    if not question.instructions.strip():
        raise _invalid("empty_instructions", f"{name} has no instructions")
    if labels is not None and not 2 <= len(labels) <= MAX_LABELS:
        raise _invalid("label_count", f"{name} needs 2 to {MAX_LABELS} criteria or levels, and has {len(labels)}")
    if labels is not None and len(set(labels)) < len(labels):
        raise _invalid("repeated_level", f"{name} lists a level twice")


def _invalid(reason: str, detail: str) -> EvaluationStopped:
    return EvaluationStopped("question_invalid", reason, detail)


def check_state(request: Request) -> None:
    """Raise EvaluationStopped if the state's JSON is over the size limit."""
    if (size := len(encode_sorted(request.state))) > MAX_STATE_BYTES:
        detail = f"the state is {size:,} bytes of JSON, and may be {MAX_STATE_BYTES:,}"
        raise EvaluationStopped("state_too_large", "state_limit", detail)


def reserve_cost(worst: Decimal | None, policy: Policy, budget: Budget) -> Decimal:
    """Reserve the worst-case cost in the run's budget and return it, or raise EvaluationStopped if it is over a limit.

    An evaluation with no limit of its own still counts against the limits of others.
    """
    each, run = (_exact(limit) for limit in (policy.evaluation_cost_limit, policy.run_cost_limit))
    if worst is None:
        if each is None and run is None:
            return Decimal(0)
        detail = f"no price is known for {policy.model} at {policy.provider}, so a cost limit cannot be kept"
        raise EvaluationStopped("budget_cut", "price_unknown", detail)
    could_cost = f"it could cost {dollars(worst)}"
    if each is not None and worst > each:
        raise EvaluationStopped(
            "budget_cut", "evaluation_cost_limit", f"{could_cost}, and its limit is {dollars(each)}"
        )
    if (left := budget.reserve(worst, run)) is not None:
        raise EvaluationStopped("budget_cut", "run_cost_limit", f"{could_cost}, and the run has {dollars(left)} left")
    return worst


def _exact(limit: float | None) -> Decimal | None:
    return None if limit is None else Decimal(repr(limit))


def dollars(amount: Decimal) -> str:
    """Format an amount as `$0.012`, without trailing zeros."""
    return f"${amount.normalize():f}"
