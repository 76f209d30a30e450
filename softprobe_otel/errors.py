"""Every error that this package raises.

SoftprobeError
├── UsageError              an option, rule or command that makes no sense
├── TapeError               a tape that is missing, foreign, damaged or too new
├── RecordingError          a recording that is not whole
├── UnsupportedForkError    a fork of an agent whose state cannot be exported
├── UntapeableValueError    a value that a tape cannot hold or give back
└── ReplayMissError         a call that the tape has no answer for
    └── UnusedEntriesError  answers left over under `strict`

None derives from OSError: HTTP clients would retry it, or wrap it in an error of their own.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from softprobe_otel.diagnostics import MissDiagnostic


class SoftprobeError(Exception):
    """The base of all recording and replay failures."""


class UsageError(SoftprobeError, ValueError):
    """An option, rule or command makes no sense."""


class TapeError(SoftprobeError):
    """A tape is missing, foreign, damaged or written by a newer release."""


class RecordingError(SoftprobeError):
    """A recording could not be written, or lacks a call that the program made."""


class UnsupportedForkError(SoftprobeError):
    """The agent's own state cannot be forked without a subject adapter."""


class UntapeableValueError(SoftprobeError):
    """A value cannot be put on a tape, or cannot be rebuilt from one."""


class ReplayMissError(SoftprobeError):
    """The tape has no answer for a call. Catching this does not save the run.

    Its text is the diagnostic's, unless a `message` is given.
    """

    def __init__(self, diagnostic: MissDiagnostic, message: str | None = None) -> None:
        super().__init__(diagnostic if message is None else message)
        self.diagnostic = diagnostic  # a pickled copy is built from `args`, and then gets this back


class UnusedEntriesError(ReplayMissError):
    """A run under `strict` left entries unused. The diagnostic is that of the first."""
