"""Each option, declared once. The API, the command line and the environment all read this declaration."""

from __future__ import annotations

import difflib
import functools
import os
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, Protocol, TypedDict, get_args, get_type_hints, runtime_checkable

import msgspec

from softprobe_otel.config.rules import RULE_FORMS, Rules
from softprobe_otel.errors import UsageError
from softprobe_otel.tape.fields import IGNORE_KINDS, Fields

VARIABLE_PREFIX = "OTEL_PYTHON_SOFTPROBE_"
TAPE_VARIABLE = VARIABLE_PREFIX + "TAPE"
RUN_VARIABLE = VARIABLE_PREFIX + "RUN"  # ours: tells a child process which run it is part of

# The options that name a run's output. For many runs each names a folder, and a run's own place in it ends like this.
OUTPUTS = {"out": ".tape", "closure": ".json", "keep_files": ""}

PathLike = str | os.PathLike[str]
_NEXT_ITEM = re.compile(r"\s*(?:\n|,\s*(?=(?:header|query|json|text|env):))\s*")


@runtime_checkable
class WorkspaceLike(Protocol):
    """A workspace from `create_workspace`, which lives in a layer above this one."""

    seed_digest: str


class OptionInfo(NamedTuple):
    """An option's type and help text."""

    kind: Literal["flag", "text", "number", "path", "json", "list", "choice"]
    help: str
    metavar: str = ""


class Options(TypedDict, total=False):
    """The options of an episode."""

    mode: Annotated[
        Literal["record", "replay", "auto"],
        OptionInfo("choice", "auto replays a tape that exists, and else records it."),
    ]
    live: Annotated[Sequence[str], OptionInfo("list", f"These calls run for real: {RULE_FORMS}.", "RULE")]
    fallback: Annotated[
        Sequence[str], OptionInfo("list", "These run for real only when the tape has no answer.", "RULE")
    ]
    mute: Annotated[
        Sequence[str], OptionInfo("list", "Never taped, and answered with an empty success on replay.", "RULE")
    ]
    pin: Annotated[Sequence[str], OptionInfo("list", "These files come from the tape, though edited since.", "RULE")]
    ignore: Annotated[
        Sequence[str],
        OptionInfo("list", "Left out of matching: header:NAME, query:NAME, json:PATH or text:REGEX.", "FIELD"),
    ]
    redact: Annotated[Sequence[str], OptionInfo("list", "More secrets, written as for --ignore, or env:NAME.", "FIELD")]
    ordinary: Annotated[
        Sequence[str], OptionInfo("list", "No secrets, whatever their names; written as for --redact.", "FIELD")
    ]
    allow_misses: Annotated[bool, OptionInfo("flag", "A miss still raises in the program, but does not fail the run.")]
    strict: Annotated[bool, OptionInfo("flag", "Every entry of the tape must be used.")]
    input: Annotated[Any, OptionInfo("json", "The run's task: stored on the tape, and given back on replay.", "JSON")]
    keep_files: Annotated[PathLike, OptionInfo("path", "Keep the files that a replay wrote in this folder.", "DIR")]
    out: Annotated[PathLike, OptionInfo("path", "Also write this replay's trajectory as a new tape.", "TAPE")]
    fork_at: Annotated[int, OptionInfo("number", "The live rules take effect after entry N.", "N")]
    closure: Annotated[PathLike, OptionInfo("path", "Write the closure report to this file.", "FILE")]
    episode_id: Annotated[str, OptionInfo("text", "The episode's name on the tape and in spans.", "ID")]
    time_policy: Annotated[
        Literal["recorded", "live"], OptionInfo("choice", "Whether a replay reads the recorded clock.")
    ]
    random_seed: Annotated[int, OptionInfo("number", "Seed the program's random draws.", "N")]
    workspace: Annotated[PathLike | WorkspaceLike, OptionInfo("path", "Run in a private copy of this folder.", "SEED")]
    export_payloads: Annotated[bool, OptionInfo("flag", "Spans sent over OTLP carry redacted payloads.")]
    evaluation_tape: Annotated[PathLike, OptionInfo("path", "Record or replay evaluations, and nothing else.", "FILE")]
    evaluation_cache: Annotated[bool, OptionInfo("flag", "Reuse the answers of identical evaluations within the run.")]


