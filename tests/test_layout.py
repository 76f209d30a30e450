"""What holds the package's shape, beside the contracts that `lint-imports` checks."""

import ast
import importlib
import importlib.util
import re
import tomllib

import pytest

import softprobe_otel as sp
from softprobe_otel import instrumentor
from support.manual import ROOT

CORE = sorted((ROOT / "softprobe_otel").rglob("*.py"))
INSTRUMENTORS = sorted((ROOT / "instrumentors").rglob("*.py"))
EXPORTING = [path for path in CORE if path.name == "__init__.py" and "lazy_exports(" in path.read_text()]
OUR_MODULE = re.compile(r"(?<![\w.])softprobe_(?:otel|instrumentors)(?:\.\w+)+")


def nodes(path, kind):
    return [node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, kind)]


def exists(dotted):
    """Whether it is a module, or a name in one."""
    try:
        return bool(importlib.util.find_spec(dotted))
    except ModuleNotFoundError:
        module, _, name = dotted.rpartition(".")
        return exists(module) and hasattr(importlib.import_module(module), name)


def test_the_api_for_instrumentors_is_pinned():
    assert sorted(instrumentor.__all__) == [
        *("Answer", "Call", "Category", "Entry", "Episode", "Function", "Instrumentor", "Live", "Observer", "Served"),
        *("Spool", "Wrapper", "call_site", "current_episode", "dump_exception", "end_for", "load_exception"),
        *("require", "unobserved"),
    ]
    with sp.episode(sp.empty_tape(), instrument=False) as episode:
        members = {
            episode: "state has_tape note fail mode is_open gate redactor",
            episode.gate: "open record serve recorded candidates serve_entry serve_shared miss refuse "
            "observers touch site_of",
            episode.redactor: "for_request_credential for_response_credential mask_here scrub_text",
            instrumentor.Instrumentor: "patchers wrap wrap_in_place on_removal attached_to",
            instrumentor.Served: "entry response muted head read blocks chunks error miss await_cancellation",
            instrumentor.Live: "call taped finish stays_open describe_again __enter__",
            instrumentor.Observer: "began finishing served missed forked wound_up",
        }
    assert [name for owner, names in members.items() for name in names.split() if not hasattr(owner, name)] == []


def test_instrumentors_import_few_core_modules():
    modules = {node.module for path in INSTRUMENTORS for node in nodes(path, ast.ImportFrom)}
    assert len({module for module in modules if module.startswith("softprobe_otel")}) <= 15


@pytest.mark.parametrize("path", EXPORTING, ids=lambda path: path.parent.name)
def test_a_package_exports_what_its_types_declare_and_instrumentors_use(path):
    package = importlib.import_module(f"softprobe_otel.{path.parent.name}")
    declared = {one.name: node.module for node in nodes(path, ast.ImportFrom) for one in node.names if one.asname}
    assert sorted(declared) == package.__all__
    for name, module in declared.items():
        assert getattr(package, name) is getattr(importlib.import_module(module), name)
    used = set(re.findall(r"\w+", "".join(one.read_text() for one in INSTRUMENTORS)))
    assert declared.keys() - used == set()


def test_each_module_that_a_string_names_exists():
    """Such names decide what is taped, and neither a linter nor an import would notice a stale one."""
    texts = [node.value for path in CORE + INSTRUMENTORS for node in nodes(path, ast.Constant)]
    texts += [(ROOT / "softprobe_otel.pth").read_text(), str(tomllib.loads((ROOT / "pyproject.toml").read_text()))]
    named = {name for text in texts if isinstance(text, str) for name in OUR_MODULE.findall(text)}
    named -= {"softprobe_otel.pth"}
    assert "softprobe_otel.runs.propagation" in named
    assert {name for name in named if not exists(name) and name.partition(".")[2] not in sp.__all__} == set()


def test_no_module_name_is_put_together_where_the_test_above_cannot_see_it():
    pieces = [(path.name, node.values[0]) for path in CORE + INSTRUMENTORS for node in nodes(path, ast.JoinedStr)]
    assert [name for name, first in pieces if getattr(first, "value", None) == "softprobe_otel."] == []


def test_only_one_module_walks_the_stack():
    """Besides start-up code that may run in a Python which has none of our other modules."""
    walks = re.compile(r"_getframe|_current_frames|f_back|walk_stack|currentframe")
    assert [path.name for path in CORE + INSTRUMENTORS if walks.search(path.read_text())] == ["stack.py", "runners.py"]


def test_each_public_class_and_function_has_a_docstring():
    def undocumented(body):
        for node in body:
            if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef) and node.name[0] != "_":
                is_repeat = re.search(r"overload|\.setter", " ".join(map(ast.unparse, node.decorator_list)))
                yield from [] if ast.get_docstring(node) or is_repeat else [node.name]
                yield from undocumented(node.body) if isinstance(node, ast.ClassDef) else []

    found = {str(path): [*undocumented(ast.parse(path.read_bytes()).body)] for path in CORE + INSTRUMENTORS}
    assert {name: missing for name, missing in found.items() if missing} == {}
