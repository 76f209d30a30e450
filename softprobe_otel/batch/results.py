"""How one run of a batch went. Each is one line of `--results`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal

from msgspec import Struct

from softprobe_otel.diagnostics import MissDiagnostic
from softprobe_otel.redaction.redactor import Redactor
from softprobe_otel.tape.fields import Fields
from softprobe_otel.tape.tape import empty_tape

Status = Literal["passed", "missed", "failed", "timeout", "error", "interrupted", "skipped"]

_BLOCK, _LONGEST_KEY = 16 << 20, 64 << 10


class Result(Struct, kw_only=True):
    """The outcome of one job."""

    tape: str
    status: Status
    detail: str = ""  # one line on why it did not pass
    exit_code: int | None = None  # what `replay` would have exited with; negative for a signal
    seconds: float = 0.0
    episode_id: str = ""
    input: Any = None
    run_level: str = ""
    served: int = 0
    live: int = 0
    unused: int = 0
    miss_count: int = 0
    misses: list[MissDiagnostic] = []  # the first few
    failures: list[str] = []
    notes: list[str] = []
    outputs: dict[str, str] = {}
    stdout: str = ""
    stderr: str = ""
    truncated: bool = False  # whether either of those is only the end of what was printed


def without_secrets(result: Result, redact: Iterable[str]) -> Result:
    """Return the result, with placeholders for the credentials in what its program printed."""
    redactor = _redactor(redact)
    result.stdout, result.stderr = redactor.scrub_text(result.stdout), redactor.scrub_text(result.stderr)
    return result


def copy_without_secrets(source: str, target: str, redact: Iterable[str]) -> None:
    """Copy what a program printed to a log file, with placeholders for the credentials in it."""
    scrubber = _redactor(redact).scrubber
    with open(source, "rb") as printed, open(target, "wb") as log:
        while block := b"".join(printed.readlines(_BLOCK)):
            if block.rfind(b"-----BEGIN") > block.rfind(b"-----END"):  # a private key spans lines
                block += b"".join(printed.readlines(_LONGEST_KEY))
            log.write(scrubber.scrub(block))


def _redactor(redact: Iterable[str]) -> Redactor:
    redactor = Redactor(Fields(redact), Fields([]), empty_tape())
    redactor.secrets.refresh()
    return redactor


def exit_code(results: Iterable[Result]) -> int:
    """Return a batch's exit code: 3 for a failed replay, 2 for a run that could not start, and 1 for any other."""
    return max({"passed": 0, "missed": 3, "error": 2}.get(result.status, 1) for result in results)
