"""`verify`."""

import itertools
from pathlib import Path

import click

from softprobe_otel._util.text import counted, inert
from softprobe_otel.errors import SoftprobeError
from softprobe_otel.report.leaks import find_leaks
from softprobe_otel.tape.finding import tapes_at
from softprobe_otel.tape.reader import load_tape

_LISTED = 20


@click.command()
@click.argument("paths", metavar="TAPE...", nargs=-1, required=True, type=click.Path(path_type=Path))
def verify(paths: tuple[Path, ...]) -> None:
    """Check that tapes are whole and hold no credentials.

    A folder stands for the tapes below it. Exits with 2 if a tape is unreadable, and else with 1 if one seems to hold
    a credential.

    \b
    Example:
      softprobe-otel verify tests/tapes
    """
    click.get_current_context().exit(max(map(_verify, tapes_at(paths))))


def _verify(path: Path) -> int:
    try:
        tape = load_tape(path)
        leaks = list(itertools.islice(find_leaks(tape), _LISTED))
    except SoftprobeError as error:
        click.echo(f"softprobe-otel: {inert(str(error))}", err=True)
        return 2
    for leak in leaks:
        click.echo(inert(f"{path}: {leak}"))
    if leaks:
        click.echo(f"{path}: record it again, with --redact for a secret that is not recognised")
        return 1
    state = "intact" if tape.sealed else "unfinished but intact"
    click.echo(f"{path}: {state}, {counted(len(tape.entries), 'entry', 'entries')}, no credentials found")
    return 0
