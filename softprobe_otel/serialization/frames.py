"""A traceback as JSON and back: each frame's file, function and position, and none of its text or variables."""

from __future__ import annotations

import ast
import functools
import importlib.machinery
import itertools
import os
import sys
from types import CodeType, FunctionType, TracebackType
from typing import Any

from softprobe_otel._util.stack import is_library, is_own_frame
from softprobe_otel._util.tracebacks import KEPT_CONTEXT, steps_of
from softprobe_otel._util.unobserved import unobserved

_MODULE, _CWD = "module:", "cwd:"
_SOURCE = (".py", ".pyw", ".pyx", ".pxd", ".pxi")
_MOST_FRAMES = 2000  # more than Python's recursion limit gives

Position = tuple[int, int | None, int | None, int | None]  # line, end line, column, end column


def encode_frames(trace: TracebackType | None, *, with_library_paths: bool = False) -> list[list[Any]]:
    """Return `[file, function, first line, line, end line, column, end column]` for each frame that is not ours.

    `with_library_paths` adds an installed library's path, so that its frame can read the same on another machine.
    """
    frames: list[list[Any]] = []
    for step in steps_of(trace):
        if not is_own_frame(step.tb_frame):
            code = step.tb_frame.f_code
            line, *rest = next(itertools.islice(code.co_positions(), max(step.tb_lasti, 0) // 2, None), [None] * 4)
            file = _portable(code.co_filename, step.tb_frame.f_globals)
            frames.append([file, code.co_name, code.co_firstlineno, line or step.tb_lineno or 0, *rest])
            if with_library_paths and is_library(code.co_filename):
                frames[-1].append(code.co_filename.encode(errors="replace").decode())
    return frames[-_MOST_FRAMES:]


def _portable(file: str, module: dict[str, Any]) -> str:
    """Return a name by which another machine finds the file."""
    if module.get("__file__") == file and type(name := module.get("__name__")) is str:
        with unobserved():
            if file == (_file_of(name) or _search(name)):
                return _MODULE + name
    folder = _working_folder()
    file = _CWD + file.removeprefix(folder) if folder and file.startswith(folder) else file
    return file.encode(errors="replace").decode()


def _working_folder() -> str:
    try:
        return os.path.join(os.getcwd(), "")
    except OSError:  # it has been removed
        return ""


def _file_of(module: str) -> str | None:
    file = _attribute(module, "__file__")
    return file if isinstance(file, str) else None


def _attribute(module: str, name: str) -> Any:
    try:  # without waking a lazy module
        return object.__getattribute__(sys.modules[module], "__dict__").get(name)
    except (KeyError, AttributeError):
        return None


def _search(module: str) -> str | None:
    """Find the file of a module that only the recording imported, such as one inside a tool. Nothing is imported."""
    parts = module.split(".")
    if not all(map(str.isidentifier, parts)):
        return None
    roots = [(root, parts[1:]) for root in _attribute(parts[0], "__path__") or ()]
    for root, below in [*roots, *((root, parts) for root in sys.path if isinstance(root, str))]:
        stem = os.path.join(root or _working_folder(), *below)
        for file in (os.path.join(stem, "__init__.py"), stem + ".py"):
            if os.path.isfile(file):
                return file
    return None


def _local(file: str) -> str:
    """Return a frame's file on this machine. Formatting a frame shows a line of it, so only source may be named."""
    if file.startswith(_MODULE):
        module = file.removeprefix(_MODULE)
        return _file_of(module) or _search(module) or f"<{module}>"
    if file.startswith(_CWD):
        file = _working_folder() + file.removeprefix(_CWD)
    roots = ("", *(root for root in sys.path if isinstance(root, str)))  # where linecache looks
    is_other_file = not file.endswith(_SOURCE) and any(os.path.lexists(os.path.join(root, file)) for root in roots)
    return f"<{file}>" if is_other_file else file


def rebuild_traceback(frames: list[list[Any]], context: BaseException | None = None) -> TracebackType | None:
    """Return a real traceback with these frames. No code runs in them.

    `context` is carried in a frame of our own, from which `hide_own_frames` puts it back on the exception.
    """
    trace = None
    with unobserved():
        files = {file: _local(file) for file in {frame[0] for frame in frames[-_MOST_FRAMES:]}}
    for file, function, first_line, *rest in reversed(frames[-_MOST_FRAMES:]):
        path = shown = files[file]
        names: dict[str, Any] = {}
        if file.startswith(_MODULE):
            names = {"__name__": (module := file.removeprefix(_MODULE)), "__file__": path}
            if rest[4:] and rest[4] != path and rest[4].endswith(".py"):
                shown = rest[4]
                if path.endswith(".py"):  # linecache asks the loader for a file that is not there
                    names["__loader__"] = importlib.machinery.SourceFileLoader(module, path)
        code, offset = _code_at(shown, function, first_line, tuple(rest[:4]))
        trace = TracebackType(trace, FunctionType(code, names)().gi_frame, offset, rest[0])
    if context is not None:
        code, offset = _code_at(__file__, "raise", 1, (1, 1, 0, 0))
        carrier = FunctionType(code, {"__name__": __name__, KEPT_CONTEXT: context})()
        trace = TracebackType(trace, carrier.gi_frame, offset, 1)
    return trace


@functools.lru_cache(maxsize=1024)
def _code_at(file: str, function: str, first_line: int, position: Position) -> tuple[CodeType, int]:
    """Return a generator's code and the offset of an instruction at `position`. An unstarted generator has a frame."""
    line, end_line, column, end_column = position
    tree = ast.parse("def stub(): yield marker")
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            node.lineno, node.end_lineno = line, end_line or line
            node.col_offset, node.end_col_offset = (-1, -1) if column is None else (column, end_column)
        elif isinstance(node, ast.stmt | ast.expr):
            node.lineno = node.end_lineno = first_line
    code = next(constant for constant in compile(tree, file, "exec").co_consts if isinstance(constant, CodeType))
    wanted = line, end_line or line, column, end_column
    offset = next((2 * at for at, found in enumerate(code.co_positions()) if found == wanted), -1)
    return code.replace(co_name=function, co_qualname=function), offset
