"""Keeps our own I/O clear of the two libraries whose patches reach further than `real_os` can dodge.

blockbuster changes the methods of built-in files, locks and sockets. pyfakefs replaces `os` and its kin inside every
module, ours included. The program's own calls meet both as they do with no recorder.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import itertools
import sys
from collections.abc import Iterator
from types import FrameType, FunctionType, SimpleNamespace
from typing import Any

from softprobe_otel._util.real_os import os
from softprobe_otel._util.stack import calling_frame, frames_from, module_of
from softprobe_otel._util.unobserved import is_unobserved, unobserved

_OURS = ("softprobe_otel", "softprobe_instrumentors")
_PYFAKEFS = "pyfakefs.fake_filesystem_unittest"
# What these do for us is our own work. What `subprocess` or `http.client` does beneath a wrapper is the program's.
_HELPERS = frozenset(
    "contextlib genericpath importlib linecache ntpath os pathlib posixpath shutil tempfile threading wrapt".split()  # noqa: SIM905
)
# These never run inside a program's episode.
_COMMANDS = {
    "__main__",
    "batch",
    "bootstrap",
    "cli",
    "demo",
    "editing",
    "importing",
    "launch",
    "pytest_plugin",
    "register",
    "report",
}


@functools.cache
def exempt_our_io() -> None:
    """Make both libraries pass our calls through, whenever they are imported."""
    import wrapt

    wrapt.register_post_import_hook(_exempt_from_blockbuster, "blockbuster.blockbuster")
    wrapt.register_post_import_hook(_exempt_from_pyfakefs, _PYFAKEFS)


def _exempt_from_blockbuster(module: Any) -> None:
    """Hide the event loop from its checks of our calls. Each check begins by asking for the loop."""
    asyncio = module.asyncio

    def get_running_loop() -> Any:
        loop = asyncio.get_running_loop()
        if (check := calling_frame()) and _is_our_call(check):
            raise RuntimeError
        return loop

    module.asyncio = SimpleNamespace(**vars(asyncio) | {"get_running_loop": get_running_loop})


def _is_our_call(check: FrameType) -> bool:
    """Return whether our code makes the checked call for itself. A wrapper of ours only passes its caller's on."""
    is_ours = is_unobserved()
    for frame in itertools.islice(frames_from(check), 1, None):
        package = module_of(frame).partition(".")[0]
        if package in _OURS:
            is_ours = not any(_runs_in(check, value) for value in frame.f_locals.values())
        elif package not in _HELPERS:
            break
    return is_ours


def _runs_in(check: FrameType, value: object) -> bool:
    """Return whether `value` is the function that this frame runs. All checks share their code, but not `func`."""
    if type(value) is not FunctionType or value.__code__ is not check.f_code:
        return False
    return any(cell.cell_contents is check.f_locals.get("func") for cell in value.__closure__ or ())


def _exempt_from_pyfakefs(module: Any) -> None:
    """Leave our modules unpatched. Its own `skip_names` goes by the stack, and would give the program real files."""
    start_patching = module.Patcher.start_patching

    @functools.wraps(start_patching)
    def start_without_us(patcher: Any) -> None:
        if not patcher.is_patching:
            _import_ahead()
        for holders in patcher.FS_MODULES.values():
            holders -= {holder for holder in holders if _is_ours(holder[0])}
        for holders in patcher.FS_FUNCTIONS.values():
            holders -= set(filter(_is_ours, holders))
        start_patching(patcher)

    module.Patcher.start_patching = start_without_us


def _is_ours(module: object) -> bool:
    return str(getattr(module, "__name__", "")).partition(".")[0] in _OURS


@contextlib.contextmanager
def real_file_system() -> Iterator[None]:
    """Pause pyfakefs if it is on, so that an episode can start or end inside a fake file system."""
    patcher = getattr(getattr(sys.modules.get(_PYFAKEFS), "Patcher", None), "PATCHER", None)
    if patcher is None or not patcher.is_patching:
        yield
        return
    patcher.pause()
    try:
        exempt_our_io()
        yield
    finally:
        patcher.resume()


def _our_modules() -> list[str]:
    """Return the names of our modules. A package's ends in `.__init__`."""
    names = []
    for package in _OURS:
        for top in getattr(importlib.util.find_spec(package), "submodule_search_locations", None) or ():
            for folder, _, files in os.walk(top):
                parent = package + folder.removeprefix(top).replace(os.sep, ".")
                names += [f"{parent}.{file[:-3]}" for file in files if file.endswith(".py")]
    return sorted(names)


@functools.cache
def _import_ahead() -> None:
    """Import what we would import on first use. pyfakefs gives a new module fakes for good, and later unloads it."""
    with unobserved():
        for name in _our_modules():
            package, part, *_ = name.split(".")
            is_for_absent_library = package != _OURS[0] and part not in sys.modules and _is_library(part)
            if part not in _COMMANDS and not is_for_absent_library:
                with contextlib.suppress(ImportError):  # it needs an extra, or another system
                    importlib.import_module(name.removesuffix(".__init__"))


def _is_library(name: str) -> bool:
    return importlib.util.find_spec(name) is not None