class DeclaredOption(NamedTuple):
    """An option as `Options` declares it."""

    name: str
    about: OptionInfo
    choices: tuple[str, ...]

    @property
    def variable(self) -> str:
        """The environment variable that sets the option."""
        return VARIABLE_PREFIX + self.name.upper()


@functools.cache
def declared_options() -> dict[str, DeclaredOption]:
    """Return every option by its name."""
    hints = get_type_hints(Options, include_extras=True)
    return {name: DeclaredOption(name, hint.__metadata__[0], get_args(hint.__origin__)) for name, hint in hints.items()}


def checked(given: Mapping[str, Any]) -> Options:
    """Return the options as plain JSON values, with paths made absolute. Raises UsageError."""
    options: Any = {}
    for name, value in given.items():
        if name not in declared_options():
            raise UsageError(f"unknown option {name!r}{_did_you_mean(name, list(declared_options()))}")
        if value is not None:
            options[name] = _checked_value(declared_options()[name], value)
    for name, value in options.items():
        if declared_options()[name].about.metavar == "RULE":
            Rules(value)
        elif name == "ignore":
            Fields(value, IGNORE_KINDS)
        elif name in ("redact", "ordinary"):
            Fields(value)
    if any(rule.startswith("file:") for rule in options.get("mute", ())):
        raise UsageError("a file cannot be muted; a replay's writes never reach the real disk")
    if options.get("fork_at", 0) < 0:
        raise UsageError(f"fork_at is {options['fork_at']}; it must be the number of an entry, or 0")
    return options  # type: ignore[no-any-return]


def _checked_value(option: DeclaredOption, value: Any) -> Any:
    kind = option.about.kind
    if kind == "choice" and value not in option.choices:
        raise UsageError(f"{option.name} is {value!r}; it must be one of {', '.join(option.choices)}")
    if option.name == "workspace" and isinstance(value, WorkspaceLike):
        return value  # the run puts its seed's path in the plan
    try:
        if kind == "path":
            return os.path.abspath(os.path.expanduser(value))
        if kind == "json":
            return msgspec.json.decode(msgspec.json.encode(value))
        if kind == "list":
            return msgspec.convert([value] if isinstance(value, str) else value, list[str])
        return msgspec.convert(value, {"flag": bool, "number": int}.get(kind, str))
    except (TypeError, ValueError) as error:
        raise UsageError(f"bad value for {option.name}: {error}") from None


def from_text(option: DeclaredOption, text: str) -> Any:
    """Parse an option's value as it is typed in a variable or on the command line. Raises UsageError."""
    kind = option.about.kind
    if kind == "flag":
        if text.lower() not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
            raise UsageError(f"{option.variable} is {text!r}; it must be true or false")
        return text.lower() in ("1", "true", "yes", "on")
    if kind == "list" and not text.startswith("["):
        # A comma inside a regular expression separates nothing.
        groups = _NEXT_ITEM.split(text)
        items = (item for group in groups for item in ([group] if group.startswith("text:") else group.split(",")))
        return [item.strip() for item in items if item.strip()]
    if kind == "number":
        if not re.fullmatch(r"-?\d+", text):
            raise UsageError(f"{option.name} is {text!r}; it must be a whole number")
        return int(text)
    if kind in ("json", "list"):
        try:
            return msgspec.json.decode(text)
        except ValueError as error:
            advice = " (a plain string needs its quotes: '\"like this\"')" if kind == "json" else ""
            raise UsageError(f"{option.name} is not valid JSON{advice}: {error}") from None
    return text.lower() if kind == "choice" else text


def from_environment() -> dict[str, Any]:
    """Return the options that environment variables set. Raises UsageError for an unknown one."""
    by_variable = {option.variable: option for option in declared_options().values()}
    given = {}
    for variable, text in os.environ.items():
        if variable.startswith(VARIABLE_PREFIX) and variable not in (TAPE_VARIABLE, RUN_VARIABLE) and text.strip():
            if variable not in by_variable:
                raise UsageError(f"unknown option {variable}{_did_you_mean(variable, [*by_variable, TAPE_VARIABLE])}")
            given[by_variable[variable].name] = from_text(by_variable[variable], text.strip())
    return given


def _did_you_mean(name: str, known: list[str]) -> str:
    close = difflib.get_close_matches(
        name.removeprefix(VARIABLE_PREFIX), [k.removeprefix(VARIABLE_PREFIX) for k in known]
    )
    return f"; did you mean {close[0]}?" if close else f"; the options are {', '.join(known)}"
