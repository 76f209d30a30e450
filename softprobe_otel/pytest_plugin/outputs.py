"""Gives each test its own place for the options that name an output, such as `out`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import pytest

from softprobe_otel.config.options import OUTPUTS
from softprobe_otel.pytest_plugin.layout import MARKER, name_of


def outputs_of(item: pytest.Item, options: Mapping[str, Any]) -> dict[str, str]:
    """Return the path of each of a test's outputs, by option.

    A path that can apply to several tests is a folder with a place for each, unless it is plainly a file.
    """
    paths = {}
    for option in OUTPUTS.keys() & options.keys():
        path, ending = options[option], OUTPUTS[option]
        is_file = os.path.isfile(path) or (ending and path.endswith(ending))
        if not is_file and not _is_for_this_test_alone(item, option):
            path = os.path.join(path, _module_path(item), name_of(item) + ending)
        paths[option] = path
    return paths


def _is_for_this_test_alone(item: pytest.Item, option: str) -> bool:
    """A function's marker is on each of its parameter sets too."""
    callspec = getattr(item, "callspec", None)
    return any(
        mark.name == MARKER and option in mark.kwargs for mark in (callspec.marks if callspec else item.own_markers)
    )


def _module_path(item: pytest.Item) -> str:
    root, module = item.config.rootpath, item.path.with_suffix("")
    return os.fspath(module.relative_to(root if module.is_relative_to(root) else module.anchor))
