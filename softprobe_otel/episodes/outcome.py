"""How a run went."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec import Struct

from softprobe_otel.diagnostics import MissDiagnostic
from softprobe_otel.shared_state.closure import ClosureReport
from softprobe_otel.shared_state.plan import Mode


class Outcome(Struct, kw_only=True, dict=True):
    """The result of a finished run, from which its exit code, summary and span are made."""

    mode: Mode
    make_closure: Callable[[], ClosureReport]
    entries: int  # on the tape, less clock readings and random draws
    episode_id: str = ""
    input: Any = None  # as the tape holds it
    kept_at: Path | None = None  # where a recording went
    out: Path | None = None  # where `out` went
    unsettled: str = ""  # why an evaluation tape stays `.partial`
    misses: list[MissDiagnostic] = []
    misses_fail: bool = False
    unused: MissDiagnostic | None = None  # only under `strict`
    left_over: str = ""  # names the entries that a replay did not use
    failures: list[str] = []
    notes: list[str] = []
    replaced: list[str] = []  # the names of what a recording took for secrets

    @functools.cached_property
    def closure(self) -> ClosureReport:
        """The run's closure report."""
        return self.make_closure()
