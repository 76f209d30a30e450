"""The suite's own rules on skipped tests."""

import re
import sys
from pathlib import Path

import pytest

from softprobe_otel.guard.linux import landlock, seccomp
from support import kernel
from support.programs import run

SUITE = """
import pytest
from support import kernel

kernel.offers = "seccomp".__eq__

@pytest.mark.kernel("seccomp")
def test_offered(): pass

@pytest.mark.kernel("seccomp", "landlock")
def test_not_offered(): assert False

@pytest.mark.kernel("seccomp")
@pytest.mark.skipif(True, reason="a faulty probe")
def test_offered_and_skipped(): pass

@pytest.mark.skipif(True, reason="another platform")
def test_elsewhere(): pass

def test_missing_tool(): pytest.importorskip("no_such_client")
"""


@pytest.mark.parametrize(("options", "missing_tool"), [([], "SKIPPED"), (["--require-tools"], "FAILED")])
def test_which_skips_fail(tmp_path, options, missing_tool):
    (tmp_path / "test_it.py").write_text(SUITE)
    env = {"PYTHONPATH": Path(__file__).parent, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1}
    done = run(sys.executable, "-m", "pytest", "-v", "-p", "support.skips", *options, cwd=tmp_path, env=env)
    assert done.returncode == 1
    assert dict(re.findall(r"(?m)^test_it.py::test_(\w+) (\w+)", done.stdout)) == {
        "offered": "PASSED",
        "not_offered": "SKIPPED",
        "offered_and_skipped": "ERROR",
        "elsewhere": "SKIPPED",
        "missing_tool": missing_tool,
    }


@pytest.mark.skipif(sys.platform != "linux", reason="asks Linux")
def test_the_suite_and_the_package_find_the_same_kernel_features():
    assert (kernel.offers("seccomp"), kernel.offers("landlock")) == (seccomp.is_supported(), landlock.version() >= 3)
