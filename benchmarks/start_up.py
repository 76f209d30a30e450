"""The CPU time that each launcher adds to `python -c pass`, beside importing vcrpy."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.harness import Row, child_cpu_seconds, side_by_side

CLI = str(Path(sys.executable).with_name("softprobe-otel"))
OTEL = str(Path(sys.executable).with_name("opentelemetry-instrument"))
QUIET = {f"OTEL_{signal}_EXPORTER": "none" for signal in ("TRACES", "METRICS", "LOGS")}
PASS = (sys.executable, "-c", "pass")
REGISTER = (sys.executable, "-m", "softprobe_otel.register", "-c", "pass")


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:

        def run(*command: str, mode: str = "") -> Callable[[], object]:
            named = {"OTEL_PYTHON_SOFTPROBE_TAPE": "run.tape", "OTEL_PYTHON_SOFTPROBE_MODE": mode} if mode else {}
            named |= QUIET if OTEL in command else {}
            env = os.environ | named | {"PYTHONDONTWRITEBYTECODE": ""}  # or both sides would be timed compiling
            return lambda: subprocess.run(command, cwd=folder, env=env, capture_output=True, check=True)

        contestants = {
            "plain": run(*PASS),
            "vcr": run(sys.executable, "-c", "import vcr"),
            "`register`: record": run(*REGISTER, mode="record"),
            "`register`: replay": run(*REGISTER, mode="replay"),
            "`softprobe-otel record`": run(CLI, "record", "run.tape", "--", *PASS),
            "`softprobe-otel replay`": run(CLI, "replay", "run.tape", "--", *PASS),
            "`softprobe-otel --help`": run(CLI, "--help"),
            "`softprobe-otel show`": run(CLI, "show", "run.tape"),
            "`softprobe-otel verify`": run(CLI, "verify", "run.tape"),
            "otel": run(OTEL, *PASS),
            "otel with a tape": run(OTEL, *PASS, mode="replay"),
        }
        times = side_by_side(contestants, child_cpu_seconds)
    added = {name: (taken - times["plain"]) * 1e3 for name, taken in times.items()}
    added["`opentelemetry-instrument`, above its own"] = added.pop("otel with a tape") - added.pop("otel")
    for name in list(added)[2:]:
        target = 0.5 if "register" in name else None
        yield Row(f"start-up under {name}", added[name], "ms", "`import vcr`", added["vcr"], target)
