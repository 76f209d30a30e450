"""Watches a fixture that outlives one test. It is on no test's tape, so a replay lets it reach only local files."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence

import pytest

from softprobe_otel.config.options import Options
from softprobe_otel.config.policy import Policy
from softprobe_otel.config.rules import Rules
from softprobe_otel.episodes.divergence.effects import only_handles_files
from softprobe_otel.episodes.outcome import Outcome
from softprobe_otel.pytest_plugin.keys import placeholders_set
from softprobe_otel.pytest_plugin.marked import describe_misses
from softprobe_otel.pytest_plugin.settings import MarkedTestSettings
from softprobe_otel.pytest_plugin.summary import Summary
from softprobe_otel.runs.owned import OwnedEpisode
from softprobe_otel.tape.tape import empty_tape

_WHOLE_HOST = re.compile(r"^(?:https?://|http:)(?=[^/]+$)")


@contextlib.contextmanager
def watched(name: str, settings: MarkedTestSettings | None, keys: dict[str, str], summary: Summary) -> Iterator[None]:
    """Run part of a fixture under the guard, and fail if it reaches outside during a replay.

    `settings` are those of the marked test that sets the fixture up. For an unmarked one nothing is refused.
    """
    given = settings.options if settings else Options()
    replays = settings is not None and settings.replays
    options = Options(
        mode="replay" if replays else "record",
        live=_for_guard([*given.get("live", ()), *given.get("fallback", ())]),
        mute=_for_guard(given.get("mute", ())),
        redact=given.get("redact", ()),
        ordinary=given.get("ordinary", ()),
    )
    # Commands are how such fixtures make the repositories and folders that the tests then need.
    live = Rules(options["live"], also={"process": only_handles_files})
    policy = Policy(live, Rules(()), Rules(options["mute"]))
    # Only the guard: the files, threads and workers that the fixture leaves behind must be real ones.
    with placeholders_set(keys if replays else {}):
        owned = OwnedEpisode(empty_tape(), options, ["guard"], policy=policy)
        try:
            yield
        finally:
            owned.stop()
            if outcome := owned.finish(succeeded=True):
                _judge(name, outcome, summary)


def _judge(name: str, outcome: Outcome, summary: Summary) -> None:
    if outcome.misses:
        first = outcome.misses[0]
        first.detail = "a fixture that outlives its test is on no tape"
        first.remedies = [
            "make the fixture function-scoped, which puts its calls on each test's tape",
            'give its calls a tape of their own: with sp.episode("NAME.tape")',
            "let it run for real with a rule on the marker: live='socket:HOST:PORT' or live='process:COMMAND'",
        ]
        message = f"the {name} tried to reach outside during a replay\n{describe_misses(outcome.misses)}"
        raise pytest.fail.Exception(message, pytrace=False) from None
    for one in outcome.closure.dependencies:
        if one.provider != "simulated":
            summary.add("live" if one.provider == "live" else "unsupported", f"{name}: {one.operation}")


def _for_guard(rules: Sequence[str]) -> list[str]:
    """Add a `socket:` rule for each rule on a whole host, since the guard sees connections and no requests."""
    return [*rules, *(_WHOLE_HOST.sub("socket:", rule) for rule in rules if _WHOLE_HOST.match(rule))]
