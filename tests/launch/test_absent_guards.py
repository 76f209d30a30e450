"""A summary says when the kernel did not guard a replay."""

import sys

import pytest

import softprobe_otel as sp
from support.programs import run

NETWORK, DISK = "native code could have reached the network: ", "native code could have written to the real disk: "
RECORD = ["--softprobe-mode=record"]


@pytest.fixture
def summary_after(tape, tmp_path):
    """Replays a program that does nothing, with a launcher that has first run `change`."""

    def replay(change):
        with sp.episode(tape, mode="record"):
            pass
        launcher = f"""
import sys
from softprobe_otel.guard.linux import landlock, landlock_policy, seccomp, seccomp_supervisor
from softprobe_otel.launch.supervisor import supervise_command
{change}
sys.exit(supervise_command({str(tape)!r}, {{"mode": "replay"}}, [sys.executable, "-c", ""]))
"""
        done = run(sys.executable, "-c", launcher, cwd=tmp_path / "replay")
        assert done.returncode == 0, done.stderr
        return done.stderr

    return replay


def test_on_another_system(summary_after):
    summary = summary_after("landlock_policy.sys = seccomp_supervisor.sys = type('sys', (), {'platform': 'darwin'})")
    assert f"{NETWORK}only Linux" in summary
    assert f"{DISK}only Linux" in summary


@pytest.mark.kernel("landlock")
def test_when_the_kernel_refuses_to_apply_landlock(summary_after):
    # A process can be under at most 16 rulesets.
    assert f"{DISK}the kernel refused" in summary_after("while landlock.write_only_to(['/']): pass")


@pytest.mark.slow
def test_under_pytest_once_for_all_the_tests_that_replayed(tmp_path):
    marked = "import pytest\n@pytest.mark.softprobe\n@pytest.mark.parametrize('n', [1, 2])\ndef test(n): pass"
    (tmp_path / "test_it.py").write_text(marked)
    recorded, replayed = (run(sys.executable, "-m", "pytest", *more, cwd=tmp_path).stdout for more in (RECORD, []))
    assert "2 passed" in replayed
    assert [text.count(line) for text in (recorded, replayed) for line in (NETWORK, DISK)] == [0, 0, 1, 1]
