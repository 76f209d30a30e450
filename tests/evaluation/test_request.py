import dataclasses
import json

import pydantic
import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

import softprobe_otel as sp
from support.evaluations import QUESTIONS, request

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


def id_of(asked):
    return sp.evaluate(**asked).receipt.evaluation_id


def backwards(value):
    if isinstance(value, dict):
        return {key: backwards(item) for key, item in reversed(value.items())}
    return [backwards(item) for item in value] if isinstance(value, list) else value


def holding_itself():
    state = []
    state.append(state)
    return state


@pytest.mark.parametrize(
    ("asked", "named"),
    [
        (request(treshold=1), "policy: unknown field `treshold`"),
        (request(threshold=1.5), "policy.threshold"),
        (request(threshold="high"), "policy.threshold"),
        (request(threshold=float("nan")), "policy.threshold"),
        (request(backend="native"), "policy.backend"),
        (request(run_cost_limit=-1), "policy.run_cost_limit"),
        (request() | {"policy": {"provider": "openai", "threshold": 0.5}}, "missing required field `model`"),
        (request(site_id=""), "site_id"),
        (request(questions=[]), "questions"),
        (request(questions=QUESTIONS | {"q": {"kind": "bool", "instructions": "?"}}), "questions.q.kind"),
        (request(questions={"q": {"instructions": "?"}}), "questions.q: missing required field `kind`"),
        (request(questions={"q": {"kind": "choice", "instructions": "?"}}), "`criteria`"),
        (request(questions={"q": QUESTIONS["safe"] | {"levels": []}}), "questions.q: unknown field `levels`"),
        (request(questions={"q": QUESTIONS["skill"] | {"criteria": {"a": 1}}}), "questions.q.criteria"),
        (request({"a": object()}), "state is not JSON: it holds a value of type object"),
        (request({"a": [float("inf")]}), "state is not JSON: it holds inf"),
        (request({1: float("nan")}), "state is not JSON: it holds nan"),
        (request("\ud800"), "state is not JSON"),
        (request(holding_itself()), "state is not JSON"),
        (request(json.loads("[" * 300 + "]" * 300)), "nested more than 200 deep"),
        (request(questions={"q": QUESTIONS["safe"] | {"instructions": "\ud800"}}), "questions is not JSON"),
    ],
)
def test_a_malformed_request_names_the_field(world, asked, named):
    with world.unreached(), pytest.raises(sp.UsageError) as raised:
        sp.evaluate(**asked)
    assert named in str(raised.value)


def test_a_state_may_be_made_of_models(model):
    @dataclasses.dataclass
    class Call:
        name: str

    class Message(pydantic.BaseModel):
        text: str

    sp.evaluate(**request({"call": Call("ls"), "messages": (Message(text="hi"),), "by_number": {2: "b", 1: "a"}}))
    assert json.loads(model.seen[0][1]["messages"][1]["content"])["state"] == {
        "call": {"name": "ls"},
        "messages": [{"text": "hi"}],
        "by_number": {"1": "a", "2": "b"},
    }


def test_spellings_of_one_request_share_an_id_and_a_prompt_but_no_invocation(model):
    plain = request({"a": 1, "b": 2}, threshold=1)
    spelled = backwards(request({"a": 1, "b": 2}, threshold=1.0, backend="structured_llm", temperature=None))
    first, second = sp.evaluate(**plain), sp.evaluate(**spelled)
    assert first.receipt.evaluation_id == second.receipt.evaluation_id
    assert first.receipt.invocation_id != second.receipt.invocation_id
    assert json.dumps(model.seen[0][1]) == json.dumps(model.seen[1][1])


def test_each_part_of_the_request_is_in_the_id(drop_keys, monkeypatch):
    drop_keys()
    turned = QUESTIONS | {"risk": QUESTIONS["risk"] | {"levels": ["high", "medium", "low"]}}
    changes = [{"state": 1}, {"state": True}, {"site_id": "other"}, {"questions": turned}, {"threshold": 0.7}]
    changes += [{"model": "gpt-4o"}, {"temperature": 0}, {"run_cost_limit": 1}, {}]
    ids = [id_of(request(**change)) for change in changes]
    monkeypatch.setattr("softprobe_otel.evaluation.request.CONTRACT", "softprobe.evaluation/v2")
    assert len({*ids, id_of(request())}) == len(changes) + 1


def test_the_id_is_the_same_with_a_tape(tape, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    asked = request({"path": str(tmp_path / "notes.txt")})
    with sp.episode(evaluation_tape=tape):
        taped = id_of(asked)
    assert taped == id_of(asked)


@pytest.mark.slow
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(one=JSON, other=JSON)
def test_ids_are_equal_exactly_for_equal_states(drop_keys, one, other):
    drop_keys()
    assert id_of(request(one)) == id_of(request(backwards(one)))
    equal = json.dumps(one, sort_keys=True) == json.dumps(other, sort_keys=True)
    assert (id_of(request(one)) == id_of(request(other))) == equal
