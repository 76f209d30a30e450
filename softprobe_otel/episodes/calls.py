"""What an instrumentor hands to the gate: a call, and later its answer."""

from collections.abc import Callable, Iterable
from typing import Any

from msgspec import Struct

from softprobe_otel.tape.format import Category, End
from softprobe_otel.tape.spool import Spool


class Call(Struct, gc=False):
    """A request to a dependency, in terms that do not depend on the library that made it."""

    category: Category
    operation: str
    request: dict[str, Any]  # all that can change the answer, as plain JSON values
    call_site: str | None = None  # by default, the nearest frame of the application
    causal_parent: str | None = None
    read_only: bool = False
    model_call: bool = False
    scope: str = ""  # who receives the credentials in `request`; by default, the operation
    body: Spool | None = None  # scrubbed bytes that `request` names only by their digest
    telemetry: bool = False  # a well-known upload, which is muted by default
    edits: dict[str, str] | None = None  # the gate fills this in for a command
    needs_answer: bool = (
        False  # it has no empty answer, as a handshake has none, so a `mute` rule leaves it on the tape
    )
    waits_for_turn: bool = False  # the instrumentor calls `Served.wait_for_turn` or its kin; otherwise `open` does
    strand: str | None = None  # by default, that of the thread or task that asks the gate
    piecewise: bool = False  # the instrumentor hands its entry out in pieces, and itself records those that are taken
    alternatives: Callable[[], Iterable[dict[str, Any]]] | None = None  # other forms that `request` may be taped in


class Answer(Struct, gc=False):
    """The outcome of a call that ran for real. Every part is scrubbed of credentials on its way to the tape."""

    runtime_type: str
    body: bytes | Spool | None = None  # a spool's chunk sizes are kept
    head: dict[str, Any] | None = None  # small JSON; the order of its keys is not kept
    coding: str = ""
    attachments: dict[str, bytes | Spool] | None = None
    error: bytes | None = None
    end: End = "complete"


def end_for(error: BaseException) -> End:
    """How a call ended that raised. What was not the callee's own doing is not raised again on replay."""
    if isinstance(error, Exception | SystemExit):
        return "complete"
    if isinstance(error, GeneratorExit):
        return "closed"
    return "interrupted" if isinstance(error, KeyboardInterrupt) else "cancelled"
