import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

import softprobe_otel as sp
from support.evaluations import request


def source(*state, **policy):
    return sp.evaluate(**request(*state, **policy)).receipt.source


@pytest.mark.parametrize(("confidence", "kind"), [(0.9, "answered"), (0.1, "low_confidence")])
def test_a_complete_answer_is_reused_for_nothing(model, confidence, kind):
    model.confidence = confidence
    with sp.episode(evaluation_cache=True), ThreadPoolExecutor() as pool:
        first = sp.evaluate(**request())
        again = [pool.submit(sp.evaluate, **request()).result(), asyncio.run(sp.evaluate_async(**request()))]
    assert len(model.seen) == 1
    assert len({result.receipt.invocation_id for result in (first, *again)}) == 3
    for result in again:
        outcome, receipt = result.outcome, result.receipt
        assert (outcome.kind, outcome.value, outcome.candidates) == (
            kind,
            first.outcome.value,
            first.outcome.candidates,
        )
        assert (receipt.source, receipt.reused_from, outcome.receipt) == ("cache", first.receipt, receipt.invocation_id)
        assert (receipt.physical_attempts, receipt.input_tokens, receipt.output_tokens, receipt.cost_usd) == (0,) * 4


def test_it_is_off_unless_asked_for_and_ends_with_its_run():
    assert [source(), source()] == ["live", "live"]
    for _ in range(2):
        with sp.episode(evaluation_cache=True):
            assert [source(), source()] == ["live", "cache"]
    with sp.episode():
        assert [source(), source()] == ["live", "live"]


def test_only_identical_requests_to_one_server_share_an_answer(model, monkeypatch):
    with sp.episode(evaluation_cache=True):
        assert {source(), source("rm"), source(threshold=0.5), source(site_id="other")} == {"live"}
        assert {source({"password": "first-one"}), source({"password": "other-one"})} == {"live"}
        monkeypatch.setenv("OPENAI_BASE_URL", model.world.url + "/elsewhere")
        assert source() == "live"


def test_a_miss_takes_the_normal_path_and_no_failure_is_kept(model, drop_keys):
    with sp.episode(evaluation_cache=True):
        model.reject(429)
        assert sp.evaluate(**request()).outcome.kind == "rate_limited"
        model.recover()
        model.text = "{}"
        assert sp.evaluate(**request()).outcome.kind == "refused"
        model.text = None
        assert [source(), source()] == ["live", "cache"]
        assert sp.evaluate(**request(evaluation_cost_limit=0)).outcome.kind == "budget_cut"
        drop_keys()
        assert sp.evaluate(**request("new")).outcome.reason == "missing_key"


def test_a_caller_cannot_change_what_is_kept():
    with sp.episode(evaluation_cache=True):
        for _ in range(2):
            sp.evaluate(**request()).outcome.value.clear()
        assert len(sp.evaluate(**request()).outcome.value) == 3


@pytest.mark.slow
def test_it_holds_1024_answers_and_drops_the_one_longest_unused():
    with sp.episode(evaluation_cache=True, instrument=False):
        assert {source(n, provider="local") for n in range(1024)} == {"live"}
        assert [source(n, provider="local") for n in (0, 1024, 0, 2, 1)] == ["cache", "live", "cache", "cache", "live"]


def test_it_works_beneath_a_tool():
    with sp.episode(evaluation_cache=True):
        assert sp.wrap_tool_call(operation="twice", args=[], fn=lambda: [source(), source()]) == ["live", "cache"]


def test_a_recording_with_the_cache_replays_without_it(round_trip, model):
    recorded, replayed = round_trip(lambda: [sp.evaluate(**request()) for _ in range(2)], evaluation_cache=True)
    assert [result.receipt.reused_from for result in replayed] == [result.receipt for result in recorded]
    assert len(model.seen) == 1


def test_with_an_evaluation_tape_it_is_a_usage_error(tape):
    with pytest.raises(sp.UsageError, match="not both"), sp.episode(evaluation_tape=tape, evaluation_cache=True):
        pass
    assert not list(tape.parent.iterdir())
