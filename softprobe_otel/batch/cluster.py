"""Runs jobs on a Ray cluster whose nodes see the tapes, the program and the outputs at this machine's paths."""

from __future__ import annotations

import functools
import logging
import os
import socket
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any
from urllib.parse import urlsplit

import msgspec

from softprobe_otel.batch.jobs import Job
from softprobe_otel.batch.local import POLL_S, ParentPipe, perform
from softprobe_otel.batch.results import Result, without_secrets
from softprobe_otel.errors import UsageError
from softprobe_otel.redaction.secret_names import hides_variable
from softprobe_otel.tape.fields import Fields

_OF_THE_NODE = ("RAY_", "CUDA_", "HOSTNAME", "TMPDIR")
_CONNECT_S = 10
_WINDING_UP_S = 15


def run_on_ray(ray: Any, jobs: Sequence[Job], at_once: int | None, stop: threading.Event) -> Iterator[Result]:
    """Run jobs on Ray, and yield results as they come. With no `at_once`, the cluster's cores set the limit."""
    variables = _variables_for(jobs[0])
    # A run may call a live model, so one that is lost with its node is not made again.
    task = ray.remote(num_cpus=1, max_retries=0)(_on_node)
    waiting = deque(jobs)
    running: dict[Any, Job] = {}
    try:
        while (waiting or running) and not stop.is_set():
            while waiting and len(running) < (at_once or len(jobs)):
                job = waiting.popleft()
                running[task.remote(msgspec.json.encode(job), variables)] = job
            for done in ray.wait(list(running), timeout=POLL_S)[0]:
                yield _result_of(ray, done, running.pop(done))
        for reference, job in running.items():
            ray.cancel(reference)
            yield Result(tape=job.tape, status="interrupted", detail="the batch was stopped")
        if running:  # once we leave, Ray kills each supervisor, before that has ended the processes beneath it
            ray.wait(list(running), num_returns=len(running), timeout=_WINDING_UP_S)
    finally:
        ray.shutdown()


def connect(address: str) -> Any:
    """Join a cluster that is already running. Returns the `ray` module."""
    if address != "auto":
        _check_reachable(address)
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")  # under `uv run`, Ray would upload the project
    try:
        import ray
    except ImportError:
        raise UsageError("--ray needs Ray: install softprobe-otel with its extra, [ray]") from None
    try:
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, RuntimeError, ValueError, ImportError, ray.exceptions.RayError) as error:
        raise UsageError(f"cannot join the Ray cluster at {address}: {error}") from None
    return ray


def _check_reachable(address: str) -> None:
    """Check that something listens at the address. Ray would retry for minutes, or start a cluster of its own."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if not parts.hostname or not parts.port or parts.scheme not in ("", "ray"):
            raise ValueError(address)
        socket.create_connection((parts.hostname, parts.port), _CONNECT_S).close()
    except ValueError:
        raise UsageError(f"--ray takes auto, HOST:PORT or ray://HOST:PORT, not {address!r}") from None
    except OSError as error:
        raise UsageError(f"no Ray cluster answers at {address}: {error.strerror or error}") from None


def _variables_for(job: Job) -> dict[str, str]:
    """Return this process's variables, for a node. Secret ones are included only if a call may go live."""
    needs_keys = job.options.get("live") or job.options.get("fallback")
    is_secret = functools.partial(hides_variable, Fields(job.options.get("redact", ())))
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_OF_THE_NODE) and (needs_keys or not is_secret(name, value))
    }


def _result_of(ray: Any, done: Any, job: Job) -> Result:
    try:
        # The node has done this too, but it does not know this shell's variables.
        return without_secrets(msgspec.json.decode(ray.get(done), type=Result), job.options.get("redact", ()))
    except ray.exceptions.RayError as error:
        cause = str(error).strip().rpartition("\n")[2]
        return Result(tape=job.tape, status="error", detail=f"Ray could not run it: {cause}")


def _on_node(job: bytes, variables: dict[str, str]) -> bytes:
    own = {name: value for name, value in os.environ.items() if name.startswith(_OF_THE_NODE)}
    with ParentPipe() as parent_pipe, ThreadPoolExecutor(1) as pool:
        run = pool.submit(perform, msgspec.json.decode(job, type=Job), own | variables, parent_pipe)
        try:
            while not wait([run], POLL_S).done:  # Ray's cancellation is raised only between two waits
                pass
        finally:
            parent_pipe.close_writer()
    return msgspec.json.encode(run.result())
