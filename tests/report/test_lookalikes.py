"""`verify` also warns of what only looks like a credential."""

import base64
import gzip
import random

import httpx
import pytest
from click.testing import CliRunner
from hypothesis import given, strategies as st

import softprobe_otel as sp
from softprobe_otel.cli.main import main
from softprobe_otel.report.lookalikes import Lookalike, LookalikeFinder
from support.manual import ROOT

VALUE = base64.b64encode(random.Random(1).randbytes(24), b"aZ").decode()


def verify(*arguments):
    result = CliRunner().invoke(main, ["verify", *map(str, arguments)])
    return result.exit_code, result.output


def record(tape, answer):
    with sp.episode(tape, mode="record", instrument=False):
        sp.wrap_tool_call(operation="look_up", args=[], fn=lambda: answer)


@pytest.mark.parametrize(
    "answer",
    [
        {"relay": VALUE},
        f"Use {VALUE} to get in.",
        f"first line\n{VALUE}\n",
        f"acme_{VALUE}",
        f"acme_live_{VALUE.lower()}",
        f"https://chat.example/incoming-hook/{VALUE}",
        {"licence": VALUE.upper()},
    ],
)
def test_what_the_scrubber_leaves_is_a_warning_that_fails_only_under_strict(tape, answer):
    record(tape, answer)
    code, output = verify(tape)
    assert code == 0
    assert "warning: entry 1 (TOOL_CALL): the response holds" in output
    assert "no credentials found" not in output
    assert not any(VALUE[at : at + 6].lower() in output.lower() for at in range(len(VALUE) - 5))
    assert verify("--strict", tape) == (1, output)


def test_requests_headers_and_compressed_answers_are_searched_and_fields_are_named(tape, world):
    headers = [("Content-Encoding", "gzip"), ("X-Relay", VALUE[::-1])]
    world.route("/")(lambda exchange: exchange.reply(gzip.compress(f"door={VALUE[1:]}".encode()), headers=headers))
    with sp.episode(tape, mode="record"):
        httpx.post(world.url, json={"relay": VALUE})
    assert [line.partition("(HTTP_CLIENT): ")[2] for line in verify(tape)[1].splitlines()[:-1]] == [
        "the request holds 32 random characters under `relay`",
        "the response's head holds 32 random characters under `X-Relay`",
        "the response holds 31 random characters under `door`",
    ]


def test_a_word_that_may_be_part_of_the_credential_is_not_printed():
    assert list(LookalikeFinder().find([f"walrus:{VALUE} otter {VALUE[1:]}".encode()])) == [(32, ""), (31, "")]


def test_an_id_is_not_reported_where_it_comes_again(tape):
    record(tape, [{"id": VALUE}, f"Made {VALUE} for you."])
    assert verify("--strict", tape)[0] == 0


def test_a_placeholder_in_base64_is_neither_a_credential_nor_a_warning(tape):
    record(tape, f"kind: Secret\ndata:\n  password: {base64.b64encode(VALUE.encode()).decode()}\n")
    assert "password: X19zZWNyZXRf" in tape.read_text()
    assert verify("--strict", tape)[0] == 0


def test_a_long_list_says_that_it_was_cut(tape):
    record(tape, [f"{VALUE}{number}" for number in range(30)])
    output = verify(tape)[1]
    assert output.count("random characters") == 20
    assert "and more" in output


@given(st.integers(0, 3000), st.integers(1, 3000))
def test_where_a_body_is_cut_into_blocks_makes_no_difference(padding, size):
    image = base64.b64encode(random.Random(2).randbytes(2400))
    body = b" " * padding + b'"relay": "%s", "id": "%s", "data": "%s"' % (VALUE.encode(), VALUE[1:].encode(), image)
    blocks = [body[at : at + size + 100] for at in range(0, len(body), size + 100)]
    assert list(LookalikeFinder().find(blocks)) == [Lookalike(32, "relay")]


def test_real_tapes_draw_no_warning():
    code, output = verify("--strict", ROOT / "tests" / "released", ROOT / "examples")
    assert code == 0, output
    assert output.count("no credentials found") > 20
