"""A tape replays although today's rules scrub more or less of its requests than those that it was recorded under."""

import shutil
import sys
from pathlib import Path

import pytest

from support.programs import run

HERE = Path(__file__).parent / "earlier_rules"
VARIABLES = {
    "OPENAI_KEY_2": "j4Qx9Cm2Lt7Bz5Hn",
    "GROQ_KEY_2": "k4Qx9Cm2Lt7Bz5Hn",
    "DB_PASSWORD": "qzvkxwplmrtbh",
    "LOCAL_API_KEY": "lm-studio",
}


@pytest.mark.slow
def test_a_tape_of_0_2_0_replays_and_so_does_its_out_tape(tmp_path):
    shutil.copy(HERE / "agent.py", tmp_path)
    for tape, more in ((HERE / "run.tape", ["--out", "out.tape"]), ("out.tape", [])):
        launcher = [sys.executable, "-m", "softprobe_otel", "replay", tape, "--strict", *more]
        done = run(*launcher, "--", sys.executable, "agent.py", cwd=tmp_path, env=VARIABLES)
        assert done.returncode == 0, done.stderr
        assert done.stdout == (HERE / "printed.txt").read_text()
