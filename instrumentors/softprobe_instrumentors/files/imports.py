"""A module that the program has written during a replay is imported from the shadow tree, under its usual path."""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from typing import Any

from softprobe_instrumentors.files.routing import authored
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


def by_path(wrapped: Any, _: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    """Wrap a loader's `get_data` and `path_stats`, to use the written file."""
    return wrapped(*(authored(path) or path for path in args), **kwargs)
