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
    redactor = Redactor(Fields(redact), Fields([]), empty_tape())
    redactor.secrets.refresh()
    result.stdout, result.stderr = redactor.scrub_text(result.stdout), redactor.scrub_text(result.stderr)
    return result


def exit_code(results: Iterable[Result]) -> int:
    """Return a batch's exit code: 3 for a failed replay, 2 for a run that could not start, and 1 for any other."""
    return max({"passed": 0, "missed": 3, "error": 2}.get(result.status, 1) for result in results)
