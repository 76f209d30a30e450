"""Owns a launched run from outside the program, so the tape is sealed and judged however that ends."""

from __future__ import annotations

import os
import re
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from softprobe_otel.bootstrap import ancestry
from softprobe_otel.bootstrap.environment import joining_variables
from softprobe_otel.config.defaults import combined, project_defaults
from softprobe_otel.config.options import RUN_VARIABLE, TAPE_VARIABLE, Options, from_environment
from softprobe_otel.episodes.outcome import Outcome
from softprobe_otel.errors import RecordingError, UsageError
from softprobe_otel.guard.linux import landlock_policy
from softprobe_otel.guard.linux.seccomp_supervisor import SeccompSupervisor
from softprobe_otel.guard.linux.write_broker import WriteBroker
from softprobe_otel.launch.signals import Relay, exit_as
from softprobe_otel.launch.summary import summarise
from softprobe_otel.runs.cleanup_watchdog import watchdog
from softprobe_otel.runs.run import Run
from softprobe_otel.shared_state.run_state import CleanExit, Failed, Joined

BAD_USAGE, FAILED_REPLAY = 2, 3

Report = Callable[[Outcome | str], object]  # is told how a run went, or why its program never joined it


def supervise_command(tape: str | None, options: Options, command: Sequence[str], report: Report | None = None) -> int:
    """Run a command in a new run. Returns the status to exit with: negative for a signal."""
    _refuse_unreachable_python(command)
    run, relay, broker = _begin(tape, options)
    seccomp = SeccompSupervisor(run, command)
    try:
        program = seccomp.start(command, os.environ | joining_variables(run.plan.folder))
    except OSError as error:
        seccomp.end()
        ancestry.retract()
        run.abandon()
        watchdog.dismiss()
        broker.close()
        relay.withdraw()
        raise UsageError(f"cannot run {command[0]}: {error.strerror}") from None
    return _supervise(run, relay, broker, seccomp, program.pid, program.wait, report)


def supervise_this_process(*, joins: bool) -> None:
    """Begin the run that the environment describes. Returns only in the process that goes on as the program.

    A fork spares the program a second start-up. One that `joins` is the program; otherwise it will start it.
    """
    tape, options = os.environ.get(TAPE_VARIABLE) or None, combined(project_defaults(), from_environment())
    if not hasattr(os, "fork"):
        exit_as(supervise_command(tape, options, [sys.executable, *sys.orig_argv[1:]]))
    run, relay, broker = _begin(tape, options)
    seccomp = SeccompSupervisor(run)
    sys.stdout.flush()
    if program := relay.fork():
        seccomp.begin()
        exit_as(_supervise(run, relay, broker, seccomp, program, lambda: _exit_status(program)))
    seccomp.install_filter()
    broker.close()
    os.environ.update(joining_variables(run.plan.folder))
    if joins:
        from softprobe_otel.runs.joined_process import join

        join(run.plan.folder, run.tape)


def _exit_status(child: int) -> int:
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def _refuse_unreachable_python(command: Sequence[str]) -> None:
    if re.fullmatch(r"python[\d.]*(\.exe)?", os.path.basename(command[0])):
        for argument in command[1:]:
            if re.match(r"-[bBdEiIOPqsuvx]*S", argument):
                raise UsageError("python -S skips the start-up hook that recording and replay need; leave out -S")
            if not re.fullmatch(r"-[bBdEiIOPqsuvx]+", argument):
                return


def _begin(tape: str | None, options: Options) -> tuple[Run, Relay, WriteBroker]:
    if os.environ.get(RUN_VARIABLE):
        raise UsageError("this command is already inside a softprobe-otel run; use one launcher, not two")
    watchdog.start_as_child()
    try:
        run = Run(tape, options)
    except BaseException:
        watchdog.dismiss()
        raise
    try:
        run.plan.publish()
    except OSError as error:
        run.abandon()
        watchdog.dismiss()
        raise RecordingError(f"the temporary folder {run.plan.folder} cannot be written: {error.strerror}") from None
    relay = Relay()
    copies = [os.path.dirname(run.plan.workspace["root"])] if run.plan.workspace else []
    watchdog.remove_on_death([run.plan.folder, *copies])
    ancestry.announce(run.plan.folder)
    return run, relay, WriteBroker(run.plan.folder if landlock_policy.is_possible(run) else None)


def _supervise(
    run: Run,
    relay: Relay,
    broker: WriteBroker,
    seccomp: SeccompSupervisor,
    program: int,
    wait: Callable[[], int],
    report: Report | None = None,
) -> int:
    watchdog.kill_on_death(program)
    with relay.towards(program), broker.serving():
        status = wait()
        watchdog.kill_on_death(None)
    seccomp.end()
    ancestry.retract()
    verdict = _judge(run, relay, status, report)
    watchdog.dismiss()
    return verdict


def _judge(run: Run, relay: Relay, status: int, report: Report | None) -> int:
    unjoined = Path(run.plan.folder, "unjoined")
    for problem in unjoined.read_text(encoding="utf-8").splitlines() if unjoined.exists() else ():
        run.run_state.post(Failed(problem))
    events = run.run_state.events()
    if Joined() not in events:
        run.abandon()
        causes = [event.cause for event in events if isinstance(event, Failed)]
        if relay.received and not causes:
            return status
        cause = causes[0] if causes else "the command never started a Python that has softprobe-otel installed"
        print(
            f"softprobe-otel: nothing was {'replayed' if run.plan.mode == 'replay' else 'recorded'}: {cause}",
            file=sys.stderr,
        )
        if report:
            report(cause)
        return BAD_USAGE
    stopped_by = relay.received & {signal.SIGINT, signal.SIGTERM}
    asked_to_stop = any(status in (-number, 128 + number) for number in stopped_by)
    succeeded = status == 0 or (asked_to_stop and CleanExit() in events)
    outcome = run.finish(succeeded=succeeded, error_type=f"signal {-status}" if status < 0 else f"exit {status}")
    print(summarise(outcome, run.tape.path, status), file=sys.stderr)
    if report:
        report(outcome)
    if outcome.misses_fail or (outcome.unused and succeeded):
        return FAILED_REPLAY
    if outcome.failures:
        return FAILED_REPLAY if outcome.mode == "replay" else BAD_USAGE
    return status
