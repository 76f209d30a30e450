"""A survey that follows the kernel's reports finds what one finds that looks at everything."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

from hypothesis import given, settings, strategies as st

from softprobe_otel.filesystem import survey
from support.disks import fill

paths = st.sampled_from(["a", "b", "a/a", "a/b", "b/a", "a/a/a", "a/a/b", "c"])
ACTIONS = {
    "write": lambda path, _: path.write_text("new"),
    "mkdir": lambda path, _: path.mkdir(parents=True),
    "remove": lambda path, _: shutil.rmtree(path) if path.is_dir() else path.unlink(),
    "move": os.rename,
    "chmod": lambda path, _: path.chmod(0o700),
}
steps = st.lists(st.tuples(st.sampled_from(sorted(ACTIONS)), paths, paths), max_size=4)


def perform(root, some):
    for action, path, other in some:
        with contextlib.suppress(OSError):
            ACTIONS[action](root / path, root / other)


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.lists(st.tuples(steps, steps), min_size=2, max_size=4))
def test_it_agrees_with_a_full_survey(rounds):
    with tempfile.TemporaryDirectory() as scratch, contextlib.closing(survey.Listings()) as kept:
        root = fill(Path(scratch, "tree"), {"a/a/a": "", "a/b": "", "c": "", **{f"many/{n}": "" for n in range(400)}})
        for between, during in rounds:
            perform(root, between)
            full, watched = (survey.Survey({str(root): False}, lambda _: False, scratch, one) for one in (None, kept))
            full.since = watched.since
            perform(root, during)
            assert watched.changes() == full.changes()


def test_only_the_folder_that_changed_is_listed_again(tmp_path, monkeypatch):
    root = fill(tmp_path / "tree", {f"{n % 20}/{n}": "" for n in range(400)})
    with contextlib.closing(survey.Listings()) as kept:
        survey.Survey({str(root): False}, lambda _: False, str(tmp_path), kept).changes()
        listed, real = [], survey._list
        monkeypatch.setattr(survey, "_list", lambda path, *more: listed.append(path) or real(path, *more))
        second = survey.Survey({str(root): False}, lambda _: False, str(tmp_path), kept)
        (root / "3/3").write_text("new")
        assert (second.changes(), listed) == ({str(root / "3/3"): False}, [str(root / "3")])
