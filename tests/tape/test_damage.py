import json
import re
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

import softprobe_otel as sp

VALUES = [{"z": 1.5, "a": "Zoë ☃"}, "x" * 5000, "x" * 5000 + "y" * 100, b"\xff\x00"]


def calls(run):
    return [
        sp.wrap_tool_call(operation="f", args=[{"n": n, "é": 1e20}], fn=lambda v=v: run(v))
        for n, v in enumerate(VALUES)
    ]


@pytest.fixture
def sealed(tape):
    with sp.episode(tape, input={"b": 1, "a": 2}):
        calls(lambda value: value)
    return tape


def assert_replays(tape):
    with sp.episode(tape, mode="replay", strict=True):
        assert repr(calls(pytest.fail)) == repr(VALUES)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (b" \n", "is empty"),
        (b"interactions:\n- request: {}\n", "not a softprobe-otel tape"),
        (b'{"schema": "other/v1", "entries": []}', "not a softprobe-otel tape"),
        (b"\x89PNG\xff\xfe", "not a softprobe-otel tape"),
        ('{"schema": "softprobe.dependency-tape/v1"}'.encode("utf-16"), "UTF-16"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b'{"schema": "softprobe.dependency-tape/v2", "entries": []}', "newer than this release"),
        (b'{"schema": "softprobe.dependency-tape/v1", "setup": {"input": ' + b"[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_tape_stops_the_run_before_the_program_starts(tape, content, cause):
    if content is not None:
        tape.write_bytes(content)
    with pytest.raises(sp.TapeError, match=cause) as raised, sp.episode(tape, mode="replay"):
        pytest.fail("the program started")
    assert str(tape) in str(raised.value)
    assert content is None or tape.read_bytes() == content


@pytest.mark.parametrize(
    "reformat",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text,
        lambda text: text.rstrip(),
        lambda text: json.dumps(json.loads(text), indent=2),
        lambda text: json.dumps(json.loads(text), sort_keys=True, ensure_ascii=False),
    ],
)
def test_a_reformatted_tape_still_replays(sealed, reformat):
    sealed.write_bytes(reformat(sealed.read_text()).encode())
    assert_replays(sealed)


def test_a_tape_moves_with_its_store(sealed):
    moved = sealed.with_name("été run.tape")
    sealed.rename(moved)
    with pytest.raises(sp.TapeError, match=r"entry 2: .*\.cas folder must travel"):
        sp.load_tape(moved)
    sealed.with_name("run.tape.cas").rename(sealed.with_name("été run.tape.cas"))
    assert_replays(moved)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda lines: lines[:2] + lines[3:], "at entry 2: .*lost or moved"),
        (lambda lines: [lines[0], lines[2], lines[1], *lines[3:]], "at entry 1: .*lost or moved"),
        (lambda lines: [*lines[:3], lines[3].rstrip(","), lines[5]], "at entry 4: it should have 4 entries"),
        (lambda lines: lines[:3], "at entry 2: it is cut short"),
        (lambda lines: [line.replace("1.5", "2.5") for line in lines], "at entry 1: it was changed"),
        (lambda lines: [lines[0].replace('"a":2', '"a":3'), *lines[1:]], "first or last line was changed"),
        (lambda lines: [*lines[:2], "<<<<<<< HEAD", *lines[2:]], "at entry 2: it holds a merge conflict"),
    ],
)
def test_damage_is_named_with_its_entry(sealed, damage, cause):
    sealed.write_text("\n".join(damage(sealed.read_text().splitlines())))
    with pytest.raises(sp.TapeError, match=cause):
        sp.load_tape(sealed)


def test_every_altered_payload_is_noticed(sealed):
    files = [path for path in sealed.with_name("run.tape.cas").iterdir() if not path.name.startswith(".")]
    assert len(files) == 2
    for file in files:
        original = file.read_bytes()
        file.write_bytes(original[:-1] + b"!")
        with pytest.raises(sp.TapeError, match=f"at entry [23]: payload {file.name} was altered"):
            sp.load_tape(sealed)
        file.write_bytes(original)


def test_a_tape_cut_anywhere_is_refused(sealed):
    whole = sealed.read_bytes().rstrip()
    for length in range(len(whole)):
        sealed.write_bytes(whole[:length])
        with pytest.raises(sp.TapeError):
            sp.load_tape(sealed)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=400)
@given(place=st.floats(0, 0.999), dropped=st.integers(0, 3), inserted=st.binary(max_size=2))
def test_changed_bytes_are_refused_or_change_nothing(sealed, place, dropped, inserted):
    whole, changed = sealed.read_bytes(), sealed.with_name("run.tape.partial")
    at = int(place * len(whole))
    changed.write_bytes(whole[:at] + inserted + whole[at + dropped :])
    try:
        loaded = sp.load_tape(changed)
    except sp.TapeError:
        return
    assert (loaded.entries, loaded.setup) == (sp.load_tape(sealed).entries, sp.load_tape(sealed).setup)


@pytest.mark.parametrize("lost", [0, 1])
def test_a_line_that_is_lost_from_a_journal_does_not_give_its_call_the_next_answer(lost, tape, tmp_path):
    with sp.episode(tape, instrument=False):
        for _ in range(3):
            sp.wrap_tool_call(operation="balance", fn=lambda: 1)
        lines = Path(sp.get_episode_context().plan.journal).read_bytes().splitlines(keepends=True)
    del lines[lost - 3]
    (edited := tmp_path / "edited.tape.partial").write_bytes(b"".join(lines))
    with pytest.raises(sp.TapeError, match=f"at entry {lost + 1}: lines before it were lost"):
        sp.load_tape(edited)


@pytest.mark.slow
def test_a_journal_cut_anywhere_gives_the_calls_that_had_finished(tape, tmp_path):
    with sp.episode(tape):
        for number in range(3):
            sp.wrap_tool_call(operation="f", args=[number], fn=lambda: "done")
        whole = Path(sp.get_episode_context().plan.journal).read_bytes()
    cut = tmp_path / "cut.tape.partial"
    for length in range(whole.index(b"\n") + 1, len(whole) + 1):
        cut.write_bytes(whole[:length])
        assert len(sp.load_tape(cut).entries) == len(re.findall(rb'(?m)^{"category".*\n', whole[:length]))
    cut.write_bytes(whole.replace(b"done", b"gone", 1))
    with pytest.raises(sp.TapeError, match="at entry 1: it was changed"):
        sp.load_tape(cut)
