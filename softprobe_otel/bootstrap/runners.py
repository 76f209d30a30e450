"""Makes a task runner hand the run on to the commands that it starts, however it filters their environment.

The runner is not in the episode itself, and nor are the build tools that make the program's environment.
The imports are relative because our sitecustomize loads this folder under another name where the package is absent.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Mapping
from typing import Any

from .environment import ASKED_LIVE, as_text, become, for_build_tools, joining_variables, without_run

# A child that is started from within one of these is a build tool. Any other is taken to be the program.
_BUILD_TOOL_STARTERS = (
    "findpython",
    "hatch.project.frontend",
    "hatch.utils.env",
    "nox.virtualenv",
    "pdm.builders",
    "pdm.cli.commands.venv",
    "pdm.environments",
    "pdm.installers",
    "pdm.models",
    "pipenv.vendor.pythonfinder",
    "poetry.installation",
    "poetry.utils.env.env_manager",
    "poetry.utils.env.python",
    "poetry.utils.env.virtual_env.is_venv",
    "poetry.utils.env.base_env.run_python_script",
    "pyproject_api",
    "pyproject_hooks",
    "python_discovery",
    "tox.tox_env.python.pip",
    "tox.tox_env.python.virtual_env.subprocess_adapter",
    "virtualenv",
)


def stand_aside(role: str, folder: str) -> None:
    """Keep a runner or a build tool outside the run. A runner still passes the run on to its commands."""
    if role == "build_tool":
        become(for_build_tools(os.environ))
    elif role == "runner":
        _hand_on_from_here(folder)


def shield_build_tools() -> None:
    """Keep our variables from the build tools of a runner that is beneath no launcher. Its commands still get them."""
    _hand_on_from_here(None)


def _hand_on_from_here(folder: str | None) -> None:
    import inspect
    import subprocess

    asked_live = {name: os.environ[name] for name in [ASKED_LIVE] if name in os.environ}
    execute, execve = subprocess.Popen._execute_child, os.execve  # type: ignore[attr-defined]
    signature = inspect.signature(execute)

    def for_child(env: Mapping[Any, Any] | None) -> dict[str, str]:
        given = as_text(env)
        if _is_starting_build_tool():
            return for_build_tools(given)
        if folder is None:
            return given
        return {**without_run(given), **joining_variables(folder, given), **asked_live}

    @functools.wraps(execute)
    def execute_within_run(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.arguments["env"] = for_child(bound.arguments["env"])
        return execute(*bound.args, **bound.kwargs)

    def exec_within_run(path: Any, argv: Any, env: Mapping[Any, Any] | None = None) -> Any:
        execve(path, argv, for_child(env))

    subprocess.Popen._execute_child = execute_within_run  # type: ignore[attr-defined]
    os.execv = os.execve = exec_within_run


def _is_starting_build_tool() -> bool:
    frame: Any = sys._getframe()
    while frame is not None:
        place = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}."
        if any(place.startswith(starter + ".") for starter in _BUILD_TOOL_STARTERS):
            return True
        frame = frame.f_back
    return False
