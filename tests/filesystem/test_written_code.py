"""Code that the program writes and then runs. A replay runs what it has written itself, and nothing from the tape."""

import importlib
import inspect
import os
import runpy
import shutil
import sys
from pathlib import Path

import pytest

import softprobe_otel as sp

pytestmark = pytest.mark.interpreter


def imported(name):
    sys.path.insert(0, os.getcwd())
    importlib.invalidate_caches()
    try:
        return importlib.import_module(name)
    finally:
        sys.path.pop(0)
        for known in [known for known in sys.modules if known.startswith("written_")]:
            del sys.modules[known]


@pytest.fixture(autouse=True)
def _no_byte_code(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)


@pytest.mark.parametrize("path", ["written_a.py", "written_a/__init__.py", "written_space/inner.py"])
def test_each_version_of_a_module(path, on_files):
    def action():
        seen = []
        Path(path).parent.mkdir(exist_ok=True)
        for source in ("def answer(): return 1\n", "def answer(): return 22\n"):
            Path("draft").write_text(source)
            os.replace("draft", path)
            module = imported(path.removesuffix(".py").removesuffix("/__init__").replace("/", "."))
            assert (module.__file__, inspect.getsource(module)) == (os.path.abspath(path), source)
            seen += [module.answer(), runpy.run_path(path)["answer"]()]
        return seen

    assert on_files(action) == [1, 1, 22, 22]


def test_a_script_is_found_where_it_was_put(on_files):
    def action():
        Path("tool").write_text("#!/bin/sh\n")
        os.chmod("tool", 0o700)
        return shutil.which("tool", path=os.getcwd()) == os.path.abspath("tool")

    assert on_files(action)


def test_what_the_tape_wrote_over_it_is_not_run(folder, tape):
    def action():
        Path("written_a.py").write_text("origin = 'program'")
        sp.wrap_tool_call(operation="edit", fn=lambda: Path("written_a.py").write_text("origin = 'the tape'"))
        return imported("written_a").origin

    folder("recorded")
    with sp.episode(tape):
        assert action() == "the tape"
    folder("empty")
    with sp.episode(tape), pytest.raises(ModuleNotFoundError):
        action()


def test_under_a_launcher(program, world):
    app = program("""
        import sys
        with open("written.py", "w") as file:
            file.write("print(__name__)")
        sys.path.append(".")
        import written
    """)
    assert app.round_trip(world) == "written\n"
