"""Runs as Python starts, before any of the program: from our .pth file, our sitecustomize, or an entry point.

Once a tape is named, any failure here ends the process. Going on would run the program live.
"""

import os
import sys

from softprobe_otel.bootstrap.ancestry import run_above
from softprobe_otel.bootstrap.environment import BOOTSTRAP, BUILD_TOOL, PREFIX, RUN, joining_variables
from softprobe_otel.bootstrap.roles import OTEL_LAUNCHER, invocation, program_name, role

_BEGINS_RUN = ("TAPE", "EVALUATION_TAPE", "EVALUATION_CACHE", "EXPORT_PAYLOADS")

_booted = False


def boot(*, asked: bool = False) -> None:
    """Join the run that this process is beneath. If there is none, a launcher that `asked` begins one."""
    global _booted  # noqa: PLW0603
    if _booted:
        return
    _booted = True
    try:
        if folder := os.environ.get(RUN) or _dropped_run():
            take_part(folder, role())
        elif any(os.getenv(PREFIX + name) for name in _BEGINS_RUN) and _begins_run(asked):
            begin_run(role())
        else:
            _booted = False
            _refuse_unlaunched_replay()
    except BaseException as error:
        abort(error)


def _begins_run(asked: bool) -> bool:
    """Return whether this process begins a run at start-up. Our own launchers first read their arguments."""
    return program_name(*invocation()) == OTEL_LAUNCHER or (asked and role() != "launcher")


def _refuse_unlaunched_replay() -> None:
    from softprobe_otel.bootstrap import unlaunched

    if (variable := unlaunched.asked_replay()) and not unlaunched.may_run(role()):
        from softprobe_otel.errors import UsageError

        raise UsageError(unlaunched.refusal(variable))


def _dropped_run() -> str | None:
    if BUILD_TOOL in os.environ or role() == "launcher" or not (folder := run_above()):
        return None
    os.environ.update(joining_variables(folder))
    return folder


def begin_run(own_role: str) -> None:
    """Fork a supervisor for a new run. Returns only in the process that goes on as the program."""

    from softprobe_otel.launch.supervisor import supervise_this_process

    supervise_this_process(joins=own_role == "program")
    if own_role != "program":
        take_part(os.environ[RUN], own_role)


def take_part(folder: str, own_role: str) -> None:
    """Join the run in `folder` if this process is the program, and otherwise only pass the run on."""
    sys.path[:] = [entry for entry in sys.path if entry != BOOTSTRAP]
    if own_role == "program":
        from softprobe_otel.runs.joined_process import join

        join(folder)
    else:
        from softprobe_otel.bootstrap.runners import stand_aside

        stand_aside(own_role, folder)


def boot_under_opentelemetry() -> None:
    """Begin or join a run. This is the entry point that `opentelemetry-instrument` calls."""
    boot(asked=True)


def abort(error: BaseException) -> None:
    """Print the error, and end the process with exit code 2."""
    from softprobe_otel.errors import SoftprobeError

    cause = str(error) if isinstance(error, SoftprobeError) else f"could not start: {error!r}"
    print(f"softprobe-otel: {cause}", file=sys.stderr, flush=True)
    os._exit(2)  # SystemExit during start-up becomes "Fatal Python error", with status 1
