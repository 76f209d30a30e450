"""What the guard in a process and the launcher's seccomp supervisor both use to describe a refusal."""

import os
import shlex
from typing import Any

from softprobe_otel.diagnostics import MissDiagnostic, unsupported

_SHELLS = (["/bin/sh", "-c"], ["sh", "-c"], ["sh", "-c", "--"])


def command_line(command: Any) -> str:
    """Return a command as a `process:` rule sees it. `command` is a line for the shell, or a list of words."""
    if isinstance(command, str | bytes | os.PathLike):
        return os.fsdecode(command)
    words = [os.fsdecode(word) if isinstance(word, bytes | os.PathLike) else str(word) for word in command or ()]
    return words[-1] if words[:-1] in _SHELLS else shlex.join(words)


def refusal(category: str, operation: str, site: str, library: str, rule: str) -> MissDiagnostic:
    """Return the diagnostic for a refused connection or process. `rule` is one that would allow it."""
    return unsupported(
        category,
        operation,
        site,
        detail=f"no instrumentor tapes this use of {library}, so it was refused",
        remedies=[
            "wrap the function that makes this call with @sp.tool, and record the tape again",
            f"let it run for real with --live {shlex.quote(rule)}",
        ],
    )
