"""`view`."""

import os
from pathlib import Path

import click

from softprobe_otel._util.text import inert
from softprobe_otel.cli.diff import ignore_option
from softprobe_otel.conversation.trajectory import read_trajectory
from softprobe_otel.errors import UsageError
from softprobe_otel.report.comparison import Comparison, gc_paused
from softprobe_otel.report.page import render_page
from softprobe_otel.tape.files import replace_file
from softprobe_otel.tape.format import SCHEMA_FAMILY


@click.command()
@click.argument("path", metavar="TAPE", type=click.Path(path_type=Path))
@click.argument("other", required=False, type=click.Path(path_type=Path))
@click.option("-o", "--output", metavar="FILE", help="The page to write, or - for stdout. Default: TAPE.html.")
@ignore_option
@click.option("--open", "opens", is_flag=True, help="Open the page in a browser.")
def view(path: Path, other: Path | None, output: str | None, ignore: tuple[str, ...], opens: bool) -> None:
    """Write one HTML page that shows a tape, or two side by side. It needs no network.

    \b
    Example:
      softprobe-otel view run.tape --open
      softprobe-otel view before.tape after.tape -o diff.html
    """
    if ignore and other is None:
        raise click.UsageError("--ignore is for comparing two tapes")
    with gc_paused():
        first = read_trajectory(path)
        page = render_page(first if other is None else Comparison(first, read_trajectory(other), ignore))
    if output == "-":
        click.echo(page, nl=False)
        return
    target = Path(output or f"{other or path}.html")
    try:
        _write(target, page)
    except OSError as error:
        raise UsageError(f"{target} cannot be written: {error.strerror}") from None
    click.echo(inert(f"wrote {target}"))
    if opens:
        import webbrowser

        webbrowser.open(target.resolve().as_uri())


def _write(target: Path, page: bytes) -> None:
    if target.is_file():
        with target.open("rb") as file:
            start = file.read(100)
        if SCHEMA_FAMILY.encode() in start:
            raise UsageError(f"{target} is a tape; give -o another name, such as page.html")
    elif target.exists():  # a pipe or a device
        target.write_bytes(page)
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    replace_file(Path(os.path.realpath(target)), page)
