import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest

import softprobe_otel as sp
from support.evaluations import QUESTIONS, request

SAFE, SKILL, RISK = QUESTIONS.values()
ROOM_FOR_TWO = 0.008  # the usual request could cost between $0.003 and $0.004, and does cost $0.00021


def refusal(world, asked):
    with world.unreached():
        result = sp.evaluate(**asked)
    receipt = result.receipt
    assert (receipt.physical_attempts, receipt.cost_usd, receipt.accounting_status) == (0, 0, "not_dispatched")
    assert result.outcome.detail
    return result.outcome.kind, result.outcome.reason


@pytest.mark.parametrize(
    ("provider", "variables", "reason"),
    [
        ("mistral", {}, "unknown_provider"),
        ("openai", {"OPENAI_API_KEY": " "}, "missing_key"),
        ("anthropic", {"ANTHROPIC_API_KEY": ""}, "missing_key"),
        ("openai", {"OPENAI_API_KEY": "__secret_env_OPENAI_API_KEY__"}, "missing_key"),
        ("openai", {"OPENAI_API_KEY": "two\nlines"}, "invalid_key"),
        ("openai", {"OPENAI_BASE_URL": "no url"}, "invalid_base_url"),
        ("local", {"LOCAL_LLM_BASE_URL": "http://127.0.0.1:port"}, "invalid_base_url"),
    ],
)
def test_provider_and_key(world, monkeypatch, provider, variables, reason):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert refusal(world, request(provider=provider)) == ("unavailable", reason)


@pytest.mark.parametrize(
    ("questions", "reason"),
    [
        ({}, "question_count"),
        ({f"q{n}": SAFE for n in range(33)}, "question_count"),
        ({" ": SAFE}, "bad_name"),
        ({"q": RISK | {"levels": ["a", "b" * 129]}}, "bad_name"),
        ({"q": SAFE | {"instructions": " "}}, "empty_instructions"),
        ({"q": SKILL | {"criteria": {"only": "one"}}}, "label_count"),
        ({"q": RISK | {"levels": []}}, "label_count"),
        ({f"q{n}": RISK | {"levels": [*map(str, range(255))]} for n in range(4)}, "label_count"),
        ({"q": RISK | {"levels": ["a", "a"]}}, "repeated_level"),
        ({"q": SAFE | {"instructions": "?" * 70_000}}, "questions_too_large"),
    ],
)
def test_question_limits(world, questions, reason):
    assert refusal(world, request(questions=questions)) == ("question_invalid", reason)


def test_the_state_is_measured_in_bytes(world):
    fits = "é" * (128 * 1024 - 1)
    assert sp.evaluate(**request(fits)).outcome.kind == "answered"
    assert refusal(world, request(fits + "x")) == ("state_too_large", "state_limit")


@pytest.mark.parametrize("limit", ["evaluation_cost_limit", "run_cost_limit"])
def test_a_limit_is_held_against_the_worst_case(world, limit):
    with sp.episode(instrument=False):
        assert refusal(world, request(**{limit: 0.001})) == ("budget_cut", limit)
        assert refusal(world, request(**{limit: 0})) == ("budget_cut", limit)
        assert refusal(world, request("x" * 100_000, **{limit: 0.01})) == ("budget_cut", limit)
        assert sp.evaluate(**request(**{limit: 0.01})).receipt.cost_usd < 0.001


@pytest.mark.parametrize("limit", ["evaluation_cost_limit", "run_cost_limit"])
@pytest.mark.parametrize(
    "unpriced", [{"model": "brand-new"}, {"model": "omni-moderation-latest"}, {"provider": "local", "model": "gpt-4o"}]
)
def test_an_unknown_price_refuses_only_under_a_limit(world, limit, unpriced):
    result = sp.evaluate(**request(**unpriced))
    assert (result.outcome.kind, result.receipt.cost_usd, result.receipt.input_tokens) == ("answered", None, 1000)
    assert refusal(world, request(**unpriced, **{limit: 100})) == ("budget_cut", "price_unknown")


def kinds(count, **policy):
    return [sp.evaluate(**request(run_cost_limit=ROOM_FOR_TWO, **policy)).outcome.kind for _ in range(count)]


def test_a_run_is_charged_what_was_spent_and_each_run_starts_afresh(model):
    with sp.episode(instrument=False):
        assert kinds(4) == ["answered"] * 4
        model.edit = lambda reply: reply["usage"].update(prompt_tokens=40_000)
        sp.evaluate(**request())  # it has no limit, but counts
        assert kinds(1) == ["budget_cut"]
    with sp.episode(instrument=False):
        assert kinds(2) == ["answered", "budget_cut"]


def test_unknown_usage_is_charged_as_the_worst_case_and_a_rejection_as_nothing(model):
    with sp.episode(instrument=False):
        model.reject(429)
        assert kinds(3) == ["rate_limited"] * 3
        model.recover()
        model.edit = lambda reply: reply.pop("usage")
        assert kinds(3) == ["answered", "answered", "budget_cut"]


def test_outside_an_episode_the_process_is_the_run(model, monkeypatch):
    from softprobe_otel.evaluation import budget

    monkeypatch.setattr(budget, "process_budget", budget.Budget())
    model.edit = lambda reply: reply.pop("usage")
    assert kinds(3) == ["answered", "answered", "budget_cut"]


def test_threads_cannot_reserve_the_same_money(model):
    release = threading.Event()
    model.before = lambda _: not release.wait(60)
    with sp.episode(instrument=["threads"]), ThreadPoolExecutor(8) as pool:
        ended = []
        for future in as_completed([pool.submit(kinds, 1) for _ in range(8)], timeout=60):
            ended += future.result()
            if len(ended) == 6:
                release.set()
    assert ended == ["budget_cut"] * 6 + ["answered"] * 2


def test_tasks_cannot_reserve_the_same_money():
    async def together():
        return await asyncio.gather(*(sp.evaluate_async(**request(run_cost_limit=ROOM_FOR_TWO)) for _ in range(4)))

    with sp.episode(instrument=False):
        assert [one.outcome.kind for one in asyncio.run(together())] == ["answered"] * 2 + ["budget_cut"] * 2
