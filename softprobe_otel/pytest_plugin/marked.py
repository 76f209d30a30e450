"""One marked test's episode: it spans the function-scoped fixtures, and is judged when pytest has judged the test."""

from __future__ import annotations

import contextlib
import os
import re

import pytest

from softprobe_otel._util.text import counted, inert, short_path
from softprobe_otel.config.options import OUTPUTS
from softprobe_otel.diagnostics import MissDiagnostic
from softprobe_otel.episodes.episode import Episode
from softprobe_otel.episodes.outcome import Outcome
from softprobe_otel.errors import ReplayMissError
from softprobe_otel.guard.absence import missing_kernel_guards
from softprobe_otel.pytest_plugin.settings import MarkedTestSettings
from softprobe_otel.pytest_plugin.summary import Summary
from softprobe_otel.runs.owned import OwnedEpisode
from softprobe_otel.shared_state.run_state import Missed
from softprobe_otel.tape.files import PARTIAL_SUFFIX
from softprobe_otel.tape.format import READINGS

_AS_OPTION = re.compile(r"--(live|fallback|ignore|pin|mute)\b")
_ADVICE = "To record it again, run the test with --softprobe-mode=record."


def describe_misses(misses: list[MissDiagnostic]) -> str:
    """Return the first miss in full, and the number of the others."""
    return inert(
        str(misses[0]) + (f"\nand {counted(len(misses) - 1, 'more miss', 'more misses')}" if misses[1:] else "")
    )


class MarkedTest:
    """The episode and the result of one marked test."""

    def __init__(self, item: pytest.Item, settings: MarkedTestSettings) -> None:
        self.item = item
        self.settings = settings
        self.passed = False
        self.failed = False
        self._owned: OwnedEpisode | None = None
        self._misses_told = 0

    def begin(self, request: pytest.FixtureRequest) -> Episode:
        """Start the test's episode, which stops when its function-scoped fixtures have been torn down."""
        tape, options, instrument, _ = self.settings
        for option in OUTPUTS.keys() & options.keys():
            with contextlib.suppress(OSError):  # the run reports what it cannot write
                os.makedirs(os.path.dirname(options[option]), exist_ok=True)  # type: ignore[literal-required]
        folders = _temporary_folders(request)
        owned = self._owned = OwnedEpisode(tape, options, instrument, under_pytest=True, more_folders=folders)
        request.addfinalizer(owned.stop)
        return owned.episode

    def new_misses(self, shown: BaseException | None = None) -> str:
        """Describe the misses that fail the test and were not yet reported, from any thread or process."""
        if self._owned is None or not self.settings.replays:
            return ""
        allowed = self.settings.options.get("allow_misses")
        missed = [event for event in self._owned.episode.run_state.events() if isinstance(event, Missed)]
        misses = [event.diagnostic for event in missed if event.always_fails or not allowed]
        new, self._misses_told = misses[self._misses_told :], len(misses)
        if not new:  # the text of an allowed miss says nothing, so a test that one has failed needs the diagnostic
            return describe_misses([shown.diagnostic]) if allowed and isinstance(shown, ReplayMissError) else ""
        is_shown = isinstance(shown, ReplayMissError) and shown.diagnostic == new[0]
        text = f"The tape is {short_path(self.settings.tape)}. {_ADVICE}"
        text = text if is_shown else f"{describe_misses(new)}\n{text}"
        if option := _AS_OPTION.search(" ".join(new[0].remedies)):
            text += f" On the marker, {option[0]} X is written {option[1]}=X."
        return text

    def finish(self, summary: Summary) -> str:
        """Keep or discard a recording. Returns what else fails the test, if anything does."""
        if self._owned is None:
            return ""
        self._owned.stop()
        misses = self.new_misses()
        owned, self._owned = self._owned, None
        succeeded = self.passed and not self.failed and not misses
        outcome = owned.finish(succeeded=succeeded, error_type="failed" if self.failed else "skipped")
        if outcome is None:
            return ""
        self._summarise(outcome, summary, succeeded)
        unused = str(outcome.unused) if outcome.unused and succeeded else ""
        return inert("\n".join(filter(None, [misses, unused, *outcome.failures])))

    def _summarise(self, outcome: Outcome, summary: Summary, succeeded: bool) -> None:
        tape, test = self.settings.tape, self.item.nodeid
        if outcome.kept_at and outcome.kept_at.name.endswith(PARTIAL_SUFFIX):
            if outcome.entries:
                summary.add("unkept", short_path(outcome.kept_at))
            else:
                outcome.kept_at.unlink()
        elif outcome.kept_at:
            summary.add("recorded", f"{short_path(tape)}: {counted(outcome.entries, 'entry', 'entries')}")
        if outcome.left_over and succeeded:
            summary.add("unused", f"{short_path(tape)}: {outcome.left_over}")
        if outcome.misses and not outcome.misses_fail:
            summary.add("allowed", *(f"{test}: {miss.operation}" for miss in outcome.misses))
        for dependency in outcome.closure.dependencies:
            if dependency.provider in ("live", "unsupported") and dependency.category not in READINGS:
                summary.add(dependency.provider, f"{test}: {dependency.operation}")
        if outcome.mode == "replay":
            summary.add("unguarded", *missing_kernel_guards())
        summary.add("notes", *(f"{test}: {note}" for note in outcome.notes))


def _temporary_folders(request: pytest.FixtureRequest) -> dict[str, str]:
    """Return pytest's temporary folders by their tokens. Their paths differ with each session and worker."""
    folders = {}
    if "tmp_path" in request.fixturenames or "tmpdir" in request.fixturenames:
        folders["<tmp_path>"] = os.fspath(request.getfixturevalue("tmp_path"))
    if factory := getattr(request.config, "_tmp_path_factory", None):
        folders["<basetemp>"] = os.fspath(factory.getbasetemp())
    return folders
