"""`verify`."""

import itertools
from pathlib import Path

import click

from softprobe_otel._util.text import counted, inert
from softprobe_otel.errors import SoftprobeError
from softprobe_otel.report.leaks import find_leaks
from softprobe_otel.report.lookalikes import find_lookalikes
from softprobe_otel.tape.finding import tapes_at
from softprobe_otel.tape.reader import load_tape

_LISTED = 20


@click.command()
@click.argument("paths", metavar="TAPE...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--strict", is_flag=True, help="Also exit with 1 for a string that only looks like a credential.")
def verify(paths: tuple[Path, ...], strict: bool) -> None:
    """Check that tapes are whole and hold no credentials.

    A folder stands for the tapes below it. Exits with 2 if a tape is unreadable, and else with 1 if one holds a
    credential. A random string that could be one is listed as a warning.

    \b
    Example:
      softprobe-otel verify tests/tapes
    """
    click.get_current_context().exit(max(_verify(path, strict) for path in tapes_at(paths)))


def _verify(path: Path, strict: bool) -> int:
    try:
        tape = load_tape(path)
        leaks = list(itertools.islice(find_leaks(tape), _LISTED + 1))
        lookalikes = list(itertools.islice(find_lookalikes(tape), _LISTED + 1))
    except SoftprobeError as error:
        click.echo(f"softprobe-otel: {inert(str(error))}", err=True)
        return 2
    _list(f"{path}: ", leaks)
    _list(f"{path}: warning: ", lookalikes)
    if leaks:
        click.echo(f"{path}: record it again, with --redact for a secret that is not recognised")
        return 1
    state = "intact" if tape.sealed else "unfinished but intact"
    verdict = "no credentials found"
    if lookalikes:
        verdict = "but check the warnings with `show --entry`. If one is a credential, record again with --redact"
    click.echo(f"{path}: {state}, {counted(len(tape.entries), 'entry', 'entries')}, {verdict}")
    return int(strict and bool(lookalikes))


def _list(prefix: str, findings: list[str]) -> None:
    for finding in findings[:_LISTED]:
        click.echo(inert(prefix + finding))
    if len(findings) > _LISTED:
        click.echo(inert(f"{prefix}and more, after these {_LISTED}"))
