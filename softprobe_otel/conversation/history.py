"""Separates what each request adds to its conversation from the history that it sends again."""

from __future__ import annotations

from typing import Any

import msgspec
from msgspec import Struct

from softprobe_otel.conversation.layout import RequestLayout, RequestLayouts
from softprobe_otel.conversation.messages import is_from_model
from softprobe_otel.tape.format import Entry, encode_sorted
from softprobe_otel.tape.tape import Tape

_ISSUED_SETTINGS = ("previous_response_id", "conversation")  # ids that the provider made


class RequestSettings(Struct, eq=False):
    """A request without its list of messages. Equal ones on a tape are one object."""

    request: Any
    mark: int

    @property
    def body(self) -> dict[str, Any]:
        """The request's JSON body, or an empty dict."""
        body = self.request.get("json") if isinstance(self.request, dict) else None
        return body if isinstance(body, dict) else {}


class Prompt(Struct):
    """What one request told the model, and how it follows from earlier requests."""

    settings: RequestSettings
    field: str  # where in the body the messages are
    count: int = 0
    history: int = 0  # equal for two prompts whose messages differ only in ids
    new: dict[int, Any] = {}  # by position; neither history nor the model's own last answer
    continues: int | None = None  # the entry whose conversation this goes on with
    # If it begins with all the messages of an earlier request: their `history`, and the messages after them.
    earlier: int | None = None
    later: dict[int, Any] = {}


class Prompts:
    """Reads the prompts of a tape's model calls, which must be given in order."""

    def __init__(self, tape: Tape) -> None:
        self._layouts = RequestLayouts(tape)
        self._settings: dict[bytes, RequestSettings] = {}
        self._ended: dict[int | tuple[int, ...], int] = {}  # a request's history, or last two marks: its entry
        self._seen: set[int] = set()

    def read(self, entry: Entry) -> Prompt:
        """Return the entry's prompt, placed in the conversation that it continues."""
        layout = self._layouts.of(entry)
        prompt = Prompt(self._settings_of(layout.settings), layout.field, len(layout.marks))
        if layout.marks:
            self._place(prompt, layout)
            prompt.history = layout.histories[-1]
            self._ended[prompt.history] = self._ended[tuple(layout.marks[-2:])] = entry.sequence
        return prompt

    def _settings_of(self, raw: bytes) -> RequestSettings:
        if (settings := self._settings.get(raw)) is None:
            settings = self._settings[raw] = RequestSettings(msgspec.json.decode(raw), 0)
            settings.body.update({name: "…" for name in _ISSUED_SETTINGS if settings.body.get(name)})
            settings.mark = hash(encode_sorted(settings.request))
        return settings

    def _place(self, prompt: Prompt, layout: RequestLayout) -> None:
        marks, messages, ended = layout.marks, layout.messages, self._ended
        start = whole = 0
        for length in range(len(marks) - 1, 0, -1):
            history = layout.histories[length - 1]
            # Failing the whole history, its end will do: agents trim and rewrite what is old.
            if not start and (found := ended.get(history) or ended.get(tuple(marks[max(length - 2, 0) : length]))):
                start, prompt.continues = length, found
            if history in ended:
                whole, prompt.earlier, prompt.later = length, history, dict(enumerate(messages[length:], length))
                break
        rewritten = [position for position in range(whole, start) if marks[position] not in self._seen]
        self._seen.update(marks[whole:])
        while 0 < start < len(marks) and type(messages[start]) is dict and is_from_model(messages[start]):
            start += 1
        prompt.new = {position: messages[position] for position in (*rewritten, *range(start, len(marks)))}
