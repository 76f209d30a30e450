"""Tells cassettes from other sources, and where their tapes go."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path

from softprobe_otel._util.file_names import file_name

_YAML = (".yaml", ".yml")
_OPENING = re.compile(rb'(?:[\s{\[",-]|#.*|version"?\s*:\s*[\d."\']+)*+(interactions|request|response)"?\s*:')
_HEAD = 1 << 14


def is_cassette(path: Path) -> bool:
    """Return whether the file is a cassette, by its suffix or its first bytes."""
    return path.suffix.lower() in _YAML or _opens_as_cassette(path)


def _opens_as_cassette(path: Path) -> bool:
    """Return whether the file starts like a cassette. vcrpy takes any name for one."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        head = file.read(_HEAD).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe")
        return bool(_OPENING.match(head))
    return False


def cassettes_below(folder: Path) -> list[Path]:
    """Return the cassettes below a folder. If one surely is, every YAML file counts, so a broken one is reported."""
    files = sorted(path for path in folder.rglob("*") if path.is_file() and not path.parent.name.endswith(".cas"))
    return list(filter(is_cassette, files)) if any(map(_opens_as_cassette, files)) else []


def tape_for(cassette: Path) -> Path:
    """Return a cassette's tape, both relative to their folders.

    pytest-recording's MODULE/TEST.yaml gets the name that our plugin looks for.
    """
    name = cassette.stem if cassette.suffix.lower() in (*_YAML, ".json") else cassette.name
    if test := re.fullmatch(r"(?:(\w+)\.)?(test\w*(?:\[.*])?)", name):
        name = file_name([test[1]] if test[1] else [], test[2])
    return cassette.with_name(f"{name}.tape")
