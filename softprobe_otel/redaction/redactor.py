"""What the rest of the package, and instrumentors, use to keep credentials off a tape."""

from __future__ import annotations

from softprobe_otel.redaction.known import SecretSink
from softprobe_otel.redaction.older_tapes import RULES_VERSION, OlderTape
from softprobe_otel.redaction.scrubber import Scrubber
from softprobe_otel.redaction.secrets import Secrets
from softprobe_otel.tape.fields import Fields
from softprobe_otel.tape.tape import Tape


class Redactor:
    """Gives one process's credentials their placeholders.

    The gate scrubs every call and answer by itself. An instrumentor needs this only for a credential that neither its
    name nor its form gives away. `replayed` is empty unless the run is a replay; `sink` is given while taping.
    """

    def __init__(self, redact: Fields, ordinary: Fields, replayed: Tape, sink: SecretSink | None = None) -> None:
        recorded = replayed.setup
        # A tape's own `ordinary` covers only what it holds, so it cannot put this run's keys on an `out` tape.
        is_older = recorded.redaction_rules != RULES_VERSION or recorded.ordinary or ordinary
        older = OlderTape(replayed) if is_older and replayed.entries else None
        self.secrets = Secrets(redact, recorded, sink, ordinary=ordinary, older=older)
        self.scrubber = Scrubber(self.secrets)

    def for_request_credential(self, scope: str, name: str, value: str) -> str:
        """Return the placeholder for a credential that the program sends to `scope`, such as a host, as `name`."""
        return self.secrets.for_request_credential(scope, name, value)

    def for_response_credential(self, name: str, value: str) -> str:
        """Return the placeholder for a credential that an answer hands to the program."""
        return self.secrets.for_response_credential(name, value)

    def mask_here(self, value: str) -> str:
        """Return a placeholder for a value that may be a credential. Its other occurrences are left alone."""
        return self.secrets.mask_here(value)

    def scrub_text(self, text: str) -> str:
        """Return `text` with placeholders for the credentials that are known, or that have a telling name or form."""
        return self.scrubber.scrub_text(text)
