"""Which installed code counts as the application."""

import sys
import textwrap

import pytest

import softprobe_otel as sp
from support.programs import CLI, run

pytestmark = pytest.mark.interpreter

PACKAGE = """
    import datetime, time, uuid

    LOADED = datetime.datetime.now()

    def main():
        print(time.monotonic(), uuid.uuid4(), datetime.datetime.now())
"""


@pytest.fixture
def installed(tmp_path):
    package = tmp_path / "site-packages" / "shop_agent"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text(textwrap.dedent(PACKAGE))
    (package / "__main__.py").write_text("from shop_agent import main\nmain()")
    return {"PYTHONPATH": package.parent}


def test_a_library_has_its_ids_and_dates_taped_but_not_its_timers_or_its_import(installed, tape, tmp_path):
    run(
        CLI, "record", tape, "--", sys.executable, "-c", "import shop_agent as a; a.main()", cwd=tmp_path, env=installed
    )
    entries = sp.load_tape(tape).entries
    assert [entry.operation for entry in entries] == ["uuid.uuid4", "datetime.now"]
    assert "<module>" not in entries[1].response.body.text


def test_an_installed_package_that_is_run_is_the_application(installed, tape, tmp_path):
    recorded, replayed = (
        run(CLI, mode, tape, "--", sys.executable, "-m", "shop_agent", cwd=tmp_path, env=installed)
        for mode in ("record", "replay")
    )
    assert replayed.stdout == recorded.stdout != ""


def test_so_is_the_package_behind_a_console_script(installed, tape, tmp_path):
    script = tmp_path / "bin" / "shop"
    script.parent.mkdir()
    script.write_text(f"import sys\nsys.executable = '{script.parent}/python'\nfrom shop_agent import main\nmain()")
    recorded, replayed = (
        run(CLI, mode, tape, "--", sys.executable, script, cwd=tmp_path, env=installed) for mode in ("record", "replay")
    )
    assert replayed.stdout == recorded.stdout != ""
