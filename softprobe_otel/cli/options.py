"""The episode's options as command-line options."""

from collections.abc import Collection
from typing import Any

import click

from softprobe_otel.config.defaults import combined, project_defaults
from softprobe_otel.config.options import DeclaredOption, Options, declared_options, from_environment, from_text


def episode_options(without: Collection[str] = ()) -> list[click.Parameter]:
    """Return a click option for each episode option, except those named."""
    return [_option(declared) for name, declared in declared_options().items() if name not in without]


def _option(declared: DeclaredOption) -> click.Option:
    about, names = declared.about, ["--" + declared.name.replace("_", "-")]
    if about.kind == "flag":
        return click.Option([f"{names[0]}/--no-{names[0][2:]}"], default=None, help=about.help)
    kind = click.Choice(declared.choices) if about.kind == "choice" else None
    repeatable = about.kind == "list"
    text = about.help + (" Repeatable." if repeatable else "")
    return click.Option(names, type=kind, metavar=about.metavar or None, multiple=repeatable, help=text)


def options_from(parsed: dict[str, Any]) -> Options:
    """Return the options: the command line over the environment, over the project's defaults."""
    defaults = {name: value for name, value in project_defaults().items() if name in parsed or name == "redact"}
    typed = {name: value for name, value in parsed.items() if value not in (None, ())}
    for name, value in typed.items():
        typed[name] = from_text(declared_options()[name], value) if isinstance(value, str) else value
    return combined(defaults, from_environment(), typed)
