"""Patterns that are compiled at their first use."""

import importlib
import re
from pathlib import Path

import pytest

import softprobe_otel
from softprobe_otel._util.lazy_patterns import _LazyPattern, lazy_pattern


def test_a_pattern_is_compiled_at_its_first_use():
    malformed = lazy_pattern("(")
    with pytest.raises(re.error):
        malformed.match("")
    assert lazy_pattern(b"a.", re.DOTALL).findall(b"a\nab") == [b"a\n", b"ab"]


def test_every_lazy_pattern_compiles():
    root = Path(softprobe_otel.__file__).parent
    users = [file.relative_to(root.parent) for file in root.rglob("*.py") if b" = lazy_pattern(" in file.read_bytes()]
    modules = [importlib.import_module(".".join(file.with_suffix("").parts)) for file in users]
    patterns = [value for module in modules for value in vars(module).values() if isinstance(value, _LazyPattern)]
    assert patterns
    assert all(pattern.pattern for pattern in patterns)
