"""Where a run keeps what its processes share about files, and which paths are its own output."""

from __future__ import annotations

import functools
import os
from typing import TYPE_CHECKING

import msgspec

from softprobe_otel.filesystem.passthrough import below
from softprobe_otel.filesystem.places import CACHE, normal
from softprobe_otel.shared_state.run_folder import first_proposal
from softprobe_otel.tape.files import COMPANION_SUFFIXES, PARTIAL_SUFFIX

if TYPE_CHECKING:
    from softprobe_otel.episodes.episode import Episode
    from softprobe_otel.shared_state.plan import Plan

LOG_NAME = "files.log"
WORKSPACES_NAME = "workspaces"
PLACES_NAME = "places.json"
TAPE_SUFFIXES = ("", *COMPANION_SUFFIXES)


def shadow_root(run_folder: str) -> str:
    """Return the real path of a run's shadow tree."""
    return os.path.join(_real_folder(run_folder), "shadow")


def _real_folder(run_folder: str) -> str:
    parent, name = os.path.split(run_folder)
    return os.path.join(_real_temporary_folder(parent), name)


_real_temporary_folder = functools.lru_cache(maxsize=1)(os.path.realpath)


def places_of_run(episode: Episode) -> dict[str, str]:
    """Return the run's cwd, project, tmp, home and cache folders. The first process to ask fixes them for all."""

    def here() -> bytes:
        folders = episode.folders
        temporary = episode.plan.temporary_folder
        places = {"<cwd>": folders["<cwd>"], "<project>": folders["<project>"], "<tmp>": temporary}
        places |= episode.plan.more_folders
        places["<home>"] = os.path.abspath(os.path.expanduser("~"))
        if os.path.isabs(cache := os.environ.get("XDG_CACHE_HOME", "")):
            places[CACHE] = cache
        return msgspec.json.encode({token: normal(path) for token, path in places.items()})

    return msgspec.json.decode(first_proposal(episode.plan.folder, PLACES_NAME, here), type=dict[str, str])


def own_files(plan: Plan, tape: str | os.PathLike[str] | None) -> set[str]:
    """Return the paths of the run's tapes, their companion files and its closure report."""
    tapes = [*([os.fspath(tape)] if tape else []), *_given_and_real(plan.given.get("out"))]
    return {*_given_and_real(plan.given.get("closure")), *(path + suffix for path in tapes for suffix in TAPE_SUFFIXES)}


def _given_and_real(path: str | None) -> list[str]:
    return [path, os.path.realpath(path)] if path else []


def output_of(episode: Episode) -> tuple[str, ...]:
    """Return prefixes for every path that the recorder itself writes in this run."""
    plan = episode.plan
    tape = plan.tape and plan.tape.removesuffix(PARTIAL_SUFFIX)
    return below([_real_folder(plan.folder), plan.folder, *own_files(plan, tape)])
