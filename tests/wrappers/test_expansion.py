"""A value whose shared parts would expand without bound is refused quickly, and ordinary sharing is not."""

import dataclasses
import functools

import pytest

import softprobe_otel as sp


@dataclasses.dataclass
class Node:
    left: object
    right: object


def doubled(join):
    return functools.reduce(lambda part, _: join(part, part), range(40), "leaf")


VAST = {
    "list": lambda: doubled(lambda *parts: list(parts)),
    "tuple": lambda: doubled(lambda *parts: parts),
    "dict": lambda: doubled(lambda left, right: {"left": left, 2: right}),
    "dataclass": lambda: doubled(Node),
    "text": lambda: ["x" * 1_000_000] * 100_000,
}


def fail(value):
    raise ValueError(value)


@pytest.mark.parametrize("kind", VAST)
@pytest.mark.parametrize("place", ["result", "argument", "exception"])
def test_it_fails_the_recording_by_the_tools_name(tape, kind, place):
    value, outcomes = VAST[kind](), []
    action = {"result": lambda: value, "argument": lambda: value, "exception": lambda: fail(value)}[place]
    with pytest.raises(sp.RecordingError, match=r"graph.*shared so often"), sp.episode(tape, instrument=False):
        try:
            outcomes.append(sp.wrap_tool_call(operation="graph", args=[value] * (place == "argument"), fn=action))
        except ValueError as error:
            outcomes += error.args
    assert [id(outcome) for outcome in outcomes] == [id(value)]


def test_it_is_refused_as_an_input(tape):
    with pytest.raises(sp.UsageError, match=r"input.*shared so often"):
        sp.episode(tape, input=VAST["list"]())


def test_a_table_of_one_shared_row_is_taped(round_trip):
    table = [[0] * 200] * 200
    assert round_trip(lambda: sp.wrap_tool_call(operation="zeros", fn=lambda: table)) == (table, table)
