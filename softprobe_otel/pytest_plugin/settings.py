"""A marked test's tape and options, from its markers, the command line, the environment and the project."""

from __future__ import annotations

import contextlib
import functools
import os
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from softprobe_otel._util.text import short_path
from softprobe_otel.config.defaults import anchored, combined, project_defaults
from softprobe_otel.config.options import Options, checked, from_environment
from softprobe_otel.episodes.instrumentation import instrumentor_names
from softprobe_otel.errors import SoftprobeError, TapeError, UsageError
from softprobe_otel.pytest_plugin.layout import MARKER, is_marked, tape_of
from softprobe_otel.pytest_plugin.outputs import outputs_of


class MarkedTestSettings(NamedTuple):
    """How one marked test is run."""

    tape: Path
    options: Options
    instrument: list[str] | None
    replays: bool


class OptionSources:
    """The session's sources of options. They are read once, so that no test can change them for the next."""

    def __init__(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        self._items = items
        self._environment = checked(from_environment())
        self._asked_mode = config.getoption("softprobe_mode")
        self._ci_decides = bool(os.environ.get("CI")) and not self._asked_mode and "mode" not in self._environment
        self.defaults_in = functools.cache(project_defaults)

    def settings_for(self, item: pytest.Item) -> MarkedTestSettings:
        """Return a test's tape and options. Raises a SoftprobeError if the test cannot be run."""
        tape, (options, instrument) = tape_of(item), self._given_to(item)
        for option, path in outputs_of(item, options).items():
            if (writers := self._writers[os.path.realpath(path)]) > 1:
                raise UsageError(
                    f"{option} is {short_path(Path(path))}, which {writers} tests would each replace; "
                    "name a folder, and each test gets a place in it"
                )
            options[option] = path  # type: ignore[literal-required]
        mode = self._asked_mode or ("replay" if self._ci_decides else options.get("mode", "auto"))
        exists = os.path.lexists(tape)
        if mode == "replay" and not exists:
            cause = "the CI variable is set" if self._ci_decides else "the mode is replay"
            raise TapeError(
                f"{short_path(tape)} does not exist, and is not recorded because {cause}; "
                "record it with --softprobe-mode=auto, and commit it"
            )
        options["mode"] = mode if exists else "auto"  # under `record`, a failed first run would become the tape
        return MarkedTestSettings(tape, options, instrumentor_names(instrument), exists and mode != "record")

    def _given_to(self, item: pytest.Item) -> tuple[Options, Any]:
        """Return a test's options from every source, and its `instrument`."""
        markers = [_keywords(marker) for marker in item.iter_markers(MARKER)][::-1]
        chosen = [given.pop("instrument") for given in markers if "instrument" in given]
        folder = item.path.parent
        options = combined(self.defaults_in(folder), self._environment, *(anchored(one, folder) for one in markers))
        return options, chosen[-1] if chosen else True

    @functools.cached_property
    def _writers(self) -> Counter[str]:
        """How many of the selected tests write to each path."""
        writers: Counter[str] = Counter()
        for item in filter(is_marked, self._items):
            with contextlib.suppress(SoftprobeError):  # which that test reports
                writers.update(map(os.path.realpath, outputs_of(item, self._given_to(item)[0]).values()))
        return writers


def _keywords(marker: pytest.Mark) -> dict[str, Any]:
    keywords = dict(marker.kwargs)
    tapes = [*marker.args, keywords.pop("tape")] if "tape" in keywords else marker.args
    if len(tapes) > 1 or not all(tape is None or isinstance(tape, str | os.PathLike) for tape in tapes):
        raise UsageError(f"the {MARKER} marker takes one path of a tape, and options by name; it was given {tapes!r}")
    return keywords
