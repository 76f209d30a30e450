"""`show`."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import msgspec
from rich.filesize import decimal

from softprobe_otel._util.text import counted, inert, inert_json
from softprobe_otel.errors import UsageError
from softprobe_otel.report.entries import in_full, outcome_of, response_size
from softprobe_otel.shared_state.closure import closure_of
from softprobe_otel.tape.format import Entry, holds_readings, is_call
from softprobe_otel.tape.reader import load_tape
from softprobe_otel.tape.tape import Tape

_WIDEST_PADDING = 64


@click.command()
@click.argument("path", metavar="TAPE", type=click.Path(path_type=Path))
@click.option("--entry", "number", type=int, metavar="N", help="Show this call in full.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def show(path: Path, number: int | None, as_json: bool) -> None:
    """List a tape's calls in order, or show one in full.

    \b
    Example:
      softprobe-otel show run.tape
      softprobe-otel show run.tape --entry 3
    """
    tape = load_tape(path)
    if number is not None and not 1 <= number <= len(tape.entries):
        raise UsageError(f"{path} has no entry {number}; it has {counted(len(tape.entries), 'entry', 'entries')}")
    full = None if number is None else in_full(tape, tape.entries[number - 1])
    if as_json:
        click.echo(_json(full or _overview(tape)))
    else:
        click.echo(inert("\n".join(_one_call(full) if full else listing(tape))))


def _json(value: Any) -> bytes:
    return inert_json(msgspec.json.format(msgspec.json.encode(value)))


def _overview(tape: Tape) -> dict[str, Any]:
    closure = closure_of(tape.setup.episode_id, tape.entries)
    sealed = tape.sealed
    return {"schema": tape.schema, "sealed": sealed, "setup": tape.setup, "entries": tape.entries, "closure": closure}


def _row(entry: Entry) -> tuple[str, ...]:
    size, duration = decimal(response_size(entry)), f"{entry.duration_us / 1000:,.1f} ms"
    duration = "" if holds_readings(entry) else duration
    texts = (entry.category, entry.operation, outcome_of(entry), size, duration, entry.call_site)
    return str(entry.sequence), *(" ".join(text.split()) for text in texts)


def listing(tape: Tape) -> Iterator[str]:
    """Yield the lines that `show` prints for a whole tape."""
    setup, entries = tape.setup, tape.entries
    state = ", unfinished" if not tape.sealed else ", from a run that failed" if setup.failed else ""
    readings = sum(map(holds_readings, entries))
    more = f" and {counted(readings, 'entry', 'entries')} of readings" if readings else ""
    yield f"{tape.path}: {counted(sum(map(is_call, entries)), 'call')}{more}, episode {setup.episode_id}{state}"
    if setup.input is not None:
        yield f"input: {msgspec.json.encode(setup.input).decode()[:500]}"
    for label, names in (
        ("ignore", setup.ignore),
        ("redact", setup.redact),
        ("ordinary", setup.ordinary),
        ("secret variables", setup.environment),
        ("replaced as secrets", setup.replaced),
    ):
        if names:
            yield f"{label}: {', '.join(names)}"
    # Laid out by hand: rich's tables take seconds for 10,000 rows.
    rows = [("#", "category", "operation", "outcome", "size", "time", "call site"), *map(_row, entries)]
    widths = [min(max(map(len, column)), _WIDEST_PADDING) for column in zip(*rows, strict=True)]
    template = "  ".join(f"{{:{align}{width}}}" for align, width in zip("><<<>><", widths, strict=True))
    yield ""
    yield from (template.format(*row).rstrip() for row in rows)
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in Counter(entry.category for entry in entries).most_common())
    yield f"\nclosure: {closure_of(setup.episode_id, entries).run_level}" + (f" ({kinds})" if kinds else "")


def _one_call(full: dict[str, Any]) -> Iterator[str]:
    response = full["response"]
    yield f"entry {full['sequence']}: {full['category']} {full['operation']}"
    yield f"called at {full['call_site']}" + (f", caused by {full['causal_parent']}" if full["causal_parent"] else "")
    yield f"\nrequest ({full['request']['canonical_digest']})\n{_json(full['request']['canonical']).decode()}"
    yield f"\nresponse ({response['runtime_type']}, {response.get('end', 'complete')})"
    if "head" in response:
        yield _json(response["head"]).decode()
    payloads = {name: response[name] for name in ("body", "error") if name in response}
    for name, payload in (payloads | response.get("attachments", {})).items():
        text = payload.get("text", "(binary; --json gives it in base64)")
        with contextlib.suppress(ValueError):
            text = msgspec.json.format(text)
        yield f"\n{name}{' (its first 8 MiB)' if payload.get('truncated') else ''}\n{text}"
