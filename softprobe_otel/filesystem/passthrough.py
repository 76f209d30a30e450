"""What passes through to the real disk, untaped: by where it is, or by who asks. docs/files.md has the same list."""

from __future__ import annotations

import enum
import functools
import itertools
import os
import sys
from collections.abc import Iterable
from types import FrameType

from softprobe_otel._util.packages import CODE_FINDERS, DEVELOPER_TOOLS, DISPATCHERS, OUR_FILE_USERS, OURS
from softprobe_otel._util.stack import frames_from, is_library, module_of
from softprobe_otel.filesystem.places import ancestors

_SYSTEM = ("/etc", "/usr", "/proc", "/sys", "/dev", "/bin", "/sbin", "/lib", "/lib64", "/private/etc", "/System")
_IN_PREFIX = ("lib", "lib64", "Lib", "DLLs", "bin", "Scripts", "include", "share", "ssl", "etc", "pyvenv.cfg")
_SITES = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")

_COMPILERS = ("py_compile", "compileall")
# These ask for a file's status only to learn its kind, so its size and times need not be taped.
_KIND_TESTS = frozenset(
    "exists lexists isfile isdir islink is_file is_dir is_symlink inode realpath resolve copyfile rmtree".split()  # noqa: SIM905
)


class CallerKind(enum.Enum):
    """Whose code made a file call. That decides whether the call is taped."""

    TOOLING = enum.auto()
    MACHINERY = enum.auto()  # as TOOLING, but it looks for code, which the program may have written
    COMPILER = enum.auto()  # it reads source as data, and writes byte code beside it
    TEMP_PROBE = enum.auto()  # tempfile, trying whether it can write to a folder
    LIBRARY = enum.auto()
    APPLICATION = enum.auto()


_PROBING = {("tempfile", "_get_default_tempdir"): CallerKind.TEMP_PROBE, ("shutil", "which"): CallerKind.MACHINERY}


def below(folders: Iterable[str]) -> tuple[str, ...]:
    """Return prefixes for `(path + os.sep).startswith`, which then holds for each folder and all in it."""
    return tuple(dict.fromkeys(folder.rstrip(os.sep) + os.sep for folder in folders if folder.strip(os.sep)))


@functools.cache
def passing_folders() -> tuple[str, ...]:
    """Return prefixes for the folders that pass through: Python's installation and the system."""
    # Not the prefix as a whole: `python -m venv .` makes that the project's own folder.
    prefixes = {sys.prefix, sys.base_prefix, sys.exec_prefix}
    folders = [os.path.join(prefix, part) for prefix in prefixes for part in _IN_PREFIX]
    folders += [entry for entry in sys.path if (entry + os.sep).endswith(_SITES)]
    return below([os.path.dirname(os.__file__), *folders, *map(os.path.realpath, folders), *_SYSTEM])


@functools.cache
def around_installation() -> frozenset[str]:
    """Return the environment's folder, Python's, and those above them. They differ between machines."""
    starts = [sys.prefix, sys.base_prefix, *(entry for entry in sys.path if (entry + os.sep).endswith(_SITES))]
    starts += [*map(os.path.realpath, starts)]
    return frozenset(folder for start in starts for folder in (start, *ancestors(start)))


def user_caches() -> tuple[str, ...]:
    """Return prefixes for the user's cache folders."""
    caches = [os.environ.get("XDG_CACHE_HOME", ""), *map(os.path.expanduser, ("~/.cache", "~/Library/Caches"))]
    return below(filter(os.path.isabs, caches))


def is_installed(path: str) -> bool:
    """Return whether a path is in a site folder, or in an imported package elsewhere, such as an editable one."""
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
    """Return what kind of caller a module is, or None if it only acts for its own caller."""
    package = module.partition(".")[0]
    if module in DISPATCHERS:
        return CallerKind.APPLICATION
    if module in _COMPILERS:
        return CallerKind.COMPILER
    if module in CODE_FINDERS:
        return CallerKind.MACHINERY
    if module in DEVELOPER_TOOLS or module in OUR_FILE_USERS:
        return CallerKind.TOOLING
    if not is_library(filename):
        return CallerKind.APPLICATION
    return None if package in sys.stdlib_module_names or module in OURS else CallerKind.LIBRARY


def classify_caller(first: FrameType | None) -> tuple[CallerKind, bool]:
    """Return whose code is behind the frame `first`, and whether it wants a status only for the file's kind."""
    kind_only = False
    for frame in frames_from(first):
        code, module = frame.f_code, module_of(frame)
        role = _role(module, code.co_filename)
        if role is not None:
            return CallerKind.TOOLING if role is CallerKind.LIBRARY and _works_for_us(frame) else role, kind_only
        if probing := _PROBING.get((module, code.co_name)):
            return probing, kind_only
        kind_only = kind_only or code.co_name in _KIND_TESTS
    return CallerKind.APPLICATION, kind_only


def _works_for_us(library: FrameType) -> bool:
    outward = itertools.takewhile(lambda frame: is_library(frame.f_code.co_filename), frames_from(library))
    return any(module_of(frame) in OUR_FILE_USERS for frame in outward)
