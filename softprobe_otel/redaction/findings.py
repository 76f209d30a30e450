"""What the search reports about a value that may be a credential."""

import enum
from typing import NamedTuple


class Clue(enum.Enum):
    """What drew attention to a value."""

    FIELD = enum.auto()  # it is the whole of a JSON field with a credential's name
    LABEL = enum.auto()  # it follows such a name in any text, or lies in a secret manager's answer
    BASE64 = enum.auto()  # as LABEL, where the format says that the value is in base64
    FORM = enum.auto()  # its own form
    DECODED = enum.auto()  # any of these, in text that had to be decoded first; so it has no span


class Finding(NamedTuple):
    """A value and where it lies. One that is not `credible` counts only if it is known to be a secret already."""

    start: int
    end: int
    name: str  # the label, or the format's name
    value: str  # with its escapes undone
    clue: Clue
    credible: bool = True
