import os
import shutil
import sys

import pytest

from support.programs import run

PROGRAM = """
import os
import softprobe_otel as sp

for mode in ("record", "replay"):
    with sp.episode("run.tape", mode=mode):
        os.mkdir("locked")
        open("locked/file", "w").close()
        os.chmod("locked", 0o500)
"""
IS_ROOT = os.geteuid() == 0


@pytest.mark.skipif(IS_ROOT and not shutil.which("setpriv"), reason="no mode binds root")
def test_a_replay_that_made_a_folder_read_only_leaves_nothing_behind(tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    bound_by_modes = ["setpriv", "--bounding-set", "-dac_override"] if IS_ROOT else []
    if IS_ROOT and run(*bound_by_modes, "true", cwd=tmp_path).returncode:
        pytest.skip("root may not give up its capabilities here")
    result = run(*bound_by_modes, sys.executable, "-c", PROGRAM, cwd=tmp_path, env={"TMPDIR": temporary})
    assert result.returncode == 0, result.stderr
    assert list(temporary.iterdir()) == []
