"""Project defaults from `[tool.softprobe-otel]`, and how the sources of options combine."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from softprobe_otel.config.options import Options, checked, declared_options, from_text
from softprobe_otel.errors import UsageError

TABLE = "softprobe-otel"
# What may run for real is never wider than the nearest source says. Every other list adds up.
_REPLACED = ("live", "fallback")


def combined(*sources: Mapping[str, Any]) -> Options:
    """Merge sources of options, of which each outranks those before it. Raises UsageError."""
    options: Any = {}
    for source in sources:
        given: Any = checked(source)
        for name, value in given.items():
            adds_up = declared_options()[name].about.kind == "list" and name not in _REPLACED
            options[name] = list(dict.fromkeys([*options.get(name, ()), *value])) if adds_up else value
    return options  # type: ignore[no-any-return]


def anchored(given: Mapping[str, Any], folder: Path) -> Options:
    """Return the options, checked, with their relative paths and `file:` rules taken from `folder`."""
    options: Any = checked(given)
    for name, value in options.items():
        about = declared_options()[name].about
        if about.kind == "path":
            options[name] = _from(folder, given[name])
        elif about.metavar == "RULE":
            options[name] = [_anchored_rule(rule, folder) for rule in value]
    return options  # type: ignore[no-any-return]


def _from(folder: Path | str, path: str) -> str:
    return os.path.normpath(os.path.join(folder, os.path.expanduser(path)))


def _anchored_rule(rule: str, folder: Path) -> str:
    kind, _, pattern = rule.partition(":")
    if kind != "file" or pattern.strip().startswith("*"):  # which matches in any folder
        return rule
    import glob

    return "file:" + _from(glob.escape(os.fspath(folder)), pattern.strip())


def project_defaults(start: Path | None = None) -> Options:
    """Return the options of the nearest pyproject.toml with the table, from `start` up to the repository's root."""
    start = start or Path.cwd()
    for folder in (start, *start.parents):
        file = folder / "pyproject.toml"
        if os.path.isfile(file) and (table := _table_in(file)) is not None:
            return _options_in(table, file)
        if os.path.exists(folder / ".git"):
            break
    return {}


def with_project_secrets(options: Options) -> Options:
    """Return the options with the `redact` fields of the project and the environment added. Raises UsageError."""
    option = declared_options()["redact"]
    in_environment = from_text(option, os.environ.get(option.variable, "").strip())
    sources = [{"redact": fields} for fields in (project_defaults().get("redact"), in_environment) if fields]
    return combined(*sources, options) if sources else options


def _table_in(file: Path) -> Any:
    try:
        data = file.read_bytes()
        if b"softprobe" not in data.replace(b"\0", b"").lower():  # most runs are spared the parser's import
            return None
        import tomllib

        document = tomllib.loads(data.decode("utf-8-sig"))
    except OSError as error:
        raise UsageError(f"{file} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{file} is not valid TOML: it must be saved as UTF-8") from None
    except ValueError as error:
        raise UsageError(f"{file} is not valid TOML: {error}") from None
    parents = {f"{name}.": value for name, value in document.items() if name.lower() in ("tool", "tools")}
    tables = {
        start + name: table
        for start, parent in ({"": document} | parents).items()
        for name, table in (parent.items() if isinstance(parent, dict) else ())
    }
    ours = tables.pop(f"tool.{TABLE}", None)
    if misspelt := next((name for name, table in tables.items() if _is_meant_for_us(name, table)), None):
        raise UsageError(f"{file}: [{misspelt}] must be spelled [tool.{TABLE}]")  # or its `redact` would be dropped
    return ours


def _is_meant_for_us(name: str, table: Any) -> bool:
    """Return whether a table is a misspelling of ours. One named `softprobe` may be another tool's."""
    name = name.rpartition(".")[2].lower().replace("_", "-")
    keys = {key.replace("-", "_") for key in table} if isinstance(table, dict) else set()
    return name == TABLE or (name == "softprobe" and bool(keys) and keys <= declared_options().keys())


def _options_in(table: Any, file: Path) -> Options:
    if not isinstance(table, dict):
        raise UsageError(f"{file}: tool.{TABLE} must be a table, written [tool.{TABLE}]")
    options: Any = {}
    for key, value in table.items():
        try:
            if (name := key.replace("-", "_")) in options:
                raise UsageError("it is given twice, with - and with _")
            options |= anchored({name: value}, file.parent)
        except UsageError as error:
            raise UsageError(f"{file}: {key} in [tool.{TABLE}]: {error}") from None
    return options  # type: ignore[no-any-return]
