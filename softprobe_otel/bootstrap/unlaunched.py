"""Decides about a Python whose variables ask for a replay, but which no launcher started. It would run live."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder

from .environment import PREFIX, RUN
from .roles import OTEL_LAUNCHER, invocation, program_name

_BENEATH_TOOL = "_" + PREFIX + "BENEATH_TOOL"  # set by a tool that answers for the Pythons that it starts
_PRELOADS = ("softprobe_otel.register", "opentelemetry.instrumentation.auto_instrumentation")
# Tools that do not run the program, and pytest, whose plugin stops a session that would run a test live.
_TOOLS = frozenset(
    """
    black build compileall flake8 isort json.tool mypy opentelemetry-bootstrap pre-commit
    pre_commit py.test py_compile pylint pylsp pyright pytest ruff site sysconfig twine
    """.split()  # noqa: SIM905
)


def asked_replay() -> str:
    """Return the variable that names a tape for a launcher to replay, or "" if there is none or one is at work."""
    if RUN in os.environ:
        return ""
    mode = os.environ.get(PREFIX + "MODE", "").strip().lower()
    for variable in (PREFIX + "TAPE", PREFIX + "EVALUATION_TAPE"):
        if (tape := os.environ.get(variable)) and mode != "record" and (mode == "replay" or os.path.lexists(tape)):
            return variable
    return ""


def refusal(variable: str) -> str:
    """Return the message for a program that is stopped because of this variable."""
    return (
        f"{variable} asks for a replay, but no launcher started this Python, so it would run live. "
        "Start it with `softprobe-otel run --`, `python -m softprobe_otel.register` or `opentelemetry-instrument`, "
        "or unset the variable"
    )


def may_run(role: str) -> bool:
    """Return whether this Python is a launcher or a tool, or will begin the replay by itself."""
    if _BENEATH_TOOL in os.environ:
        return True
    option, target = invocation()
    name, words = program_name(option, target), sys.orig_argv
    modules = {after for word, after in zip(words, words[1:], strict=False) if word == "-m"}  # noqa: RUF007
    if role == "runner":  # its commands are judged in their turn
        from .runners import shield_build_tools

        shield_build_tools()
    elif role != "program" or name in _TOOLS or "pytest" in modules or (name == "coverage" and "run" not in words):
        os.environ[_BENEATH_TOOL] = "1"
    else:
        names_launcher = {OTEL_LAUNCHER, "softprobe-otel"} & {*words} or {"softprobe_otel", _PRELOADS[0]} & modules
        return bool(names_launcher) or any(map(_imports_preload, _first_sources(option, target)))
    return True


def _first_sources(option: str, target: str) -> Iterator[str | bytes]:
    """Yield the code that Python is about to run."""
    paths = [spec.origin or ""] if (spec := PathFinder.find_spec("sitecustomize")) else []
    if option == "-c":
        yield target
    elif option == "-m":
        for start in (os.path.join(folder, *target.split(".")) for folder in ("", *sys.path)):
            paths += [start + ".py", os.path.join(start, "__init__.py"), os.path.join(start, "__main__.py")]
    else:
        paths += [target, os.path.join(target, "__main__.py")]
    for path in filter(os.path.isfile, paths):
        with open(path, "rb") as file:
            yield file.read()


def _imports_preload(source: str | bytes) -> bool:
    import ast

    try:
        statements = ast.parse(source).body
    except (SyntaxError, ValueError):
        return False
    return any(
        f"{getattr(statement, 'module', None) or ''}.{alias.name}".lstrip(".").startswith(_PRELOADS)
        for statement in statements
        if isinstance(statement, ast.Import | ast.ImportFrom)
        for alias in statement.names
    )
