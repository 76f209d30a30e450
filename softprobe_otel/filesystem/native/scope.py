"""Which of a project's files can be native code's data, judged by name."""

from __future__ import annotations

import re

# Tools fill these, and no library keeps a program's data there.
TOOL_FOLDERS = frozenset(
    ".git .hg node_modules __pycache__ .tox .nox .mypy_cache .pytest_cache .ruff_cache .hypothesis "  # noqa: SIM905
    "site-packages dist-packages".split()
)
_MODULE = re.compile(r"\.(py[cw]?|pth|so(\.\d+)*)$")
# The interpreter, the linker, OpenSSL and coverage open these, and each has rules of its own. #N has no name.
_NOT_DATA = re.compile(
    rf"{_MODULE.pattern}|\.(pem|crt|cer|key)$|/(\.coverage(\.[^/]*)?|pyvenv\.cfg|#\d+)$|\.tape(\.[^/]*)?(/|$)"
    rf"|/({'|'.join(map(re.escape, sorted(TOOL_FOLDERS)))})(/|$)"
)
_SOURCE = frozenset("py pyi ipynb js mjs jsx ts tsx c h cc cpp go rs java kt rb php cs sh css md rst".split())  # noqa: SIM905


def may_be_data(path: str) -> bool:
    """Return whether a native open of the path is followed at all."""
    return _NOT_DATA.search(path) is None


def is_module(path: str) -> bool:
    """Return whether Python could import the file."""
    return _MODULE.search(path) is not None


def is_source(path: str) -> bool:
    """Return whether the file is source code or prose, which native libraries do not rewrite."""
    return path.rpartition(".")[2] in _SOURCE
