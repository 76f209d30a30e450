"""Tells a value that the programmer wrote from one that a run was given or made up."""

import contextlib
import functools
import io
import re
import sys

from softprobe_otel._util.real_os import open_file
from softprobe_otel._util.stack import callers, is_library
from softprobe_otel._util.unobserved import unobserved


def is_hard_coded(value: str) -> bool:
    """Return whether the value is written in the application's own code."""
    codes = (frame.f_code for frame in callers())
    # A notebook's cell and `python -c` have no file.
    texts = [text for code in codes if not is_library(code.co_filename) for text in code.co_consts]
    for module in list(sys.modules.values()):
        with contextlib.suppress(AttributeError):  # without waking a lazy module
            file = object.__getattribute__(module, "__dict__").get("__file__")
            texts.append(_source(file) if isinstance(file, str) and not is_library(file) else "")
    as_a_word = re.compile(rf"(?:(?<!\w)|(?<=-\w)){re.escape(value)}(?!\w)")
    return any(isinstance(text, str) and value in text and as_a_word.search(text) for text in texts)


@functools.cache
def _source(file: str) -> str:
    with contextlib.suppress(OSError), unobserved(), io.TextIOWrapper(open_file(file), "utf-8", "replace") as source:
        return source.read() if file.endswith(".py") else ""
    return ""
