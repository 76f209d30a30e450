"""Caches, home folders, environments and temporary folders, which differ where a tape is replayed."""

import compileall
import os
import py_compile
import sys
import tempfile
import venv
from pathlib import Path

import pytest

import softprobe_otel as sp
from support.disks import fill, state_of
from support.programs import run, tape_bytes


def remember():
    path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "agent/memory")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text := path.read_text() + "+")
    return text, path.resolve().name


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def use(name, *, moved_cache=False):
        home = fill(tmp_path / name, {})
        monkeypatch.setenv("HOME", str(home))
        monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
        if moved_cache:
            monkeypatch.setenv("XDG_CACHE_HOME", f"{home}-cache")
        return Path(f"{home}-cache") if moved_cache else home / ".cache"

    return use


@pytest.mark.parametrize("moved", ["neither", "recording", "replay"])
def test_a_warm_cache_replays_on_a_cold_machine_and_is_not_written(machine, folder, tape, tmp_path, moved):
    folder("project")
    fill(machine("dev", moved_cache=moved == "recording"), {"agent/memory": "old"})
    with sp.episode(tape) as episode:
        assert remember() == ("old+", "memory")
    assert "agent/memory" in episode.notes[0]
    for name, moved_cache in (("dev", moved == "recording"), ("far/deeper/ci", moved == "replay")):
        machine(name, moved_cache=moved_cache)
        before = state_of(tmp_path)
        with sp.episode(tape, strict=True):
            assert remember() == ("old+", "memory")
        assert state_of(tmp_path) == before


def test_a_tape_from_before_caches_were_taped_reads_the_real_one_and_leaves_it_whole(machine, folder):
    folder("project")
    cache = fill(machine("dev"), {"agent/memory": "old"})
    with sp.episode(older := sp.empty_tape()):
        sp.wrap_tool_call(operation="any", fn=lambda: 1)
    older.setup.files_version = 0
    with sp.episode(older):
        assert remember()[0] == "old+"
    assert state_of(cache)["agent/memory"] == b"old"


def test_a_login_in_the_cache_stays_off_the_tape(machine, folder, tape):
    token = "hf_" + "aB3dE5gH7j" * 3 + "kLmN"
    files = {"huggingface/token": token, "huggingface/stored_tokens": f"[work]\nhf_token = {token}\n"}
    folder("project")
    cache = fill(machine("dev"), files)
    with sp.episode(tape):
        assert all(token in (cache / name).read_text() for name in reversed(files))
    assert token.encode() not in tape_bytes(tape)


@pytest.mark.parametrize("made", [False, True])
def test_the_programs_own_tmpdir(on_files, monkeypatch, made):
    def work():
        if made:
            os.mkdir("scratch")
        with monkeypatch.context() as patch:
            patch.setenv("TMPDIR", os.path.abspath("scratch"))
            patch.setattr(tempfile, "tempdir", None)
            with tempfile.NamedTemporaryFile() as file:
                return os.path.relpath(os.path.dirname(file.name))

    assert on_files(work, {} if made else {"scratch/keep": ""}) == "scratch"


def test_compiling_what_the_program_or_a_tool_wrote(on_files):
    def work():
        os.mkdir("new")
        Path("new/module.py").write_text("x = 1\n")
        compiled = py_compile.compile("new/module.py", doraise=True)
        before = compileall.compile_dir("old", quiet=2)
        sp.wrap_tool_call(operation="break", fn=lambda: Path("old/module.py").write_text("x = = 2\n"))
        return os.path.exists(compiled), bool(before), py_compile.compile("old/module.py", quiet=2)

    assert on_files(work, {"old/module.py": "x = 2\n"}) == (True, True, None)


@pytest.mark.slow
def test_a_library_searches_upwards_from_an_environment_in_another_place(tmp_path, tape):
    library = "import pathlib\n[p for p in pathlib.Path(__file__).resolve().parents if (p / '.env').is_file()]\n"
    for mode, place in (("record", "envs/deep/app"), ("replay", "replay/.venv")):
        project = fill(tmp_path / mode, {"agent.py": "import somelib"})
        venv.create(tmp_path / place, symlinks=True)
        ours = next(entry for entry in sys.path if entry.endswith("site-packages"))
        site = next((tmp_path / place).glob("lib/python*/site-packages"))
        fill(site, {"somelib.py": library, "base.pth": f"import site; site.addsitedir({ours!r})\n"})
        python = tmp_path / place / "bin/python"
        done = run(python, "-m", "softprobe_otel", mode, tape, "--", python, "agent.py", cwd=project)
        assert done.returncode == 0, done.stderr
