"""Each model call of a tape, with its prompt and its reply read."""

from __future__ import annotations

from msgspec import Struct

from softprobe_otel.conversation.events import documents_in
from softprobe_otel.conversation.history import Prompt, Prompts
from softprobe_otel.conversation.replies import Reply, read_reply
from softprobe_otel.conversation.usage import LARGEST_READ, Usage, requested_model, usage_in
from softprobe_otel.tape.format import Entry
from softprobe_otel.tape.inspection import plain_bytes
from softprobe_otel.tape.tape import Tape


class Exchange(Struct):
    """One model call: its entry, its prompt, its reply and the tokens that it took."""

    entry: Entry
    prompt: Prompt
    reply: Reply
    usage: Usage

    @property
    def model(self) -> str | None:
        """The model that the request named, or else the one that the answer names."""
        return requested_model(self.entry.operation, self.prompt.settings.body) or self.usage.model

    @property
    def is_turn(self) -> bool:
        """Whether the reply has a message. Embeddings, token counts, evaluations and refusals have none."""
        return bool(self.reply.messages)


def read_exchanges(tape: Tape) -> dict[int, Exchange]:
    """Return a tape's model calls, by the sequence numbers of their entries."""
    prompts, exchanges = Prompts(tape), {}
    for entry in tape.entries:
        if entry.model_call:
            documents = documents_in(plain_bytes(tape, entry.response.body, entry.response.coding, LARGEST_READ))
            usage = usage_in(documents)
            exchanges[entry.sequence] = Exchange(entry, prompts.read(entry), read_reply(documents), usage)
    return exchanges
