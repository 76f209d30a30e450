"""What a person sees of a batch: a progress bar, and then a table."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import click
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from softprobe_otel._util.text import counted, inert
from softprobe_otel.batch.results import Result

_PASSES_LISTED = 40
_LONGEST_DETAIL = 200


@contextlib.contextmanager
def progress_bar(total: int, *, hidden: bool) -> Iterator[Callable[[Result], None]]:
    """Show a progress bar on stderr, if that is a terminal. Yields what to call with each result."""
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    hidden = hidden or not console.is_terminal
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False, disable=hidden)
    task, failures = bar.add_task("replaying", total=total), 0

    def advance(result: Result) -> None:
        nonlocal failures
        failures += result.status != "passed"
        bar.update(task, advance=1, description="replaying" + (f", {failures:,} not passed" if failures else ""))

    with bar:
        yield advance


def summary(results: Sequence[Result], seconds: float) -> Iterator[str]:
    """Yield the table of results and its totals. A long batch lists only the runs that did not pass."""
    unlisted = ("skipped", "passed") if len(results) > _PASSES_LISTED else ("skipped",)
    rows = [_row(result) for result in results if result.status not in unlisted]
    if rows:
        rows.insert(0, ("tape", "status", "served", "live", "unused", "time", ""))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            cells = [f"{cell:{align}{width}}" for cell, align, width in zip(row, "<<>>>><", widths, strict=True)]
            cells[1] = click.style(cells[1], fg={"status": None, "passed": "green"}.get(row[1], "red"))
            yield "  ".join(cells).rstrip()
        yield ""
    counts = ", ".join(f"{n:,} {status}" for status, n in Counter(result.status for result in results).most_common())
    yield f"{counted(len(results), 'tape')} in {seconds:,.1f} s: {counts}"


def _row(result: Result) -> tuple[str, ...]:
    counts = (f"{count:,}" if result.episode_id else "" for count in (result.served, result.live, result.unused))
    detail = result.detail or (counted(result.miss_count, "miss", "misses") + " allowed" if result.miss_count else "")
    tape, detail = (inert(" ".join(text.split())) for text in (result.tape, detail[:_LONGEST_DETAIL]))
    return tape, result.status, *counts, f"{result.seconds:,.1f} s", detail
