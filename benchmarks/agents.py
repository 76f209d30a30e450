"""examples/coding-agent from start to end, against its scripted model on loopback."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.harness import Row, side_by_side, wall_seconds
from benchmarks.start_up import CLI

EXAMPLE = Path(__file__).parents[1] / "examples" / "coding-agent"
PROGRAMS = {"empty": ("-c", "pass"), "agent": (EXAMPLE / "agent.py",)}


def _times(url: str, tapes: Path) -> dict[str, float]:
    env = os.environ | {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": "sk-benchmark-1234", "PYTHONDONTWRITEBYTECODE": ""}

    def run(name: str, mode: str) -> Callable[[], float]:
        launcher = () if mode == "plain" else (CLI, mode, tapes / name, "--")
        command = [*launcher, sys.executable, *PROGRAMS[name]]

        def timed() -> float:
            with tempfile.TemporaryDirectory() as folder:
                return wall_seconds(
                    lambda: subprocess.run(command, cwd=folder, env=env, capture_output=True, check=True)
                )

        return timed

    contestants = {f"{name} {mode}": run(name, mode) for name in PROGRAMS for mode in ("plain", "record", "replay")}
    return side_by_side(contestants, lambda timed: timed())


def rows() -> Iterator[Row]:
    with (
        tempfile.TemporaryDirectory() as tapes,
        subprocess.Popen([sys.executable, EXAMPLE / "model.py"], stdout=subprocess.PIPE, text=True) as model,
    ):
        try:
            times = _times(model.stdout.readline().strip(), Path(tapes))
        finally:
            model.kill()
    plain = times["agent plain"] * 1e3
    for mode, most in (("record", 1.05), ("replay", 1.0)):
        whole, start_up = times[f"agent {mode}"] * 1e3, (times[f"empty {mode}"] - times["empty plain"]) * 1e3
        yield Row(f"the coding agent: {mode}, less start-up", whole - start_up, "ms", "plain", plain, most)
        yield Row(f"the coding agent: {mode}, in all", whole, "ms", "plain", plain, 1.0 if mode == "replay" else None)
