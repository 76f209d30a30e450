"""The shapes on a tape, and how they are encoded. docs/tape-format.md describes them for readers of the file."""

from __future__ import annotations

import hashlib
import io
import zlib
from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Raw, Struct

SCHEMA_FAMILY = "softprobe.dependency-tape/v"
SCHEMA_VERSION = 1
SCHEMA = f"{SCHEMA_FAMILY}{SCHEMA_VERSION}"
KEY_VERSION = 1
INLINE_LIMIT = 4096
LARGEST_FILE = 1 << 30  # not counting the store
REF_PREFIX = "artifact:sha256:"
NOTHING = Raw()

Size = Annotated[int, Meta(ge=0, le=2**53)]
Microseconds = Annotated[int, Meta(ge=-(2**53), le=2**53)]
# Not a tuple: msgspec 0.23 crashes the garbage collector on a union of a tuple and a constrained int.
Pair = Annotated[list[Size], Meta(min_length=2, max_length=2)]
End = Literal["complete", "closed", "cancelled", "interrupted", "untapeable"]

_LINES_AT_ONCE = 256

encode_sorted = msgspec.json.Encoder(order="deterministic").encode
encode_head = msgspec.json.Encoder(order="sorted").encode  # a struct's fields too, as a reformatted tape is re-encoded

FILE_FACT = "fs."  # starts the runtime_type of what the files instrumentor found on the disk
OWN_WRITES = FILE_FACT + "written"  # an entry with files that the program itself wrote; no replay uses it
READINGS_TYPE = "readings"  # the runtime_type of an entry that holds clock readings or random draws
MISSED = "ReplayMissError"  # the runtime_type of a call that a replay had no answer for, on its `out` tape


class Category(StrEnum):
    """The kind of dependency that an entry records."""

    TOOL_CALL = "TOOL_CALL"
    MCP_CALL = "MCP_CALL"
    HTTP_CLIENT = "HTTP_CLIENT"
    FILESYSTEM = "FILESYSTEM"
    CHILD_PROCESS = "CHILD_PROCESS"
    CLOCK = "CLOCK"
    RANDOM = "RANDOM"
    USER_TURN = "USER_TURN"
    EVALUATION = "EVALUATION"


READINGS = frozenset({Category.CLOCK, Category.RANDOM})  # many values to an entry, and none of them a call


