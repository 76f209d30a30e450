"""The process that runs one job: `python -m softprobe_otel.batch.job_supervisor FOLDER`.

It supervises the program as `replay` does. Its stdin is a pipe from the batch: when the batch closes the other end,
or dies, the run is ended.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from pathlib import Path

import msgspec

from softprobe_otel.batch.jobs import Job
from softprobe_otel.batch.results import Result, Status
from softprobe_otel.batch.tree import adopt_orphans, end_descendants
from softprobe_otel.config.options import checked
from softprobe_otel.episodes.outcome import Outcome
from softprobe_otel.errors import SoftprobeError
from softprobe_otel.launch.supervisor import BAD_USAGE, FAILED_REPLAY, supervise_command
from softprobe_otel.tape.format import READINGS

JOB, RESULT = "job.json", "result.json"

_MISSES_KEPT = 10
_SEALING_S = 10  # how long the supervisor may take once its program has been ended


class JobSupervisor:
    """Runs the job in a folder's job.json, and writes result.json beside it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._job = msgspec.json.decode((folder / JOB).read_bytes(), type=Job)
        self._report: Outcome | str = "the program never started"
        self._cut_short: tuple[Status, str] | None = None

    def run(self) -> None:
        """Run the job, write its result and exit the process."""
        adopt_orphans()
        self._watch()
        try:
            for output in self._job.outputs().values():
                os.makedirs(os.path.dirname(output), exist_ok=True)
            code = supervise_command(self._job.tape, checked(self._job.options), self._job.command, self._set_report)
        except (SoftprobeError, OSError) as error:
            code, self._report = BAD_USAGE, str(error)
        self._leave(code)

    def _set_report(self, report: Outcome | str) -> None:
        self._report = report

    def _watch(self) -> None:
        parent_pipe = os.dup(0)
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)

        def stop_when_closed() -> None:
            os.read(parent_pipe, 1)
            self._cut("interrupted", "the batch was stopped")

        threading.Thread(target=stop_when_closed, daemon=True).start()
        if limit := self._job.limit_s:
            timer = threading.Timer(limit, self._cut, ("timeout", f"still running after {limit:g} s"))
            timer.daemon = True
            timer.start()

    def _cut(self, status: Status, detail: str) -> None:
        """End the program, and leave the supervisor to seal and clear up. The program may be yet to start."""
        self._cut_short = self._cut_short or (status, detail)
        deadline = time.monotonic() + _SEALING_S
        while time.monotonic() < deadline:
            end_descendants()
            time.sleep(0.05)
        self._leave(None)

    def _leave(self, code: int | None) -> None:
        result = self._result(code)
        end_descendants()
        with contextlib.suppress(OSError):  # the batch is gone, and has taken the folder along
            (self._folder / RESULT).write_bytes(msgspec.json.encode(result))
            sys.stderr.flush()
        os._exit(0)

    def _result(self, code: int | None) -> Result:
        report = self._report
        status, detail = self._cut_short or _verdict(report, code or 0)
        result = Result(tape=self._job.tape, status=status, detail=detail, exit_code=None if self._cut_short else code)
        if isinstance(report, Outcome):
            calls = [call.provider for call in report.closure.dependencies if call.category not in READINGS]
            result.episode_id, result.input = report.episode_id, report.input
            result.run_level = report.closure.run_level
            result.served, result.live = calls.count("recorded"), calls.count("live")
            result.unused = max(report.entries - result.served, 0)
            result.miss_count, result.misses = len(report.misses), report.misses[:_MISSES_KEPT]
            result.failures, result.notes = report.failures, report.notes
        return result


def _verdict(report: Outcome | str, code: int) -> tuple[Status, str]:
    if isinstance(report, str):
        return "error", report
    if code == 0:
        return "passed", ""
    if report.misses_fail:
        return "missed", f"{report.misses[0].operation}: {report.misses[0].reason}"
    if report.failures:
        return "missed", report.failures[0]
    if report.unused and code == FAILED_REPLAY:
        return "missed", report.unused.detail
    return "failed", f"the program was killed by signal {-code}" if code < 0 else f"the program exited with {code}"


if __name__ == "__main__":
    JobSupervisor(Path(sys.argv[1])).run()
