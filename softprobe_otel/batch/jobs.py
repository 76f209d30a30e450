"""What a batch is to do: one job for each tape, with outputs that are its alone."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct

from softprobe_otel.config.options import OUTPUTS, Options
from softprobe_otel.errors import UsageError
from softprobe_otel.tape.finding import tapes_at


class Job(Struct, kw_only=True):
    """One tape to replay, with its command and options."""

    tape: str  # as the user gave it
    command: list[str]
    options: dict[str, Any]
    folder: str  # to run in
    limit_s: float | None = None
    log: str | None = None  # the path, less its ending, at which all that the run prints is kept

    def outputs(self) -> dict[str, str]:
        """Return the paths that the job writes, by option."""
        return {option: self.options[option] for option in OUTPUTS if option in self.options}


def plan_jobs(
    paths: Sequence[Path], command: Sequence[str], options: Options, limit_s: float | None, logs: Path | None
) -> list[Job]:
    """Return a job for each tape. Raises UsageError. A missing or damaged tape is left for its run to report."""
    if "evaluation_tape" in options:
        raise UsageError("a batch replays the tapes that it is given, so it takes no evaluation_tape")
    shared: dict[str, Any] = {**options, "mode": "replay"}
    folders = {option: shared[option] for option in OUTPUTS if option in shared}
    for option, folder in (folders | ({"logs": logs} if logs else {})).items():
        if os.path.lexists(folder) and not os.path.isdir(folder):
            raise UsageError(f"in a batch, {option} is a folder with a place for each tape, but {folder} is a file")
    jobs = [
        Job(
            tape=os.fspath(tape),
            command=list(command),
            options=shared | {option: _place(folder, name, OUTPUTS[option]) for option, folder in folders.items()},
            folder=os.getcwd(),
            limit_s=limit_s,
            log=_place(logs, name, "") if logs else None,
        )
        for tape, name in _named_tapes(paths).items()
    ]
    _refuse_collisions(jobs)
    return jobs


def _named_tapes(paths: Sequence[Path]) -> dict[Path, str]:
    """Return each tape once, with its path below the folder that holds them all."""
    tapes: dict[str, Path] = {}
    for tape in tapes_at(paths):
        tapes.setdefault(os.path.realpath(tape), tape)
    root = os.path.commonpath([os.path.abspath(path if path.is_dir() else path.parent) for path in paths])
    return {tape: os.path.relpath(tape, root) for tape in tapes.values()}


def _place(folder: Path | str, name: str, ending: str) -> str:
    return os.path.abspath(os.path.join(folder, name.removesuffix(ending) + ending))


def _refuse_collisions(jobs: list[Job]) -> None:
    tapes = {os.path.realpath(job.tape) for job in jobs}
    places = Counter(os.path.realpath(place) for job in jobs for place in job.outputs().values())
    for place, count in places.items():
        if place in tapes:
            raise UsageError(f"{place} is one of the batch's tapes, and an output would replace it; use another folder")
        if count > 1:
            raise UsageError(f"two outputs would both be {place}; give each option a folder of its own")
