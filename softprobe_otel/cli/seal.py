"""`seal`."""

from pathlib import Path
from typing import IO

import click

from softprobe_otel._util.text import counted, inert
from softprobe_otel.editing.answers import Change
from softprobe_otel.editing.sealing import seal_tape
from softprobe_otel.errors import UsageError


@click.command()
@click.argument("path", metavar="TAPE", type=click.Path(path_type=Path))
@click.option("--entry", metavar="N", type=int, help="The entry to change, by its number in `show`.")
@click.option("--status", metavar="CODE", type=click.IntRange(200, 999), help="Its new HTTP status.")
@click.option("--header", "headers", metavar="'NAME: VALUE'", multiple=True, help="Set one; 'NAME:' removes it.")
@click.option("--body", metavar="FILE", type=click.File("rb"), help="Its new body, not compressed; - is stdin.")
@click.option("--edit", is_flag=True, help="Open its body, decompressed, in $EDITOR.")
def seal(
    path: Path, *, entry: int | None, status: int | None, headers: tuple[str, ...], body: IO[bytes] | None, edit: bool
) -> None:
    """Change an answer on purpose, or accept edits made by hand.

    Lengths, compression, chunks, numbers and digests are made right.

    \b
    Example:
      softprobe-otel seal run.tape --entry 3 --status 500 --body error.json
    """
    if (entry is None) == bool(status or headers or body or edit):
        raise click.UsageError("--entry goes with one or more of --status, --header, --body and --edit")
    if body and edit:
        raise click.UsageError("give --body or --edit, not both")

    def change(plain: bytes) -> Change:
        return Change(_edited(plain) if edit else body.read() if body else None, status, headers)

    sealed = seal_tape(path, entry, change)
    click.echo(inert(f"sealed {path}: {counted(sealed.entries, 'entry', 'entries')}, {len(sealed.edited)} edited"))
    for number, operation in sealed.edited.items():
        click.echo(inert(f"  {number}  {operation}"))


def _edited(plain: bytes) -> bytes:
    try:
        return click.edit(plain, require_save=False) or b""
    except click.ClickException as error:
        raise UsageError(error.message) from None
