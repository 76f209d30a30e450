import gzip
import random

import pytest
from hypothesis import given, strategies as st

from softprobe_otel.redaction.replacements import Literals, apply_to_stream, find_in_stream, sizes_after
from softprobe_otel.tape import codings

SECRETS = [random.Random(number).randbytes(4 + number % 16).hex().encode() for number in range(80)]


@given(
    st.lists(st.one_of(st.sampled_from(SECRETS), st.integers(1, 40_000).map(b" ".__mul__)), max_size=12),
    st.sampled_from([7001, 65_536, 100_003]),
)
def test_every_literal_is_replaced_at_any_alignment_and_across_blocks(parts, block):
    literals = Literals()
    for secret in SECRETS:
        literals.add(secret, b"#")
    data = b"".join(parts)
    blocks = [data[at : at + block] for at in range(0, len(data), block)]
    edits = find_in_stream(blocks, literals.find)
    edited = b"".join(apply_to_stream(blocks, edits))
    assert edited == b"".join(b"#" if part in SECRETS else part for part in parts)
    assert sum(sizes_after(list(map(len, blocks)), edits)) == len(edited)


@pytest.mark.parametrize("coding", ["gzip", "deflate", "br", "zstd", "gzip,br"])
@given(data=st.binary(max_size=300), block=st.integers(1, 50))
def test_codings_round_trip_in_any_blocks(coding, data, block):
    packed = b"".join(codings.encode([data], coding))
    assert b"".join(codings.decode([packed[at : at + block] for at in range(0, len(packed), block)], coding)) == data


@pytest.mark.parametrize("coding", ["gzip", "br", "zstd"])
def test_a_body_that_inflates_hugely_comes_in_bounded_blocks(coding):
    packed = b"".join(codings.encode([bytes(1 << 20)] * 80, coding))
    sizes = [len(block) for block in codings.decode([packed], coding)]
    assert sum(sizes) == 80 << 20
    assert max(sizes) <= 40 << 20


def test_all_members_of_a_gzip_body_are_read():
    assert b"".join(codings.decode([gzip.compress(b"one") + gzip.compress(b"two")], "gzip")) == b"onetwo"
