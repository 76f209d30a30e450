"""Wrapped calls. Every body draws on os.urandom, so one that ran again would print something else."""

import asyncio
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import os
import pathlib
import subprocess
import types
import typing
import uuid
import zoneinfo

import pydantic

import softprobe_otel as sp


class Tier(enum.Enum):
    GOLD = "gold"


class Point(typing.NamedTuple):
    x: int
    y: float


@dataclasses.dataclass
class Account:
    id: str
    tier: Tier


class Order(pydantic.BaseModel):
    id: str
    total: decimal.Decimal


class RefusedError(Exception):
    def __init__(self, code):
        super().__init__(f"refused with {code}")
        self.code = code


VALUES = [
    [None, True, 2**70, -0.0, float("inf"), 1 + 2j, "é\u2028\ud800", b"\x00\xff", bytearray(b"ab"), range(1, 9, 2)],
    [
        decimal.Decimal("42.00"),
        fractions.Fraction(1, 3),
        uuid.UUID(int=7),
        pathlib.PurePosixPath("a/b"),
        pathlib.Path("c"),
    ],
    [
        datetime.datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=zoneinfo.ZoneInfo("Europe/Paris")),
        datetime.date(2024, 1, 2),
    ],
    [datetime.time(3, 4, tzinfo=datetime.UTC), datetime.timedelta(days=-1, microseconds=5)],
    [(1, (2,)), {3}, frozenset({4}), {(1, 2): "pair", 3: "int"}, {"$tuple": "a key of the user's"}],
    [collections.OrderedDict(b=1, a=2), collections.Counter("aab"), collections.defaultdict(list, a=[1])],
    [collections.deque([1], 3), Tier.GOLD, Point(1, 2.0), Account("A-42", Tier.GOLD), Order(id="B-7", total="1.50")],
    [types.SimpleNamespace(a=1), subprocess.CompletedProcess(["true"], 0, b"out")],
]


def mark():
    return os.urandom(4).hex()


@sp.tool(read_only=True)
def echo(value, times=1):
    return value, mark()


@sp.tool("crm.refund")
def refund(order, api_key):
    try:
        raise KeyError(order)
    except KeyError as error:
        raise RefusedError(mark()) from error


@sp.tool
def haggle():
    offer = yield mark()
    try:
        yield offer, mark()
    except ValueError:
        return mark()


@sp.tool
async def pages():
    for _ in range(3):
        yield mark()


class Crm:
    def __init__(self, region):
        self.region = region

    @sp.tool
    async def balance(self):
        return self.region, mark()


async def main():
    print([page async for page in pages()])
    print(await asyncio.gather(Crm("eu").balance(), Crm("us").balance()))


for value in VALUES:
    returned, marked = echo(value)
    print(repr(returned) == repr(value), marked)
try:
    refund("B-7", api_key="k7Qm2Xv9Lp4Zr8Tn3Wb6")
except RefusedError as error:
    print(error, error.code, repr(error.__cause__))
talk = haggle()
print(next(talk), talk.send(5))
try:
    talk.throw(ValueError("no"))
except StopIteration as stop:
    print(stop.value)
print(next(haggle()))
asyncio.run(main())
for wrap in (sp.wrap_tool_call, sp.wrap_http_client, sp.wrap_mcp_call, sp.wrap_child_process):
    print(wrap(operation="search", args=[{"q": "refund"}], fn=mark))
print(sp.wrap_fs(operation="read", path="notes.txt", args=[], fn=mark))
