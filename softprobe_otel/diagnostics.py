"""What is known about a miss, and how it reads."""

import json
from typing import Any, Literal

from msgspec import UNSET, Struct

from softprobe_otel._util.text import around_difference

Reason = Literal["never recorded", "already used", "differs", "out of order", "unfinished", "unsupported", "unused"]
_DIFFERENCES_SHOWN = 5
_EXCERPT_WIDTH = 120


class Difference(Struct):
    """One field in which a request differs from a recorded one. A value is UNSET on the side that lacks it."""

    field: str
    recorded: Any = UNSET
    actual: Any = UNSET

    @property
    def ignorable(self) -> bool:
        """Whether the field has a name that `ignore` accepts."""
        return ":" in self.field

    def excerpts(self) -> list[str]:
        """Return both values as text, shortened around their first difference."""
        values = self.recorded, self.actual
        texts = ["(absent)" if value is UNSET else json.dumps(value, ensure_ascii=False) for value in values]
        return around_difference(texts, _EXCERPT_WIDTH)


class NearEntry(Struct):
    """A recorded entry that resembles a missed call, and how it differs."""

    sequence: int
    operation: str
    call_site: str
    used: bool
    differences: list[Difference]


class MissDiagnostic(Struct, kw_only=True):
    """Why a call had no answer, the nearest entries, and the remedies. Nothing in it holds a credential."""

    category: str
    operation: str
    call_site: str
    canonical_request_digest: str
    canonical_request: Any
    reason: Reason
    detail: str = ""
    nearest: list[NearEntry] = []
    remedies: list[str] = []

    def headline(self) -> str:
        """Return the line that names the call."""
        return f"replay miss: {self.category} {self.operation}"

    def neutral_message(self) -> str:
        """Return a line that tells nothing of the tape, since a program may pass it on to a model."""
        return f"{self.headline()}: no answer is available for this call"

    def __str__(self) -> str:
        lines = [
            self.headline(),
            f"  called at {self.call_site}",
            f"  reason: {self.reason}" + (f": {self.detail}" if self.detail else ""),
        ]
        for near in self.nearest[:1]:
            used = ", already used" if near.used else ""
            lines.append(f"  nearest: entry {near.sequence}{used}, {near.operation}, from {near.call_site}")
            for difference in near.differences[:_DIFFERENCES_SHOWN]:
                recorded, actual = difference.excerpts()
                lines += [f"    {difference.field}", f"      recorded: {recorded}", f"      this run: {actual}"]
            if len(near.differences) > _DIFFERENCES_SHOWN:
                lines.append("    and more fields")
        if self.remedies:
            lines.append("  to mend it: " + ",\n    or ".join(self.remedies))
        return "\n".join(lines)


def unsupported(category: str, operation: str, call_site: str, *, detail: str, remedies: list[str]) -> MissDiagnostic:
    """Return the diagnostic for something that no tape could answer, and that therefore has no request."""
    return MissDiagnostic(
        category=category,
        operation=operation,
        call_site=call_site,
        canonical_request_digest="",
        canonical_request=None,
        reason="unsupported",
        detail=detail,
        remedies=remedies,
    )
