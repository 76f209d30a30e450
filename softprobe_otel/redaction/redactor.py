"""What the rest of the package, and instrumentors, use to keep credentials off a tape."""

from __future__ import annotations

from softprobe_otel.redaction.known import SecretSink
from softprobe_otel.redaction.scrubber import Scrubber
from softprobe_otel.redaction.secrets import Secrets
from softprobe_otel.tape.fields import Fields
from softprobe_otel.tape.format import Setup


class Redactor:
    """Gives one process's credentials their placeholders.

    The gate scrubs every call and answer by itself. An instrumentor needs this only for a credential that neither its
    name nor its form gives away. `recorded` is the setup of the tape being replayed; `sink` is given while taping.
    """

    def __init__(self, redact: Fields, recorded: Setup, sink: SecretSink | None = None) -> None:
        self.secrets = Secrets(redact, recorded, sink)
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
