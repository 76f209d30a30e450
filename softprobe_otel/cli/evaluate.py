"""`evaluate`."""

import contextlib
import os
import signal
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import IO, Any

import click
import msgspec

from softprobe_otel._util.text import counted, inert, short_path
from softprobe_otel.cli.options import options_from
from softprobe_otel.config.options import RUN_VARIABLE
from softprobe_otel.errors import ReplayMissError
from softprobe_otel.evaluation.admission import dollars
from softprobe_otel.evaluation.api import Fresh, begin
from softprobe_otel.evaluation.request import Normalised, read_request
from softprobe_otel.evaluation.results import EvaluationReceipt, EvaluationResult
from softprobe_otel.launch.supervisor import FAILED_REPLAY
from softprobe_otel.runs.api import episode
from softprobe_otel.runs.joined_process import join
from softprobe_otel.tape.files import PARTIAL_SUFFIX


@click.command()
@click.option("--request", required=True, type=click.File("rb"), metavar="FILE", help="The request as JSON, or -.")
@click.option("--tape", "evaluation_tape", metavar="FILE", help="Replayed if it exists, and else recorded.")
@click.option("--evaluation-cache", is_flag=True, default=None, hidden=True)  # one evaluation has nothing to reuse
@click.option("--json", "as_json", is_flag=True, help="Print {outcome, receipt} as JSON.")
def evaluate(request: IO[bytes], as_json: bool, **parsed: Any) -> None:
    """Ask a model typed questions about a state.

    Any outcome exits with 0, a bad request with 2, and a request that differs from the tape's with 3.

    \b
    Example:
      softprobe-otel evaluate --request request.json --tape probe.tape --json
    """
    asked = read_request(Path(request.name), request.read())
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with _run(parsed):
            result = _unless_interrupted(asked)
    except ReplayMissError as miss:
        click.echo(f"softprobe-otel: {inert(str(miss))}", err=True)
        click.get_current_context().exit(FAILED_REPLAY)
    click.echo(msgspec.json.format(msgspec.json.encode(result)) if as_json else inert("\n".join(_described(result))))


@contextlib.contextmanager
def _run(parsed: dict[str, Any]) -> Iterator[None]:
    """Started by a script under a launcher, the evaluation belongs to that run."""
    if (folder := os.environ.get(RUN_VARIABLE)) and parsed["evaluation_tape"] is None:
        join(folder)
        yield
        return
    with episode(instrument=False, **options_from(parsed)) as running:
        yield
    if running.mode == "record" and (kept := running.tape.path) and kept.name.endswith(PARTIAL_SUFFIX):
        advice = "this outcome may pass, so the next run records afresh"
        click.echo(inert(f"softprobe-otel: the recording stays in {short_path(kept)}: {advice}"), err=True)


def _unless_interrupted(asked: Normalised) -> EvaluationResult:
    evaluation = begin(asked)
    try:
        return evaluation.run()
    except KeyboardInterrupt:
        if isinstance(evaluation, Fresh):
            return evaluation.result()
        raise


def _described(result: EvaluationResult) -> Iterator[str]:
    outcome, receipt = result.outcome, result.receipt
    yield outcome.kind + (f" ({outcome.reason}): {outcome.detail}" if outcome.detail else "")
    for name, answer in (outcome.value or outcome.candidates or {}).items():
        yield f"  {name}: {answer.choice or answer.level or str(answer.verdict).lower()} ({answer.confidence:g})"
        yield f"    {answer.evidence}"
    yield _accounts(receipt)
    if receipt.reused_from:
        yield f"  first {_accounts(receipt.reused_from)}"


def _accounts(receipt: EvaluationReceipt) -> str:
    sent, got = (
        "unknown" if count is None else f"{count:,}" for count in (receipt.input_tokens, receipt.output_tokens)
    )
    cost = "unknown" if receipt.cost_usd is None else dollars(Decimal(repr(receipt.cost_usd)))
    requests = counted(receipt.physical_attempts, "request")
    model = receipt.served_model or receipt.requested_model
    return f"{receipt.source}: {model}, {requests}, tokens {sent} in and {got} out, cost {cost}"
