import itertools
import random

from hypothesis import given, strategies as st

from softprobe_otel.report.excerpts import line_changes
from softprobe_otel.report.subsequences import common_subsequence, in_order


def longest(left, right):
    row = [0] * (len(right) + 1)
    for item in left:
        above, row = row, [0]
        for at, other in enumerate(right):
            row.append(above[at] + 1 if item == other else max(row[-1], above[at + 1]))
    return row[-1]


def check(left, right):
    pairs = common_subsequence(left, right)
    assert len(pairs) == longest(left, right)
    assert all(left[row] == right[column] for row, column in pairs)
    assert all(one[0] < other[0] and one[1] < other[1] for one, other in itertools.pairwise(pairs))


@given(st.text("abcd", max_size=40), st.text("abce", max_size=40))
def test_it_is_as_long_as_the_table_says(left, right):
    check(left, right)


def test_across_blocks_of_rows():
    chance = random.Random(1)
    check(chance.choices(range(30), k=1100), chance.choices(range(30), k=300))


def test_among_many_calls_that_seldom_repeat():
    """Each stretch has values of its own, so the whole is as long as the stretches together."""
    chance = random.Random(2)
    left, right = ([chance.choices(range(n, n + 6), k=10) for n in range(0, 12_000, 6)] for _ in range(2))
    whole_left, whole_right = ([*itertools.chain(*side)] for side in (left, right))
    pairs = common_subsequence(whole_left, whole_right)
    assert len(pairs) == sum(map(longest, left, right))
    assert all(whole_left[row] == whole_right[column] for row, column in pairs)
    assert all(one[0] < other[0] and one[1] < other[1] for one, other in itertools.pairwise(pairs))


@given(st.permutations(range(12)))
def test_the_most_pairs_stay_in_order(order):
    kept = [right for _, right in in_order(list(enumerate(order)))]
    assert kept == sorted(kept)
    assert len(kept) == longest(order, range(12))


def test_line_changes_leave_out_what_is_far_from_a_change():
    assert list(line_changes("1\n2\n3\n4\n", "1\n2\n3\nfour\n", context=1)) == ["@ 2 equal lines", " 3", "-4", "+four"]
