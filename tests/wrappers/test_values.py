import collections
import dataclasses
import datetime as dt
import enum
import json
import pathlib
import subprocess
import sys
import threading
import typing
import uuid
import zoneinfo
from decimal import Decimal

import msgspec
import pydantic
import pytest
from hypothesis import given, strategies as st

import softprobe_otel as sp
from softprobe_otel.serialization.values import Decoder, Encoder
from softprobe_otel.tape.format import Payload

constructed = []
T = typing.TypeVar("T")


class Plan(enum.StrEnum):
    FREE = "free"


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


class Point(typing.NamedTuple):
    x: int
    y: Decimal


@dataclasses.dataclass(frozen=True, slots=True)
class Line:
    cents: int
    where: Point

    def __post_init__(self):
        constructed.append(self)


class Account(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="allow")

    id: uuid.UUID = pydantic.Field(alias="accountId")
    site: pydantic.HttpUrl
    plan: Plan = Plan.FREE
    _seen: int = 3

    @pydantic.model_validator(mode="after")
    def note(self):
        constructed.append(self)
        return self


class Page(pydantic.BaseModel, typing.Generic[T]):
    items: list[T]


ACCOUNT = Account(accountId=uuid.UUID(int=7), site="https://shop.example/a", nickname="Zo")
VALUES = [
    None,
    b"\xff\x00",
    bytearray(b"text"),
    (1, [2, (3,)]),
    {1, "a"},
    frozenset({(1, 2)}),
    {2: "b", (1,): None},
    {"z": 1, "a": {"$tuple": [1]}},
    [float("inf"), -0.0, 10**30, 1j, "\udcff"],
    dt.datetime(2027, 10, 31, 2, 30, tzinfo=zoneinfo.ZoneInfo("Europe/Berlin"), fold=1),
    [dt.datetime(2027, 1, 2, tzinfo=dt.UTC), dt.date(2027, 1, 2), dt.time(9, 5), dt.timedelta(-1, 5)],
    Decimal("1.10"),
    pathlib.Path("a/b.txt"),
    [Plan.FREE, Access.READ | Access.WRITE],
    Line(5, Point(1, Decimal(2))),
    ACCOUNT,
    Page[Account](items=[ACCOUNT]),
    pydantic.RootModel[list[int]]([1]),
    [
        collections.OrderedDict(b=1),
        collections.Counter("aab"),
        collections.defaultdict(list, a=[1]),
        collections.deque([1], 3),
    ],
]


def replayed(value):
    tape = sp.empty_tape()
    with sp.episode(tape, instrument=False):
        assert sp.wrap_tool_call(operation="get", args=[value], fn=lambda: value) is value
    constructed.clear()
    with sp.episode(tape, instrument=False):
        return sp.wrap_tool_call(operation="get", args=[value], fn=pytest.fail)


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_a_value_comes_back_in_its_own_shape_with_no_constructor_run(value):
    back = replayed(value)
    assert (type(back), back) == (type(value), value)
    assert isinstance(value, set) or repr(back) == repr(value)
    assert constructed == []


def test_a_replayed_model_behaves_as_the_recorded_one():
    back = replayed(ACCOUNT)
    assert back.model_dump_json(exclude_unset=True) == ACCOUNT.model_dump_json(exclude_unset=True)
    assert (back.nickname, back._seen) == ("Zo", 3)


def test_classes_defined_in_a_function_and_command_results():
    @dataclasses.dataclass
    class Local:
        result: subprocess.CompletedProcess

    back = replayed(Local(subprocess.CompletedProcess(["ls"], 0, b"a\n")))
    assert (type(back), back.result.stdout) == (Local, b"a\n")


def test_a_secret_string_replays_as_a_placeholder():
    assert replayed(pydantic.SecretStr("planted-0123456789")).get_secret_value().startswith("__secret_")


leaves = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(allow_nan=False),
    st.text(st.characters()),
    st.binary(),
    st.decimals(allow_nan=False),
    st.uuids(),
    st.datetimes(),
    st.timedeltas(),
    st.sampled_from(["$", "$set", "$$"]),
)


@given(
    st.recursive(
        leaves, lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(leaves, inner), max_leaves=8
    )
)
def test_the_codec_round_trips(value):
    assert repr(Decoder().decode(msgspec.json.decode(msgspec.json.encode(Encoder().encode(value))))) == repr(value)


def looped():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("value", "named"), [({"a": [threading.Lock()]}, "_thread.lock"), (looped(), "contains itself")]
)
def test_an_untapeable_result_reaches_the_program_and_fails_the_recording(value, named, tape):
    with pytest.raises(sp.RecordingError, match=f"crm.open gave .*{named}.*Use plain data"), sp.episode(tape):
        seen = sp.wrap_tool_call(operation="crm.open", fn=lambda: value)
    assert seen is value
    assert not tape.exists()
    with pytest.raises(sp.UntapeableValueError, match=named), sp.episode(f"{tape}.partial"):
        sp.wrap_tool_call(operation="crm.open", fn=pytest.fail)


def test_an_unmatchable_argument_is_named_and_can_be_ignored(tape):
    query = sp.tool("db.query")(lambda connection, sql: sql.upper())
    with pytest.raises(sp.RecordingError, match=r"db.query: its argument connection .*_thread.lock.*json:connection"):  # noqa: SIM117
        with sp.episode(tape):
            query(threading.Lock(), "a")
    for _ in range(2):
        with sp.episode(tape, ignore="json:connection"):
            assert query(threading.Lock(), "a") == "A"


class Dangerous:
    def __new__(cls, *_):
        pytest.fail("a tape ran a constructor")


@pytest.mark.parametrize(
    "spelled",
    [
        {"$object": ["this:Zen", {}]},
        {"$object": [f"{__name__}:Dangerous", {}]},
        {"$object": ["subprocess:Popen", {"args": "true"}]},
        {"$enum": [f"{__name__}:Dangerous", 1]},
        {"$namedtuple": ["os:system", {}]},
        {"$url": [f"{__name__}:Dangerous", "x"]},
        {
            "$exception": {
                "classes": ["this:Error", f"{__name__}:Dangerous"],
                "args": [],
                "message": "",
                "attributes": {},
            }
        },
        {"$pickle": "gARLAS4="},
        {"$uuid": 5},
    ],
)
def test_a_tape_cannot_import_or_construct(spelled):
    with sp.episode(tape := sp.empty_tape(), instrument=False):
        sp.wrap_tool_call(operation="get", fn=lambda: 1)
    tape.entries[0].response.body = Payload(json.dumps(spelled))
    with pytest.raises(sp.UntapeableValueError, match="entry 1"), sp.episode(tape, instrument=False):
        sp.wrap_tool_call(operation="get", fn=pytest.fail)
    assert "this" not in sys.modules
