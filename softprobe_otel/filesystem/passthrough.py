"""What passes through to the real disk, untaped: by where it is, or by who asks. docs/files.md has the same list."""

from __future__ import annotations

import enum
import functools
import os
import sys
from collections.abc import Iterable
from types import FrameType

from softprobe_otel._util.stack import is_library

_SYSTEM = ("/etc", "/usr", "/proc", "/sys", "/dev", "/bin", "/sbin", "/lib", "/lib64", "/private/etc", "/System")
_IN_PREFIX = ("lib", "lib64", "Lib", "DLLs", "bin", "Scripts", "include", "share", "ssl", "etc", "pyvenv.cfg")
_SITES = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")

# Modules that read the program's code, or look for its parts, on behalf of whoever calls them.
_MACHINERY = frozenset(
    "linecache inspect traceback pkgutil zipimport py_compile compileall site sysconfig runpy doctest pdb bdb "  # noqa: SIM905
    "platform mimetypes zoneinfo._tzpath ctypes.util importlib.metadata importlib._bootstrap_external "
    "_frozen_importlib_external unittest.loader multiprocessing.util multiprocessing.connection multiprocessing.spawn "
    "multiprocessing.forkserver multiprocessing.heap".split()
)
# These call what the program has handed them, which may be a bare os.remove. Whatever lies behind them has no say.
_DISPATCHERS = (
    *("threading.", "weakref.", "concurrent.futures.", "asyncio.events.", "multiprocessing.pool."),
    *("multiprocessing.process.", "unittest.case.", "_pytest.fixtures."),
)
_PROBING = frozenset({("tempfile", "_get_default_tempdir"), ("shutil", "which")})
_TOOLS = (
    *("_pytest.", "pytest_cov.", "xdist.", "coverage.", "hypothesis.", "debugpy.", "_pydev", "pydevd"),
    *("importlib_metadata.", "pkg_resources.", "executing.", "stack_data.", "rich.traceback.", "griffe."),
)
_OUR_OUTPUT = (
    *("softprobe_otel.tape.", "softprobe_otel.report.", "softprobe_otel.evaluation.", "softprobe_otel.tracing."),
    *("softprobe_otel.filesystem.", "softprobe_otel.redaction.", "softprobe_otel.matching."),
    *("softprobe_otel.shared_state.closure.", "softprobe_otel._util.fs."),
)
# These ask for a file's status only to learn its kind, so its size and times need not be taped.
_KIND_TESTS = frozenset(
    "exists lexists isfile isdir islink is_file is_dir is_symlink inode realpath resolve copyfile rmtree".split()  # noqa: SIM905
)


class CallerKind(enum.Enum):
    TOOLING = enum.auto()
    MACHINERY = enum.auto()  # as TOOLING, but it looks for code, which the program may have written
    LIBRARY = enum.auto()
    APPLICATION = enum.auto()


def below(folders: Iterable[str]) -> tuple[str, ...]:
    """Prefixes for `(path + os.sep).startswith`, which then holds for each folder and for all in it."""
    return tuple(dict.fromkeys(folder.rstrip(os.sep) + os.sep for folder in folders if folder.strip(os.sep)))


@functools.cache
def _installation() -> tuple[str, ...]:
    # Not the prefix as a whole: `python -m venv .` makes that the project's own folder.
    prefixes = {sys.prefix, sys.base_prefix, sys.exec_prefix}
    folders = [os.path.join(prefix, part) for prefix in prefixes for part in _IN_PREFIX]
    folders += [entry for entry in sys.path if (entry + os.sep).endswith(_SITES)]
    return below([os.path.dirname(os.__file__), *folders, *map(os.path.realpath, folders), *_SYSTEM])


def cache_folder() -> str:
    return os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")


def passing_folders() -> tuple[str, ...]:
    return _passing_folders(os.path.expanduser("~"), os.environ.get("XDG_CACHE_HOME", ""))


@functools.lru_cache(maxsize=1)
def _passing_folders(home: str, named_cache: str) -> tuple[str, ...]:
    caches = [named_cache, os.path.join(home, ".cache"), os.path.join(home, "Library/Caches")]
    return _installation() + below(filter(os.path.isabs, caches))


def is_installed(path: str) -> bool:
    """Whether a path is in a site folder, or in an imported package that lies elsewhere, as an editable one does."""
    if any(site in path + os.sep for site in _SITES):
        return True
    folder, name = path, "-"
    while name:
        parent, name = os.path.split(folder)
        module = sys.modules.get(name)
        if module is not None and (getattr(module, "__dict__", {}).get("__file__") or "").startswith(folder + os.sep):
            return True
        folder = parent
    return False


@functools.cache
def _role(module: str, filename: str) -> CallerKind | None:
    """None is for code that only passes its caller's wish on."""
    package = module.partition(".")[0]
    if f"{module}.".startswith(_DISPATCHERS):
        return CallerKind.APPLICATION
    if module in _MACHINERY:
        return CallerKind.MACHINERY
    if f"{module}.".startswith(_TOOLS + _OUR_OUTPUT):
        return CallerKind.TOOLING
    if not is_library(filename):
        return CallerKind.APPLICATION
    return None if package in sys.stdlib_module_names or package.startswith("softprobe_") else CallerKind.LIBRARY


def who_asks(frame: FrameType | None) -> tuple[CallerKind, bool]:
    """Also whether a status is wanted only for the file's kind."""
    kind_only = False
    while frame is not None:
        code, module = frame.f_code, frame.f_globals.get("__name__") or ""
        role = _role(module, code.co_filename)
        if role is not None:
            return CallerKind.TOOLING if role is CallerKind.LIBRARY and _works_for_us(frame) else role, kind_only
        if (module, code.co_name) in _PROBING:
            return CallerKind.MACHINERY, kind_only
        kind_only = kind_only or code.co_name in _KIND_TESTS
        frame = frame.f_back
    return CallerKind.APPLICATION, kind_only


def _works_for_us(frame: FrameType | None) -> bool:
    while frame is not None and is_library(frame.f_code.co_filename):
        if f"{frame.f_globals.get('__name__')}.".startswith(_OUR_OUTPUT):
            return True
        frame = frame.f_back
    return False