# A field that this release does not know might change what an answer means, so it is refused and not skipped.
class Shape(Struct, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """The base of every JSON object on a tape."""


class Payload(Shape):
    """Bytes: inline as `text` or `base64`, or in the store under `payload_ref`."""

    text: str | None = None
    base64: bytes | None = None
    payload_ref: Annotated[str, Meta(pattern=rf"^{REF_PREFIX}[0-9a-f]{{64}}\Z")] | None = None
    size: Size = 0
    delta: bool = False


class Request(Shape):
    """What the program asked, in canonical form."""

    canonical_digest: str
    canonical: Raw = NOTHING
    stored: Payload | None = None  # in place of `canonical`, when that is large
    body: Payload | None = None  # bytes that `canonical` names only by their digest


class Response(Shape):
    """What the program got back."""

    runtime_type: str
    head: Raw = NOTHING
    body: Payload | None = None
    coding: str = ""  # how `body` is compressed
    decoded: str | None = None  # a small compressed body in plain text, for people; replay never reads it
    chunks: list[Size | Pair] | None = None  # sizes, or [size, times repeated]
    attachments: dict[str, Payload] | None = None
    error: Payload | None = None
    end: End = "complete"
    redacted: bool = False

    def facts(self) -> dict[str, Any]:
        """Return the head as a dict."""
        head = msgspec.json.decode(self.head) if self.head else None
        return head if isinstance(head, dict) else {}


class Entry(Shape, kw_only=True):
    """One call and its answer."""

    sequence: int = 0
    category: Category
    operation: str
    call_site: str
    causal_parent: str | None
    read_only: bool = False
    model_call: bool = False
    under_other_writes: bool = False  # a replay served this answer, though it was recorded after other writes
    other_values: list[str] | None = None  # the ignored fields in which that replay's request was not the recorded one
    edits: dict[str, str] | None = (
        None  # of a command: the files that the program has changed since the last, by digest
    )
    request: Request
    response: Response
    start_us: Microseconds = 0
    duration_us: Microseconds = 0
    strand: str = ""  # the task, thread or job that made the call; the first of a process has no name
    timeline_us: list[Microseconds] | None = None  # its start, then the steps to each part's arrival and to its end
    check: str = ""

    @property
    def index(self) -> int:
        """The entry's place in `Tape.entries`."""
        return self.sequence - 1

    def payloads(self) -> Iterator[Payload]:
        """Yield every payload of the request and the response."""
        request, response = self.request, self.response
        yield from filter(None, (request.stored, request.body, response.body, response.error))
        if response.attachments:
            yield from response.attachments.values()


class Setup(Shape):
    """What a replay must know about the recording, apart from its calls."""

    episode_id: str = ""
    started_us: Microseconds = 0  # since 1970; the entries' `start_us` count from here
    input: Any = None
    ignore: list[str] = []
    redact: list[str] = []
    ordinary: list[str] = []
    redaction_rules: int = 0  # the version of the rules that found its secrets
    replaced: list[str] = []  # the names of the secrets that it has placeholders for
    folders: dict[str, str] = {}  # stand-in: the path that it stood for
    later_folders: list[dict[str, str]] = []  # the same for each replay that added live answers
    environment: dict[str, str] = {}  # secret variable: its placeholder
    credentials: dict[str, list[str]] = {}  # place in a request: the placeholders sent there
    places: dict[str, str] = {}  # the same for the stand-ins in files' names
    files_left: dict[str, str] = {}  # a file that the run wrote: "made", "changed", or up to 0.2.0 its last digest
    workspaces: dict[str, str] = {}  # root: the digest of its seed
    seed_files: dict[str, dict[str, str]] = {}  # a seed's digest: its files, each with a short digest
    seed_extras: dict[str, dict[str, str]] = {}  # the same for those that git ignores and the program read
    started_in_workspace: bool = False
    workspace_edits: str = ""  # a digest of how that workspace differed from its seed at the start
    variables: list[str] = []  # a short hash of the name of each variable that commands could inherit
    http_only: bool = False  # made from a cassette, which says nothing of files, so a replay reads the disk
    writes_anywhere: bool = (
        False  # the program ran episodes or test tools of its own, so the kernel must not confine it
    )
    stored_functions: bool = False  # file calls were taped even through functions stored before the episode
    files_version: int = 0  # from 1, the user's cache, `py_compile` and the program's own writes are taped
    has_order: bool = False  # timers were taped, and trio's tasks and greenlets had strands
    tracebacks: dict[str, list[list[Any]]] = {}  # the frames of those that the program formatted
    final_totals: dict[str, list[int]] = {}  # of the objects that tools changed while other threads ran
    failed: bool = False
    key_version: int = 0  # which rules its requests were described by; a replay uses the same
    certificates: dict[str, list[str]] = {}  # a TLS file that was loaded: the client certificates that it held

    def absorb(self, more: Setup) -> None:
        """Add what a process learnt while it was recording."""
        self.environment.update(more.environment)
        self.replaced = sorted({*self.replaced, *more.replaced}) if more.replaced else self.replaced
        self.folders = self.folders or more.folders
        self.later_folders += [folders for folders in more.later_folders if folders not in self.later_folders]
        self.places = self.places or more.places
        self.files_left.update(more.files_left)
        self.workspaces.update(more.workspaces)
        self.tracebacks.update(more.tracebacks)
        self.final_totals.update(more.final_totals)
        self.started_in_workspace |= more.started_in_workspace
        self.workspace_edits = self.workspace_edits or more.workspace_edits
        self.variables = self.variables or more.variables
        self.files_version = max(self.files_version, more.files_version)
        self.seed_files.update(more.seed_files)
        for digest, extras in more.seed_extras.items():
            self.seed_extras.setdefault(digest, {}).update(extras)
        self.stored_functions |= more.stored_functions
        self.http_only |= more.http_only
        self.writes_anywhere |= more.writes_anywhere
        self.input = more.input if self.input is None else self.input
        self.key_version = max(self.key_version, more.key_version)
        for path, holders in more.certificates.items():
            self.certificates[path] = sorted({*self.certificates.get(path, ()), *holders})
        for slot, placeholders in more.credentials.items():
            self.credentials[slot] = sorted({*self.credentials.get(slot, ()), *placeholders})


class SetupLine(Shape, kw_only=True):
    """A journal line that adds to the tape's setup. The first also names the schema."""

    journal: str = ""
    setup: Setup
    lines: int = 0  # how many follow the first, once the journal has been copied out as a `.partial` file
    check: str = ""


def digest_of(data: bytes | memoryview) -> str:
    """Return the SHA-256 of the data, as `sha256:HEX`."""
    return "sha256:" + hashlib.sha256(data).hexdigest()


def journal_line(record: Entry | SetupLine, after: int = 0) -> bytes:
    """Encode a record that has no sequence or check yet, and add the check. At least `after` lines precede it."""
    line = encode_sorted(record)
    if after:
        return b'%b,"check":"%08x","sequence":%d}\n' % (line[:-1], zlib.crc32(line), after)
    return b'%b,"check":"%08x"}\n' % (line[:-1], zlib.crc32(line))


def with_line_count(journal: bytes) -> bytes:
    """Return a copy of a journal whose first line says how many follow, so that the loss of any is noticed."""
    first, _, rest = journal.partition(b"\n")
    try:
        start = msgspec.json.decode(first, type=SetupLine)
    except ValueError:  # the reader will say what is wrong with it
        return journal
    return journal_line(msgspec.structs.replace(start, lines=rest.count(b"\n"), check="")) + rest


def check_of(entry: Entry) -> str:
    """Return the CRC-32 of the entry without its `sequence` and `check`."""
    return f"{zlib.crc32(encode_sorted(msgspec.structs.replace(entry, sequence=0, check=''))):08x}"


def sealed_content(setup: Setup, entries: Sequence[Entry]) -> bytes:
    """Encode the part of a sealed tape that its digest covers. It grows in place, to spare a large copy."""
    content = io.BytesIO()
    content.write(b'{"schema":"%b","setup":%b,"entries":[\n' % (SCHEMA.encode(), encode_sorted(setup)))
    for start in range(0, len(entries), _LINES_AT_ONCE):
        content.write(b",\n" if start else b"")
        content.write(b",\n".join(map(encode_sorted, entries[start : start + _LINES_AT_ONCE])))
    content.write(b"\n")
    return content.getvalue()


def sealed_trailer(count: int, digest: str) -> bytes:
    """Encode the last line of a sealed tape."""
    return b'],"count":%d,"digest":%b}\n' % (count, encode_sorted(digest))


def is_call(entry: Entry) -> bool:
    """Return whether the entry counts as a call, which readings and copies of the program's own writes do not."""
    return not holds_readings(entry) and entry.response.runtime_type != OWN_WRITES


def holds_readings(entry: Entry) -> bool:
    """Return whether the entry holds clock readings or random draws, and so is no call."""
    return entry.category in READINGS and entry.response.runtime_type == READINGS_TYPE
