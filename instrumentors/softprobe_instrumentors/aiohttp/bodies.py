"""Request bodies that aiohttp writes piece by piece: files, forms and generators."""

from __future__ import annotations

from typing import Any

from softprobe_otel.http import HttpRecording, as_bytes
from softprobe_otel.instrumentor import Spool


class Collector:
    """A writer that only keeps what a payload writes."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool

    async def write(self, chunk: Any, **_: object) -> None:
        """Keep a chunk."""
        self._spool.append(as_bytes(chunk))

    async def drain(self) -> None:
        """Return at once, since nothing is buffered."""


class Spooled:
    """A payload that writes what was collected."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool

    async def write_with_length(self, writer: Any, length: int | None) -> None:
        """Write the collected body."""
        for block in self._spool.blocks():
            await writer.write(block)


class Watcher:
    """Records a payload as it is written. It acts as the payload's writer, and as the writer's payload."""

    def __init__(self, payload: Any, recording: HttpRecording) -> None:
        self._payload = payload
        self._recording = recording

    async def write_with_length(self, writer: Any, length: int | None) -> None:
        """Have the payload write itself through this object."""
        self._writer = writer
        await self._payload.write_with_length(self, length)
        self._recording.sent_all()

    async def write(self, chunk: Any, **options: object) -> None:
        """Record a chunk, and pass it to the real writer."""
        self._recording.sent(chunk)
        await self._writer.write(chunk, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._writer, name)
