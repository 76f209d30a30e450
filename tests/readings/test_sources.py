import pytest
from hypothesis import given, strategies as st

from softprobe_otel.readings.callers import CallerKind
from softprobe_otel.readings.sources import Clock, Names, Numbers
from softprobe_otel.readings.zone import Zone

CLOCK, NUMBERS = Clock("clock", CallerKind.LIBRARY, "any"), Numbers("numbers", CallerKind.LIBRARY)


@pytest.mark.parametrize(("source", "value"), [(CLOCK, st.integers()), (NUMBERS, st.integers(min_value=0))])
@given(data=st.data())
def test_stretches_join_and_read_back(source, value, data):
    stretches = data.draw(st.lists(st.lists(value, min_size=1)))
    spelled = " ".join(map(source.encode, stretches))
    assert source.parse(spelled.split()) == [value for stretch in stretches for value in stretch]


def test_a_name_of_another_form_is_not_served():
    names = Names("names", CallerKind.LIBRARY, "[a-z]{8}")
    assert names.parse(["abcdefgh", "../../ab", "abcdefgh/x"]) == ["abcdefgh", None, None]


@pytest.mark.parametrize("name", ["/etc/passwd", ":/etc/passwd", "../../etc/passwd", "Europe/../../x"])
def test_a_zone_is_never_a_path(name):
    assert list(Zone(name, name, 19800, 0).tz_values()) == ["<LOCAL>-5:30:00"]
