"""Safe file names for tests."""

import hashlib
import re

_LONGEST_NAME = 100


def file_name(classes: list[str], test: str) -> str:
    """Return a safe file name for a test, distinct from others even where the file system ignores case."""
    name = ".".join([*classes, test])
    safe = re.sub(r"[^A-Za-z0-9_.\[\]-]+", "_", name)[:_LONGEST_NAME]
    if safe == name and test == test.lower():
        return name
    return f"{safe}+{hashlib.sha256(name.encode(errors='surrogatepass')).hexdigest()[:10]}"
