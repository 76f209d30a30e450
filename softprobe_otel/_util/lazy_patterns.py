"""Regular expressions that are compiled at their first use, for the large tables that every process imports."""

import re
from typing import Any, AnyStr, cast


class _LazyPattern:
    def __init__(self, source: Any, flags: int) -> None:
        self._arguments = source, flags

    def __getattr__(self, name: str) -> Any:
        found = getattr(re.compile(*self._arguments), name)
        setattr(self, name, found)
        return found


def lazy_pattern(source: AnyStr, flags: int = 0) -> re.Pattern[AnyStr]:
    """Return an object with the attributes of `re.compile(source, flags)`. The functions of `re` do not accept it."""
    return cast(re.Pattern[AnyStr], _LazyPattern(source, flags))
