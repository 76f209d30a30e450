import ast
import importlib.metadata
import re
import sys
import tomllib

import softprobe_otel as sp
from support.manual import ROOT
from support.programs import run


def test_every_public_name_resolves_to_our_own_object():
    for name in sp.__all__:
        assert getattr(sp, name).__module__.startswith("softprobe_otel."), name
    assert not hasattr(sp, "Path")


def test_importing_the_package_loads_nothing_else(tmp_path):
    code = "import sys; known = set(sys.modules); import softprobe_otel; print(*set(sys.modules) - known)"
    loaded = run(sys.executable, "-c", code, cwd=tmp_path, start_new_session=True).stdout.split()
    assert [name for name in loaded if name.partition(".")[0] not in sys.stdlib_module_names] == ["softprobe_otel"]


def test_all_errors_share_a_base_that_clients_do_not_wrap():
    errors = [value for name in sp.__all__ if name.endswith("Error") for value in [getattr(sp, name)]]
    assert all(issubclass(error, sp.SoftprobeError) and not issubclass(error, OSError) for error in errors)


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (start + alias.name for alias in node.names)


def test_each_library_that_the_core_imports_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    declared = [re.match(r"[\w-]+", requirement)[0] for requirement in project["dependencies"]]
    files = (file for name in declared for file in importlib.metadata.files(name) if file.suffix == ".py")
    provided = {".".join(file.with_suffix("").parts).removesuffix(".__init__") for file in files}
    # Its own, and those that load it or that an extra brings.
    known = {*sys.stdlib_module_names, "softprobe_otel", "pytest", "_pytest", "ray"}
    imported = {name for path in (ROOT / "softprobe_otel").rglob("*.py") for name in imported_by(path)}
    foreign = {name for name in imported if name.partition(".")[0] not in known}
    assert {name for name in foreign if provided.isdisjoint([name, name.rpartition(".")[0]])} == set()
