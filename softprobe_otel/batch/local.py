"""Runs jobs on this machine."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from queue import Empty, SimpleQueue

import msgspec

from softprobe_otel.batch.job_supervisor import JOB, RESULT
from softprobe_otel.batch.jobs import Job
from softprobe_otel.batch.results import Result, copy_without_secrets, without_secrets
from softprobe_otel.bootstrap.environment import without_run

POLL_S = 0.1
_TAIL = 64 << 10


def run_locally(jobs: Sequence[Job], at_once: int | None, stop: threading.Event) -> Iterator[Result]:
    """Run jobs, and yield results as they come. `stop` ends the runs in progress, and the rest give none."""
    finished: SimpleQueue[Future[Result]] = SimpleQueue()
    with ThreadPoolExecutor(at_once or _cores()) as pool, ParentPipe() as parent_pipe:
        futures = [pool.submit(perform, job, os.environ, parent_pipe) for job in jobs]
        for future in futures:
            future.add_done_callback(finished.put)
        left = len(futures)
        try:
            while left and not stop.is_set():
                with contextlib.suppress(Empty):
                    future, left = finished.get(timeout=POLL_S), left - 1
                    yield future.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            parent_pipe.close_writer()
            pool.shutdown()
    yield from (future.result() for future in (finished.get() for _ in range(left)) if not future.cancelled())


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class ParentPipe(contextlib.ExitStack):
    """A pipe that carries nothing. A job's supervisor ends its run when the pipe is closed or this process dies."""

    def __init__(self) -> None:
        super().__init__()
        self.reader, ours = os.pipe()
        self.callback(os.close, self.reader)
        self.close_writer = self.enter_context(open(ours, "wb")).close  # noqa: SIM115


def perform(job: Job, environment: Mapping[str, str], parent_pipe: ParentPipe) -> Result:
    """Run one job and return its result. Whatever goes wrong is in the result, so it cannot stop another job."""
    started = time.monotonic()
    try:
        with tempfile.TemporaryDirectory(prefix="softprobe-batch-") as scratch:
            result = _supervised(job, Path(scratch), environment, parent_pipe)
    except OSError as error:
        result = Result(tape=job.tape, status="error", detail=f"the run could not be started: {error}")
    result.seconds = round(time.monotonic() - started, 3)
    return without_secrets(result, job.options.get("redact", ()))


def _supervised(job: Job, scratch: Path, environment: Mapping[str, str], parent_pipe: ParentPipe) -> Result:
    (scratch / JOB).write_bytes(msgspec.json.encode(job))
    logs = {stream: str(scratch / stream) for stream in ("stdout", "stderr")}
    if job.log:
        os.makedirs(os.path.dirname(job.log), exist_ok=True)
    with open(logs["stdout"], "wb") as stdout, open(logs["stderr"], "wb") as stderr:
        supervisor = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                "softprobe_otel.batch.job_supervisor",
                scratch,
            ],  # -P: no module of the project's
            stdin=parent_pipe.reader,
            stdout=stdout,
            stderr=stderr,
            cwd=job.folder,
            env=without_run(environment),
            start_new_session=True,  # Ctrl-C is the batch's to handle, and a program's `kill 0` its own affair
        )
    ended = supervisor.wait()
    try:
        result = msgspec.json.decode((scratch / RESULT).read_bytes(), type=Result)
    except (OSError, ValueError):
        result = Result(tape=job.tape, status="error", detail=f"the run's supervisor ended with status {ended}")
        with contextlib.suppress(OSError, AttributeError):
            os.killpg(supervisor.pid, signal.SIGKILL)
    if result.episode_id:
        result.outputs = {option: path for option, path in job.outputs().items() if os.path.exists(path)}
    for stream, printed in logs.items() if job.log else ():
        result.outputs[stream] = f"{job.log}.{stream}"
        copy_without_secrets(printed, result.outputs[stream], job.options.get("redact", ()))
    result.stdout, result.stderr = map(_tail, logs.values())
    result.truncated = max(map(os.path.getsize, logs.values())) > _TAIL
    return result


def _tail(path: str) -> str:
    with open(path, "rb") as file:
        file.seek(max(os.path.getsize(path) - _TAIL, 0))
        return file.read(_TAIL).decode(errors="replace")
