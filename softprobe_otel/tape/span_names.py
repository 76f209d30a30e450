"""The span attributes that are ours. docs/opentelemetry.md describes them, and collector-config/ matches on some."""

from typing import Protocol

SCOPE = "softprobe_otel"

EPISODE_ID = "softprobe.episode.id"
EPISODE_MODE = "softprobe.episode.mode"

# On the episode's own span.
PAYLOADS = "softprobe.episode.payloads"  # SENT, or why none were
SENT = "sent"
RUN_LEVEL = "softprobe.episode.run_level"
ENTRIES = "softprobe.episode.entries"
UNTAPED = "softprobe.episode.untaped"
MISSES = "softprobe.episode.misses"
CALLS = "softprobe.episode.calls."  # followed by a category

# On a dependency's span.
CATEGORY = "softprobe.dependency.category"
OPERATION = "softprobe.dependency.operation"
CALL_SITE = "softprobe.dependency.call_site"
CAUSAL_PARENT = "softprobe.dependency.causal_parent"
DIGEST = "softprobe.dependency.digest"
PROVIDER = "softprobe.dependency.provider"
END = "softprobe.dependency.end"
MISS_REASON = "softprobe.miss.reason"

# On a span that carries one piece of an episode's tape.
PIECE_SPAN = "softprobe.payload"
PIECE_OFFSET = "softprobe.payload.offset"
PIECE_LENGTH = "softprobe.payload.length"
PIECE_TOTAL = "softprobe.payload.total"
PIECE_TEXT = "softprobe.payload.text"
PIECE_BASE64 = "softprobe.payload.base64"


class Dependency(Protocol):
    """A call, an entry or a miss."""

    @property
    def category(self) -> str:
        """The kind of call."""

    @property
    def operation(self) -> str:
        """The call's scrubbed name."""

    @property
    def call_site(self) -> str | None:
        """Where the program made it."""


def dependency_attributes(call: Dependency, digest: str, provider: str, episode_id: str, mode: str) -> dict[str, str]:
    """Return the attributes that identify a call, both on the span that is taped and on the one that is exported."""
    attributes = {
        EPISODE_ID: episode_id,
        EPISODE_MODE: mode,
        CATEGORY: str(call.category),
        OPERATION: call.operation,
        CALL_SITE: call.call_site or "",
        DIGEST: digest,
        PROVIDER: provider,
    }
    if parent := getattr(call, "causal_parent", None):  # a miss has none
        attributes[CAUSAL_PARENT] = parent
    return attributes
