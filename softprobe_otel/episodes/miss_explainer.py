"""Says why a call has no answer."""

from __future__ import annotations

from collections.abc import Iterable

import msgspec

from softprobe_otel.diagnostics import MissDiagnostic
from softprobe_otel.episodes.calls import Call
from softprobe_otel.episodes.canonicaliser import Canonicaliser
from softprobe_otel.episodes.entry_picker import EntryPicker
from softprobe_otel.episodes.misses import RECORD_AGAIN, explain, live_remedy
from softprobe_otel.errors import TapeError
from softprobe_otel.redaction import outgoing
from softprobe_otel.shared_state.run_state import SharedRunState
from softprobe_otel.tape.tape import Tape


class MissExplainer:
    """Builds the diagnostics of one episode's misses."""

    def __init__(
        self, tape: Tape, canonicaliser: Canonicaliser, picker: EntryPicker, run_state: SharedRunState
    ) -> None:
        self._tape, self._canonicaliser, self._picker, self._run_state = tape, canonicaliser, picker, run_state

    def unexplained(self, call: Call, canonical: bytes) -> MissDiagnostic:
        """Return a diagnostic that names the call, and compares it with nothing."""
        return MissDiagnostic(
            category=call.category.value,
            operation=call.operation,
            call_site=call.call_site or "",
            canonical_request_digest=self._canonicaliser.keys.digest(canonical),
            canonical_request=msgspec.json.decode(canonical),
            reason="never recorded",
            remedies=[RECORD_AGAIN, *live_remedy(call.category, call.operation, call.model_call)],
        )

    def explained(self, call: Call, canonical: bytes) -> MissDiagnostic:
        """Return a diagnostic with the reason, the nearest entries and the remedies."""
        miss, equal = self.unexplained(call, canonical), self._picker.recorded(call, canonical)
        try:
            return explain(miss, canonical, equal, self._tape, self._run_state.used(), self._canonicaliser.keys)
        except (TapeError, ValueError, RecursionError, OSError):  # nothing may keep the miss from being reported
            return miss

    def for_missing_credentials(self, call: Call, placeholders: Iterable[str]) -> MissDiagnostic | None:
        """Return the diagnostic of a real call that would send these placeholders, or None if there are none."""
        if not (missing := outgoing.what_is_missing(placeholders)):
            return None
        miss = self.unexplained(call, b"{}")
        miss.reason, (miss.detail, miss.remedies) = "unsupported", missing
        return miss
