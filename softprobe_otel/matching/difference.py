"""Field-level differences between two canonical requests, named in the notation of `ignore`."""

from collections.abc import Iterator
from typing import Any

from msgspec import UNSET

from softprobe_otel.diagnostics import Difference
from softprobe_otel.tape.fields import CONTENT_KEYS, Path, format_path


def differences(recorded: Any, actual: Any, path: Path = ()) -> Iterator[Difference]:
    """Yield each field in which two canonical requests differ."""
    if len(path) == 1 and path[0] in ("headers", "query"):
        recorded, actual = recorded or {}, actual or {}
    if isinstance(recorded, dict) and isinstance(actual, dict):
        for key in sorted(recorded.keys() | actual.keys()):
            yield from differences(recorded.get(key, UNSET), actual.get(key, UNSET), (*path, key))
    elif isinstance(recorded, list) and isinstance(actual, list):
        for index in range(max(len(recorded), len(actual))):
            left, right = (side[index] if index < len(side) else UNSET for side in (recorded, actual))
            yield from differences(left, right, (*path, index))
    elif recorded != actual or type(recorded) is not type(actual):
        yield Difference(_field(path), recorded, actual)


def _field(path: Path) -> str:
    if len(path) > 1 and path[0] in CONTENT_KEYS:
        return f"json:{format_path(path[1:])}"
    if len(path) > 1 and path[0] in ("headers", "query"):
        return f"{'header' if path[0] == 'headers' else 'query'}:{path[1]}"
    return format_path(path) or "request"
