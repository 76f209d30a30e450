"""The plugin's section of pytest's summary."""

from softprobe_otel._util.text import inert

_HEADINGS = {
    "recorded": "tapes recorded",
    "unkept": "recordings not kept, because the test did not pass",
    "unused": "tapes with unused entries",
    "orphaned": "orphaned tapes, which no test uses",
    "allowed": "misses allowed by allow_misses",
    "live": "ran live",
    "unsupported": "not taped, and refused on replay",
    "unguarded": "replayed without the kernel's guards",
    "notes": "notes",
}
_LISTED = 20


class Summary:
    """The lines of the summary, by topic."""

    def __init__(self) -> None:
        self.lines: dict[str, list[str]] = {}  # plain data, which an xdist worker can send

    def add(self, topic: str, *lines: str) -> None:
        """Add lines under a topic."""
        self.lines.setdefault(topic, []).extend(lines)

    def text(self, *, everything: bool) -> list[str]:
        """Return the lines to print. Long lists are cut short, unless `everything` is asked for."""
        text = []
        for topic, heading in _HEADINGS.items():
            if lines := sorted(set(self.lines.get(topic, ()))):
                shown = lines if everything else lines[:_LISTED]
                text += [f"{heading} ({len(lines):,}):", *(f"  {inert(line)}" for line in shown)]
                if len(shown) < len(lines):
                    text.append(f"  and {len(lines) - len(shown):,} more; -v lists them all")
        return text
