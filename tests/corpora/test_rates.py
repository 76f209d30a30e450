"""The rates that docs/secrets.md gives, and checks that the measurement can fail."""

import pytest

import softprobe_otel as sp
from corpora.recording import recorder
from corpora.samples import TEXT_ROUTES, Sample, samples, templates
from softprobe_otel.report.leaks import find_leaks
from softprobe_otel.report.lookalikes import find_lookalikes

SEEDS = range(2)
KEY = "ghp_" + "Zq7Lw2" * 6
FORMS = dict.fromkeys(TEXT_ROUTES, "{}") | {
    "arguments": '{{"note": "{}"}}',
    "form": "note={}",
    "headers": "X-Note: {}",
    "issued": "X-Note: {}",
    "url": "/?note={}",
    "variable": "NOTE={}",
}


@pytest.fixture(scope="module")
def recording():
    with recorder() as recording:
        yield recording


@pytest.mark.parametrize("route", FORMS)
def test_each_route_shows_a_value_that_stays_on_the_tape(recording, route):
    sample = Sample("control", route, "", FORMS[route].format("marmalade"), ["marmalade"])
    assert recording.leaks(sample)
    assert not recording.changes(sample)


@pytest.mark.parametrize("route", FORMS)
def test_each_route_shows_a_value_that_is_replaced(recording, route):
    sample = Sample("control", route, "", FORMS[route].format(KEY), [KEY])
    assert not recording.leaks(sample)
    assert recording.changes(sample)


def test_samples_are_seeded_and_labelled():
    credentials, ordinary = (list(samples(corpus, [0])) for corpus in ("credentials", "ordinary"))
    assert credentials == list(samples("credentials", [0])) != list(samples("credentials", [1]))
    assert all(sample.credentials for sample in credentials)
    assert not any(sample.credentials for sample in ordinary)
    for corpus in ("credentials", "ordinary"):
        kinds = [kind for kind, *_ in templates(corpus)]
        assert len(set(kinds)) == len(kinds) > 300


@pytest.mark.slow
@pytest.mark.timeout(300)  # thousands of recordings
def test_at_least_99_percent_of_credentials_are_removed(recording):
    drawn = list(samples("credentials", SEEDS))
    leaked = [sample.kind for sample in drawn if recording.leaks(sample)]
    assert len(leaked) <= len(drawn) / 100, leaked


@pytest.mark.slow
@pytest.mark.timeout(300)  # thousands of recordings
def test_no_ordinary_value_is_changed_and_verify_warns_of_few(recording):
    drawn, changed, warned = list(samples("ordinary", SEEDS)), [], []
    for sample in drawn:
        is_changed = recording.changes(sample)
        tape = sp.load_tape(recording.tape)
        if is_changed or any(find_leaks(tape)):
            changed.append(sample.kind)
        if any(find_lookalikes(tape)):
            warned.append(sample.kind)
    assert changed == []
    assert len(warned) <= len(drawn) / 50, warned
