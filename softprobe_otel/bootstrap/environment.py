"""The variables through which a child Python finds its run.

This module imports nothing of ours: a task runner loads it in an interpreter that may lack our dependencies.
"""

from __future__ import annotations

import os
from collections.abc import Mapping

PREFIX = "OTEL_PYTHON_SOFTPROBE_"
RUN = PREFIX + "RUN"
ASKED_LIVE = "_" + PREFIX + "ASKED_LIVE"  # beneath a `live` rule, a Python that cannot join may still run
BUILD_TOOL = "_" + PREFIX + "BUILD_TOOL"  # tells a Python that our variables were left out on purpose
BOOTSTRAP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")


def joining_variables(folder: str, environment: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Return the variables to add to `environment`, so that a child Python joins the run."""
    inherited = without_run(environment).get("PYTHONPATH")
    return {RUN: folder, "PYTHONPATH": os.pathsep.join([BOOTSTRAP, inherited]) if inherited else BOOTSTRAP}


def for_build_tools(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the whole environment for an installer or another build tool, which stays outside the run."""
    return {**without_run(environment), BUILD_TOOL: "1"}


def without_run(environment: Mapping[str, str]) -> dict[str, str]:
    """Return `environment` without our variables and our PYTHONPATH entry."""
    clean = {name: value for name, value in environment.items() if not name.startswith((PREFIX, "_" + PREFIX))}
    entries = clean.get("PYTHONPATH", "").split(os.pathsep)
    if BOOTSTRAP in entries:
        clean["PYTHONPATH"] = os.pathsep.join(entry for entry in entries if entry != BOOTSTRAP)
        if not clean["PYTHONPATH"]:
            del clean["PYTHONPATH"]
    return clean


def as_text(environment: Mapping[str, str] | Mapping[bytes, bytes] | None) -> dict[str, str]:
    """Return a copy, in str, of the `env` that a program gave for a child. None stands for os.environ."""
    given = os.environ if environment is None else environment
    return {os.fsdecode(name): os.fsdecode(value) for name, value in given.items()}


def become(environment: Mapping[str, str]) -> None:
    """Make os.environ equal to `environment`."""
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update({name: value for name, value in environment.items() if os.environ.get(name) != value})
