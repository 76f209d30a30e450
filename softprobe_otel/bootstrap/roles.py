"""Tells from its command line what a Python beneath a launcher is there for.

Like `runners` and `environment`, this module also runs in interpreters that lack our package, back to Python 3.8.
"""

from __future__ import annotations

import os
import re
import sys

OTEL_LAUNCHER = "opentelemetry-instrument"
_LAUNCHERS = {OTEL_LAUNCHER, "softprobe-otel", "softprobe_otel", "softprobe_otel.register"}
_RUNNERS = {"tox", "nox", "poetry", "hatch", "pdm", "pipenv", "pipx", "poethepoet", "uv"}
_RUNNER_COMMANDS = {"conda", "poe"}  # as a module, either name could well be the program's

# What builds the program's environment: installers, build back ends, and probes that ask an interpreter about itself.
_BUILD_TOOL_COMMAND = re.compile(r"pip[\d.]*|virtualenv")
_BUILD_TOOL_MODULES = {"pip", "virtualenv", "venv", "ensurepip"}
_BUILD_TOOL_SCRIPT = re.compile(
    r"[/\\](site|dist)-packages[/\\](pip|virtualenv|python_discovery|pyproject_api|pyproject_hooks)[/\\]"
)
_BUILD_TOOL_CODE = re.compile(
    r"python\.get_interpreter_info|backend.*(get_requires_for_build|prepare_metadata_for_build|build)_(wheel|editable)",
    re.DOTALL,
)


def is_python(path: str) -> bool:
    """Return whether the file is named like a Python interpreter."""
    return bool(re.fullmatch(r"(python|pypy)[\d.]*t?(\.exe)?", os.path.basename(path)))


def invocation(given: list[str] | None = None) -> tuple[str, str]:
    """Return ("-m", module), ("-c", code) or ("", script). With none of them, the script is empty."""
    arguments = iter(_interpreter_arguments() if given is None else given)
    for argument in arguments:
        if not argument.startswith("-") or argument == "-":
            return "", argument
        if option := re.match(r"-[^-WXcm]*([WXcm])(.*)", argument, re.DOTALL):
            value = option[2] or next(arguments, "")
            if option[1] in "cm":
                return "-" + option[1], value
        elif argument == "--check-hash-based-pycs":
            next(arguments, None)
    return "", ""


def _interpreter_arguments() -> list[str]:
    if hasattr(sys, "orig_argv"):
        return sys.orig_argv[1:]
    try:  # before Python 3.10
        with open("/proc/self/cmdline", "rb") as command:
            return os.fsdecode(command.read()).split("\0")[1:-1]
    except OSError:
        return sys.argv


def program_name(option: str, target: str) -> str:
    """Return the script's or the module's name."""
    return {"-m": target, "-c": "-c"}.get(option) or re.sub(r"\.exe$", "", os.path.basename(target))


def role_of(option: str, target: str) -> str:
    """Return `launcher`, `runner`, `build_tool` or `program`. Only the last joins the run."""
    name = program_name(option, target)
    if name in _LAUNCHERS:
        return "launcher"
    if name in _RUNNERS or (name in _RUNNER_COMMANDS and not option):
        return "runner"
    if option:
        is_build_tool = name in _BUILD_TOOL_MODULES if option == "-m" else _BUILD_TOOL_CODE.search(target)
    else:
        is_build_tool = _BUILD_TOOL_COMMAND.fullmatch(name) or _BUILD_TOOL_SCRIPT.search(target)
    return "build_tool" if is_build_tool else "program"


def role() -> str:
    """Return the role of this process."""
    return role_of(*invocation())
