import contextlib
import pickle

import pytest

import softprobe_otel as sp
from support.world import token

pytestmark = pytest.mark.interpreter


@sp.tool("model.ask")
def ask(messages):
    return token()


@pytest.fixture
def recorded(tape):
    with sp.episode(tape):
        for number in range(30):
            ask([{"role": "user", "content": f"{'Be kind. ' * 40}Question {number}"}, {"turn": number}])
    return tape


def miss_of(tape, call):
    with pytest.raises(sp.ReplayMissError) as raised, sp.episode(tape):
        call()
    return raised.value


def test_a_changed_prompt_names_the_nearest_entry_the_path_and_both_values(recorded):
    miss = miss_of(recorded, lambda: ask([{"role": "user", "content": f"{'Be kind. ' * 40}Query 17"}, {"turn": 17}]))
    diagnostic = miss.diagnostic
    assert (diagnostic.category, diagnostic.operation, diagnostic.reason) == ("TOOL_CALL", "model.ask", "differs")
    assert diagnostic.call_site.startswith("test_misses.py:")
    assert diagnostic.canonical_request_digest.startswith("sha256:")
    assert diagnostic.canonical_request["args"]["messages"][1] == {"turn": 17}
    assert diagnostic.nearest[0].sequence == 18
    for text in ("json:messages[0].content", 'Question 17"', 'Query 17"', "--ignore", "--live tool:model.ask"):
        assert text in str(miss)
    assert pickle.loads(pickle.dumps(miss)).diagnostic == diagnostic


def test_never_recorded_and_already_used(tape):
    with sp.episode(tape):
        ask(1)
    other = miss_of(tape, lambda: sp.wrap_tool_call(operation="model.asks", fn=pytest.fail))
    assert (other.diagnostic.reason, other.diagnostic.nearest[0].operation) == ("never recorded", "model.ask")
    assert miss_of(tape, lambda: [ask(1), ask(1)]).diagnostic.reason == "already used"


def test_a_caught_miss_still_fails_the_episode(recorded):
    def swallow():
        with contextlib.suppress(Exception):
            ask("new")

    assert miss_of(recorded, swallow).diagnostic.canonical_request == {"args": {"messages": "new"}}


def test_a_miss_that_the_program_turned_into_another_error_is_still_reported(recorded):
    def wrap():
        try:
            ask("new")
        except Exception:
            raise ConnectionError("try later") from None

    assert isinstance(miss_of(recorded, wrap).__context__, ConnectionError)


def test_allow_misses_raises_in_the_program_only(recorded):
    with sp.episode(recorded, allow_misses=True), pytest.raises(sp.ReplayMissError):
        ask("new")


def test_strict_names_the_unused_entries(tape):
    with sp.episode(tape):
        ask(1), ask(2), ask(3)
    with pytest.raises(sp.UnusedEntriesError, match=r"entries 1 \(model.ask\), 3 \("), sp.episode(tape, strict=True):
        ask(2)
    with sp.episode(tape, strict=True, live="tool:model.*"):
        pass
