"""A module that the program has written during a replay is imported from the shadow tree, under its usual path."""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from typing import Any

from softprobe_instrumentors.files.routing import authored
from softprobe_otel._util import PATCH_LAYER, first_caller_outside, module_of
from softprobe_otel.filesystem import files_of_episode

Arguments = tuple[Any, ...]


def find_spec(wrapped: Any, _: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    """Wrap `PathFinder.find_spec`, to find the modules that the program has written."""
    if not args or not any(files.has_authored for files in list(files_of_episode.values())):
        return wrapped(*args, **kwargs)
    name, entries = args[0], list((args[1] if args[1:] else kwargs.get("path")) or sys.path)
    folders = []
    for place, entry in enumerate(entries):
        stem = os.path.join(entry or os.getcwd(), name.rpartition(".")[2]) if isinstance(entry, str) else ""
        for path in (os.path.join(stem, "__init__.py"), f"{stem}.py") if stem else ():
            if authored(path):
                earlier = wrapped(name, entries[:place]) if place else None
                return earlier if earlier and earlier.origin else spec_from_file_location(name, path)
        folders += [stem] if stem and authored(stem, "dir") else []
    if (spec := wrapped(*args, **kwargs)) is None and folders:  # a namespace package
        spec = ModuleSpec(name, None)
        spec.submodule_search_locations = folders
    return spec


def get_code(wrapped: Any, loader: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    """Wrap `SourceLoader.get_code`, to compile a written module without reading or writing byte code."""
    if authored(path := getattr(loader, "path", None)):
        return loader.source_to_code(loader.get_data(path), path)
    return wrapped(*args, **kwargs)


def _for_py_compile() -> bool:
    """Return whether the loader only works for `py_compile`, to which source is data and byte code is output."""
    return bool(files_of_episode) and module_of(first_caller_outside(PATCH_LAYER)) == "py_compile"


def get_data(wrapped: Any, _: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    """Wrap a loader's `get_data`, to use the written file."""
    if args and _for_py_compile():
        with open(args[0], "rb") as file:
            return file.read()
    return wrapped(*(authored(path) or path for path in args), **kwargs)


def path_stats(wrapped: Any, _: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    """Wrap a loader's `path_stats`, to use the written file."""
    if args and _for_py_compile():
        found = os.stat(args[0])
        return {"mtime": found.st_mtime, "size": found.st_size}
    return wrapped(*(authored(path) or path for path in args), **kwargs)


def write_byte_code(wrapped: Any, _: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    """Wrap importlib's `_write_atomic`, so that what `py_compile` writes is in the tree of the folder that it made."""
    if len(args) != 3 or not _for_py_compile():
        return wrapped(*args, **kwargs)
    path, data, mode = args
    with open(os.open(draft := f"{path}.draft", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode & 0o666), "wb") as file:
        file.write(data)
    return os.replace(draft, path)
