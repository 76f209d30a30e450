"""The owner's checks on `out` and `fork_at`, and the setup that an `out` tape starts with."""

from __future__ import annotations

import copy
from pathlib import Path

from softprobe_otel._util.real_os import os
from softprobe_otel.config.options import Options
from softprobe_otel.errors import UsageError
from softprobe_otel.shared_state.plan import Mode
from softprobe_otel.tape.files import store_path
from softprobe_otel.tape.format import Setup
from softprobe_otel.tape.tape import Tape


def out_path(options: Options, source: Path | None, mode: Mode) -> Path | None:
    """Return the real path of the `out` tape, if there is one. Raises UsageError."""
    if "out" not in options:
        return None
    out = Path(os.path.realpath(options["out"]))
    if mode == "trace" or "evaluation_tape" in options:
        raise UsageError("out needs an ordinary tape to start from; to make one, record")
    if source is not None and _share_files(out, source):
        raise UsageError(f"out would replace {source}, the tape that this run starts from; give it another name")
    return out


def _share_files(out: Path, source: Path) -> bool:
    """Return whether writing `out` would harm `source`. Sealing a tape also prunes its store."""
    store = Path(os.path.realpath(store_path(source)))
    if store in (Path(os.path.realpath(store_path(out))), out, *out.parents):
        return True
    return os.path.exists(out) and os.path.exists(source) and os.path.samefile(out, source)


def check_fork_point(options: Options, tape: Tape, mode: Mode) -> None:
    """Raise UsageError if `fork_at` has no live rule to start, or lies past the tape's end."""
    if "fork_at" not in options or mode != "replay":
        return
    if not options.get("live"):
        raise UsageError("fork_at says where the live rules take effect, and there is none; add one, such as `model`")
    if options["fork_at"] > len(tape.entries):
        raise UsageError(f"fork_at is {options['fork_at']}, but the tape ends at entry {len(tape.entries)}")


def inherit(setup: Setup, source: Setup, options: Options) -> Setup:
    """Return an `out` tape's setup. It includes the source's, whose placeholders, paths and time the answers hold."""
    merged = copy.deepcopy(source)
    merged.absorb(setup)
    merged.episode_id, merged.failed = setup.episode_id, False
    merged.started_us = source.started_us or setup.started_us
    merged.ignore = list(dict.fromkeys([*source.ignore, *setup.ignore]))
    merged.redact = list(dict.fromkeys([*source.redact, *setup.redact]))
    merged.ordinary = list(dict.fromkeys([*source.ordinary, *setup.ordinary]))
    if "input" in options:
        merged.input = None  # the episode adds its own, once that is scrubbed
    return merged
