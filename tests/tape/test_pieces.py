import random

from hypothesis import given, strategies as st

from softprobe_otel.tape.delta import apply_delta, common_prefix, common_suffix, make_delta, resemblance
from softprobe_otel.tape.spool import Spool, cut, pack_sizes, unpack_sizes

paragraphs = st.lists(st.tuples(st.integers(0, 8), st.sampled_from([1, 40, 300, 2000])), max_size=12).map(
    lambda parts: b"".join(random.Random(seed).randbytes(size) if seed else b"a" * size for seed, size in parts)
)


@given(paragraphs, paragraphs)
def test_a_delta_rebuilds_its_payload(base, data):
    assert apply_delta(base, *make_delta(base, data)) == data


@given(paragraphs, paragraphs, paragraphs)
def test_common_prefix_and_suffix(shared, left, right):
    assert common_prefix(shared + b"0" + left, shared + b"1" + right) == len(shared)
    assert common_prefix(left + shared, right + shared + b"1", len(left), len(right)) == len(shared)
    left, right = left + b"0" + shared, right + b"1" + shared
    assert common_suffix(left, right + b"more", len(left), len(right), min(len(left), len(right))) == len(shared)


@given(paragraphs, paragraphs, st.integers(0, 3000))
def test_only_a_small_resemblance_is_passed_over(base, data, least):
    full = resemblance(base, data)
    assert resemblance(base, data, least) in ((full, 0) if full < least else (full,))


def test_a_spool_that_has_moved_to_a_file_keeps_its_last_pieces():
    pieces = [bytes([number]) * 30_000 for number in range(250)]
    spool = Spool(pieces[:200])
    assert spool.read() == b"".join(pieces[:200])
    for piece in pieces[200:]:
        spool.append(piece)
    assert b"".join(spool.blocks()) == b"".join(pieces)


@given(st.lists(st.binary(min_size=1, max_size=3), max_size=20), st.integers(1, 9))
def test_chunk_boundaries_survive_packing_and_any_block_size(chunks, block):
    spool = Spool(chunks)
    data = spool.read()
    blocks = [data[at : at + block] for at in range(0, len(data), block)] if len(chunks) > 1 else chunks
    assert list(cut(blocks, unpack_sizes(pack_sizes(spool.sizes) or ()))) == chunks
