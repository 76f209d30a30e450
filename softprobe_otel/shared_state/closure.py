"""The closure report: all that a run depended on, and so how reproducible it is."""

from __future__ import annotations

from collections.abc import Iterable
from operator import attrgetter
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from softprobe_otel._util.real_os import os, write_file
from softprobe_otel.tape.format import FILE_FACT, OWN_WRITES, Category, Entry

Provider = Literal["recorded", "simulated", "seeded", "live", "unsupported"]
RunLevel = Literal["hermetic", "pinned_external", "recorded_external", "live"]

_LEVELS: tuple[RunLevel, ...] = ("hermetic", "pinned_external", "recorded_external", "live")
TAPE_REPLAY = "tape_replay"
DIGEST_PIN = "digest_pin"
_REPLAYED = (TAPE_REPLAY,)
_PINNED = f"{FILE_FACT}pinned"
_NAMES = {category: category.value for category in Category}
_SETS_LEVEL = attrgetter("provider", "available_capabilities")


class Dependency(Struct, frozen=True, gc=False):
    """One thing that a run depended on, and what provided it."""

    category: str
    operation: str
    provider: Provider
    call_site: str
    canonical_request_digest: str
    available_capabilities: tuple[str, ...] = ()

    @property
    def level(self) -> RunLevel:
        """The run level that this dependency allows at best."""
        if self.provider in ("live", "unsupported"):
            return "live"
        if DIGEST_PIN in self.available_capabilities:
            return "pinned_external"
        return "recorded_external" if self.provider == "recorded" else "hermetic"


class ClosureReport(Struct, kw_only=True):
    """All of a run's dependencies, and the least reproducible level among them."""

    schema: str = "softprobe.closure-report/v1"
    episode_id: str
    run_level: RunLevel
    dependencies: list[Dependency]


def closure_of(episode_id: str, entries: Iterable[Entry], others: Iterable[Dependency] = ()) -> ClosureReport:
    """Build the report from a tape's entries and the dependencies that are not on it."""
    dependencies = [
        Dependency(
            _NAMES[entry.category],
            entry.operation,
            "recorded",
            entry.call_site,
            entry.request.canonical_digest,
            (DIGEST_PIN,) if entry.response.runtime_type == _PINNED else _REPLAYED,
        )
        for entry in entries
        if entry.response.runtime_type != OWN_WRITES
    ]
    dependencies += others
    one_of_each = dict(zip(map(_SETS_LEVEL, dependencies), dependencies, strict=True)).values()
    level = max((dependency.level for dependency in one_of_each), key=_LEVELS.index, default=_LEVELS[0])
    return ClosureReport(episode_id=episode_id, run_level=level, dependencies=dependencies)


def save_closure_report(path: str | os.PathLike[str], report: ClosureReport) -> None:
    """Write the report as JSON."""
    os.makedirs(Path(path).parent, exist_ok=True)
    write_file(path, msgspec.json.format(msgspec.json.encode(report)) + b"\n")
