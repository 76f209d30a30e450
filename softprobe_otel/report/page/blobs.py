"""The payloads of a page. A delta stays a delta, so the page grows as the tape does."""

from __future__ import annotations

import codecs
from typing import Any

from softprobe_otel.tape.format import Payload
from softprobe_otel.tape.inspection import plain_bytes
from softprobe_otel.tape.tape import Tape

LARGEST_SHOWN = 2 << 20
_BINARY_SHOWN = 512


class Blobs:
    """A page's table of payloads, which data.js reads.

    Each is a string, or `{text
    base64, base?, steps?, cut?}`.
    """

    def __init__(self) -> None:
        self.table: list[Any] = []
        self._numbers: dict[Any, int] = {}

    def of_text(self, text: str) -> int:
        """Add a text once, and return its index in the table."""
        return self._numbers[text] if text in self._numbers else self._add(text, text)

    def of_payload(self, tape: Tape, payload: Payload | None, coding: str = "") -> int | None:
        """Add a payload once, and return its index in the table, or None for no payload."""
        if payload is None:
            return None
        if payload.text is not None and not coding:
            return self.of_text(payload.text)
        if payload.delta and not coding:
            return self._of_delta(tape, payload)
        key = (payload.payload_ref or payload.base64 or payload.text, coding)
        if key in self._numbers:
            return self._numbers[key]
        data = plain_bytes(tape, payload, coding, LARGEST_SHOWN)
        is_cut = len(data) > LARGEST_SHOWN
        try:
            blob: dict[str, Any] = {"text": codecs.getincrementaldecoder("utf-8")().decode(data, final=not is_cut)}
        except UnicodeDecodeError:
            is_binary = b"\0" in data[:_BINARY_SHOWN] or data.decode(errors="replace").count("\ufffd") * 8 > len(data)
            is_cut |= is_binary and len(data) > _BINARY_SHOWN
            blob = {"base64": data[:_BINARY_SHOWN] if is_binary else data}
        return self._add(key, blob | {"cut": True} if is_cut else blob)

    def _of_delta(self, tape: Tape, payload: Payload) -> int:
        chain = []
        while payload.delta and (payload.payload_ref,) not in self._numbers:
            header, fresh = tape.store.delta(payload)
            chain.append(((payload.payload_ref,), header.steps, fresh))
            payload = header.base
        number = self._numbers.get((payload.payload_ref,))
        if number is None:  # a base is needed whole
            data = tape.store.read(payload)
            number = self._numbers.get((payload.payload_ref, ""))
            if number is None or self.table[number].get("cut"):
                number = self._add((payload.payload_ref, ""), _as_blob(data))
            self._numbers[payload.payload_ref,] = number
        for key, steps, fresh in reversed(chain):
            number = self._add(key, _as_blob(fresh) | {"base": number, "steps": steps})
        return number

    def _add(self, key: Any, blob: Any) -> int:
        self._numbers[key] = len(self.table)
        self.table.append(blob)
        return len(self.table) - 1


def _as_blob(data: bytes) -> dict[str, Any]:
    try:
        return {"text": data.decode()}
    except UnicodeDecodeError:
        return {"base64": data}  # as msgspec encodes bytes
