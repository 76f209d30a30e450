"""What one episode knows about its logins: when its requests were signed, and which values their answers echo."""

from __future__ import annotations

from softprobe_otel._util.clock import wall_ns
from softprobe_otel.episodes.episode import Episode
from softprobe_otel.http.oauth import LoginNonces
from softprobe_otel.redaction import stand_ins

_SKEW_S = 120


class Logins:
    """Get it with `episode.state(Logins)`."""

    def __init__(self, episode: Episode) -> None:
        self._known = episode.redactor.secrets.known
        self.nonces = LoginNonces(episode.redactor.secrets)
        self.imported_at = 0.0  # while a cassette is imported: when the current request was made
        self._recorded = (0.0, 0.0)
        if episode.mode == "replay":
            length_us = max((entry.start_us + entry.duration_us for entry in episode.tape.entries), default=0)
            started = episode.tape.setup.started_us / 1e6
            self._recorded = started, started + length_us / 1e6

    def is_now(self, seconds: float, ahead: float = 0) -> bool:
        """Return whether a time is the present or up to `ahead` seconds later, by the real clock or the recording's."""
        now = self.imported_at or wall_ns() / 1e9
        spans = (now, now), self._recorded
        return any(first - _SKEW_S <= seconds <= last + ahead + _SKEW_S for first, last in spans)

    def in_answer(self, data: bytes) -> bytes:
        """Return a recorded header or body with working stand-ins, and with this run's `state` and `nonce`."""
        return self.nonces.in_answer(stand_ins.expand(self._known, data))
