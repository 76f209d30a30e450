"""`diff`."""

import sys
from pathlib import Path
from typing import Any

import click
import msgspec

from softprobe_otel._util.text import inert_json
from softprobe_otel.report.comparison import compare_tapes, gc_paused
from softprobe_otel.report.terminal import comparison_lines

_STYLES: dict[str, dict[str, Any]] = {
    "title": {"bold": True},
    "quiet": {"dim": True},
    "same": {"dim": True},
    "changed": {"fg": "yellow"},
    "moved": {"fg": "blue"},
    "added": {"fg": "green"},
    "missing": {"fg": "red"},
}

ignore_option = click.option(
    "--ignore",
    metavar="FIELD",
    multiple=True,
    help="Left out of requests and answers: header:NAME, query:NAME, json:PATH or text:REGEX. Repeatable.",
)


@click.command()
@click.argument("a", type=click.Path(path_type=Path))
@click.argument("b", type=click.Path(path_type=Path))
@ignore_option
@click.option("--all", "everything", is_flag=True, help="Show every step and field, equal steps too.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def diff(a: Path, b: Path, ignore: tuple[str, ...], everything: bool, as_json: bool) -> None:
    """Compare two tapes step by step.

    Exits with 0 if they are equal, 1 if they are not, and 2 if one is unreadable.

    \b
    Example:
      softprobe-otel diff before.tape after.tape
      softprobe-otel diff before.tape after.tape --ignore json:model --json
    """
    with gc_paused():
        comparison = compare_tapes(a, b, ignore=ignore)
        if as_json:
            click.echo(inert_json(msgspec.json.format(comparison.to_json())))
        else:
            lines = comparison_lines(comparison, everything=everything)
            shown = "\n".join(click.style(text, **_STYLES[style]) if style else text for style, text in lines)
            encoding = sys.stdout.encoding or "utf-8"  # a crash would exit with 1, which means "different"
            click.echo(shown.encode(encoding, "backslashreplace").decode(encoding))
        equal = comparison.equal
        del comparison  # or the first collection would walk all of it
    click.get_current_context().exit(0 if equal else 1)
