"""`import`."""

import os
import tempfile
from pathlib import Path
from typing import Any

import click

from softprobe_otel._util.text import counted, inert
from softprobe_otel.cli.options import episode_options, options_from
from softprobe_otel.config.options import Options, declared_options
from softprobe_otel.errors import SoftprobeError, TapeError, UsageError
from softprobe_otel.importing.sources import candidates_in, choose
from softprobe_otel.importing.vcr.finding import cassettes_below, is_cassette, tape_for
from softprobe_otel.importing.vcr.playing import tape_from
from softprobe_otel.tape.tape import Tape
from softprobe_otel.tape.writer import check_replaceable, save_tape


@click.command("import", params=episode_options(without=declared_options().keys() - {"ignore", "redact"}))
@click.argument("source", type=click.Path(exists=True, path_type=Path))
@click.argument("path", metavar="TAPE", type=click.Path(path_type=Path))
@click.option("--episode", metavar="ID", help="Which of several episodes: its name, its trace id or its span id.")
@click.option("--force", is_flag=True, help="Replace a tape that exists.")
def _import(source: Path, path: Path, episode: str | None, *, force: bool, **parsed: Any) -> None:
    """Make a tape from a vcrpy cassette, or from exported spans.

    SOURCE is a cassette; a folder of cassettes, for which TAPE is a folder too; or what an OpenTelemetry Collector's
    file exporter wrote of an episode that ran with export_payloads, or a folder of such files. If those hold several
    episodes, they are listed. --ignore and --redact are for cassettes.

    \b
    Example:
      softprobe-otel import tests/cassettes tests/tapes
      softprobe-otel import episodes.jsonl failed.tape --episode request-42
    """
    cassettes = cassettes_below(source) if source.is_dir() else [source] * is_cassette(source)
    if cassettes and episode is not None:
        raise click.UsageError("--episode chooses among spans; a cassette is one episode")
    if cassettes and source.is_dir():
        click.get_current_context().exit(_from_cassettes(cassettes, source, path, options_from(parsed), force))
    if path.is_dir():
        raise click.UsageError(f"{path} is a folder; name the tape, as in {path / 'run.tape'}")
    if path.exists() and path.samefile(source):
        raise click.UsageError("SOURCE and TAPE are the same file")
    if cassettes:
        _from_cassette(source, path, options_from(parsed), force)
    elif any(parsed.values()):
        raise click.UsageError("--ignore and --redact are for cassettes; spans keep those that their episode had")
    else:
        _from_spans(source, path, episode, force)


def _from_spans(source: Path, path: Path, episode: str | None, force: bool) -> None:
    with tempfile.TemporaryDirectory(prefix="softprobe-") as scratch:
        chosen = choose(candidates_in(source, Path(scratch)), episode, source)
        if chosen.refusal:
            raise TapeError(f"{chosen.ids[0]} cannot be imported: {chosen.refusal}")
        _keep(chosen.load(), chosen.ids[0], path, chosen.caveat, force)


def _from_cassette(cassette: Path, path: Path, options: Options, force: bool) -> None:
    if is_cassette(path):  # as when a shell's `*.yaml` stands for two files
        raise UsageError(f"{path} is the name of a cassette; give the tape one such as {cassette.stem}.tape")
    tape, caveat = tape_from(cassette, options.get("ignore", ()), options.get("redact", ()))
    _keep(tape, os.fspath(cassette), path, caveat, force)


def _from_cassettes(cassettes: list[Path], source: Path, folder: Path, options: Options, force: bool) -> int:
    """Import each cassette, and return the exit code. A bad one does not stop the rest."""
    if folder.suffix == ".tape" or (folder.exists() and not folder.is_dir()):
        raise click.UsageError(f"each cassette in {source} becomes a tape, so TAPE must be a folder, not {folder}")
    made: dict[Path, Path] = {}
    kept = failed = 0
    for cassette in cassettes:
        path = folder / tape_for(cassette.relative_to(source))
        try:
            if path in made:
                raise UsageError(f"{cassette} and {made[path]} would both become {path}; import one by itself")
            made[path] = cassette
            if os.path.lexists(path) and not force:
                kept += 1
            else:
                _from_cassette(cassette, path, options, force)
        except SoftprobeError as error:
            failed += 1
            click.echo(f"softprobe-otel: {inert(str(error))}", err=True)
    others = {"left alone because the tape exists": kept, "failed": failed}
    done = f"imported {len(cassettes) - kept - failed:,} of {counted(len(cassettes), 'cassette')}"
    click.echo(done + "".join(f"; {count:,} {label}" for label, count in others.items() if count))
    return 2 if failed else 0


def _keep(tape: Tape, name: str, path: Path, caveat: str, force: bool) -> None:
    if os.path.lexists(path) and not force:
        check_replaceable(path)  # which --force would not help with
        raise UsageError(f"{path} exists, and was left as it is; give the new tape another name, or add --force")
    save_tape(path, tape)
    failed = ", which failed," if tape.setup.failed else ""
    click.echo(inert(f"imported {name}{failed} to {path}: {counted(len(tape.entries), 'entry', 'entries')}"))
    if caveat:
        click.echo(f"softprobe-otel: {inert(caveat)}", err=True)


globals()["import"] = _import  # commands are looked up by name, and this one's is a keyword
