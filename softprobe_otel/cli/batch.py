"""`batch`."""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import click
import msgspec

from softprobe_otel.batch.display import progress_bar, summary
from softprobe_otel.batch.jobs import Job, plan_jobs
from softprobe_otel.batch.local import run_locally
from softprobe_otel.batch.results import Result, exit_code
from softprobe_otel.cli.launch import ProgramCommand
from softprobe_otel.cli.options import episode_options, options_from
from softprobe_otel.config.options import OUTPUTS, RUN_VARIABLE
from softprobe_otel.errors import UsageError

_A_YEAR_S = 365 * 24 * 3600


def _options_for_many() -> list[click.Parameter]:
    options = episode_options(without=("mode", "evaluation_tape"))
    for option in options:
        if option.name in OUTPUTS and isinstance(option, click.Option):
            option.metavar, option.help = "DIR", "As for replay, with a place in this folder for each tape."
    return options


@click.command(cls=ProgramCommand, params=_options_for_many())
@click.argument("paths", metavar="TAPE...", nargs=-1, required=True, type=click.Path(path_type=Path, readable=False))
@click.option("--jobs", "-j", type=click.IntRange(1), metavar="N", help="Runs at a time; by default, one a core.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, _A_YEAR_S),
    default=600,
    metavar="SECONDS",
    help="End a run, with all that it started, after this long: 600 by default, and 0 for never.",
)
@click.option("--results", type=click.Path(dir_okay=False, path_type=Path), help="Write a JSON line for each run.")
@click.option("--json", "as_json", is_flag=True, help="Print those lines, and the table on stderr.")
@click.option("--logs", type=click.Path(path_type=Path), metavar="DIR", help="Keep all that each run prints.")
@click.option("--ray", metavar="ADDRESS", help="Run on this Ray cluster: auto, HOST:PORT or ray://HOST:PORT.")
def batch(
    *,
    paths: tuple[Path, ...],
    jobs: int | None,
    timeout: float,
    results: Path | None,
    as_json: bool,
    logs: Path | None,
    ray: str | None,
    **parsed: Any,
) -> None:
    """Replay many tapes, each with its own process and input.

    A folder stands for the tapes below it. Exits with 0 if every run passed; else with 3 if a replay failed,
    2 if a run could not start, and 1 for any other failure.

    \b
    Example:
      softprobe-otel batch tapes/ --live model --out swapped/ --results results.jsonl -- python agent.py
    """
    if os.environ.get(RUN_VARIABLE):
        raise UsageError("this command is already inside a softprobe-otel run; use one launcher, not two")
    context, started = click.get_current_context(), time.monotonic()
    planned = plan_jobs(paths, context.meta["command"], options_from(parsed), timeout or None, logs)
    sinks: list[IO[bytes]] = [context.with_resource(_results_file(results))] if results else []
    sinks += [sys.stdout.buffer] if as_json else []
    stop = _Stop()
    done: dict[str, Result] = {}
    with progress_bar(len(planned), hidden=as_json and sys.stdout.isatty()) as advance:
        for result in _all_results(planned, jobs, ray, stop):
            done[result.tape] = result
            advance(result)
            for sink in sinks:
                sink.write(msgspec.json.encode(result) + b"\n")
                sink.flush()
    click.echo("\n".join(summary([done[job.tape] for job in planned], time.monotonic() - started)), err=as_json)
    context.exit(128 + stop.signal if stop.is_set() else exit_code(done.values()))


class _Stop(threading.Event):
    """Set by Ctrl-C or SIGTERM."""

    def __init__(self) -> None:
        super().__init__()
        self.signal = 0

    def listen(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._heard)

    def _heard(self, number: int, _: object) -> None:
        if not self.signal:
            self.signal = number
            self.set()


def _all_results(jobs: list[Job], at_once: int | None, address: str | None, stop: _Stop) -> Iterator[Result]:
    """One for each job, even if the batch is stopped."""
    if address is None:
        arriving = run_locally(jobs, at_once, stop)
    else:
        from softprobe_otel.batch.cluster import connect, run_on_ray

        arriving = run_on_ray(connect(address), jobs, at_once, stop)
    stop.listen()  # only now, since Ray sets a handler of its own
    left = dict.fromkeys(job.tape for job in jobs)
    for result in arriving:
        del left[result.tape]
        yield result
    yield from (Result(tape=tape, status="skipped", detail="the batch was stopped") for tape in left)


def _results_file(path: Path) -> IO[bytes]:
    if path.suffix == ".tape":  # as in `--results *.tape`, with the file's name forgotten
        raise UsageError(f"--results would overwrite the tape {path}; name a file such as results.jsonl")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open("wb")
    except OSError as error:
        raise UsageError(f"{path} cannot be written: {error.strerror}") from None
