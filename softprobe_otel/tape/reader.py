"""Reads a sealed tape or a journal, and refuses anything that is not exactly what was recorded."""

import codecs
import contextlib
import re
import stat
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path
from typing import IO

import msgspec
from msgspec import Raw

from softprobe_otel._util.real_os import open_file, os
from softprobe_otel.errors import TapeError
from softprobe_otel.tape.files import finished_path, partial_path, store_path
from softprobe_otel.tape.format import (
    LARGEST_FILE,
    SCHEMA,
    SCHEMA_FAMILY,
    SCHEMA_VERSION,
    Entry,
    Setup,
    SetupLine,
    Shape,
    check_of,
    digest_of,
    encode_sorted,
    journal_line,
    sealed_content,
    sealed_trailer,
)
from softprobe_otel.tape.store import FolderStore
from softprobe_otel.tape.tape import Tape
from softprobe_otel.tape.work_folder import unfinished_recording

JOURNAL_START = b'{"journal":'
SETUP_LINE_START = b'{"setup":'

_VERSION = re.compile(rb'"(?:schema|journal)"\s*:\s*"' + re.escape(SCHEMA_FAMILY.encode()) + rb'(\d{1,9})"')
_CONFLICT = re.compile(rb"^<{7} ", re.MULTILINE)
_RECORD_START = re.compile(rb'\{"(?:category|setup)":')
_RECORD_END = re.compile(rb',"check":"[0-9a-f]{8}"(,"sequence":\d+)?}')
_CHANGED = "it was changed after it was recorded"
_IF_MEANT = "; if the edit was meant, run `softprobe-otel seal` on it"
_MOST_TORN = 1000  # places in one line at which a whole record is looked for
_MALFORMED = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


_decode_entry = msgspec.json.Decoder(Entry).decode
_decode_setup = msgspec.json.Decoder(SetupLine).decode


class _Sealed(Shape):
    schema: str
    setup: Setup
    entries: list[Entry]
    count: int
    digest: str


class _Head(msgspec.Struct):
    setup: Setup


def load_tape(path: str | os.PathLike[str]) -> Tape:
    """Read a tape or a `.partial` file, and check it and all its payloads. Raises TapeError."""
    tape = read_tape(Path(path))
    tape.payload_names(verify=True)
    return tape


def read_tape(path: Path, *, trusted: bool = False) -> Tape:
    """Read a tape without checking its payloads yet. `NAME.partial` also names a recording that is in progress."""
    tape = read_tape_file(
        unfinished_recording(path) if path == partial_path(finished_path(path)) else path, trusted=trusted
    )
    tape.path = path
    return tape


def read_tape_file(path: Path, *, trusted: bool = False) -> Tape:
    """Read exactly this file. A `trusted` one, such as this run's journal, is taken as it stands."""
    data = _read_file(path)
    refuse_foreign(path, data)
    is_journal = data.startswith(JOURNAL_START)
    setup, entries = _parse_journal(path, data, trusted) if is_journal else _parse_sealed(path, data, trusted)
    tape = Tape(setup, entries, FolderStore(store_path(Path(os.path.realpath(path)))), path)
    tape.sealed = not is_journal
    return tape


def peek_setup(path: Path) -> Setup:
    """Return a sealed tape's setup, unchecked and without reading its entries; an empty one on any error."""
    try:
        with _open(path) as file:
            return msgspec.json.decode(file.readline() + b"]}", type=_Head).setup
    except (OSError, TapeError, *_MALFORMED):
        pass
    try:  # an editor may have reformatted it
        return read_tape(path).setup
    except TapeError:
        return Setup()


def _open(path: Path) -> IO[bytes]:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):  # a pipe would never end, nor would a link to /dev/zero
        raise TapeError(f"{path} cannot be read: it is not a plain file")
    if status.st_size > LARGEST_FILE:
        raise TapeError(f"{path} is refused: a tape's own file holds at most {LARGEST_FILE >> 30} GiB")
    return open_file(path)


def contents_of(path: Path) -> bytes:
    """Return the bytes of a tape's own file. Raises TapeError unless it is a plain file within the size limit."""
    with _open(path) as file:
        return file.read()


def _read_file(path: Path) -> bytes:
    try:
        data = contents_of(path).removeprefix(codecs.BOM_UTF8)
    except FileNotFoundError:
        is_unfinished = path == finished_path(path) and os.path.exists(unfinished_recording(path))
        remedy = f"an unfinished recording is in {partial_path(path)}" if is_unfinished else "record it first"
        raise TapeError(f"{path} does not exist; {remedy}") from None
    except OSError as error:
        raise TapeError(f"{path} cannot be read: {error.strerror}") from None
    if not data or data.isspace():
        raise TapeError(f"{path} is empty; record it again")
    return data


def refuse_foreign(path: Path, data: bytes) -> None:
    """Raise unless `data` claims to be a tape that this release can read."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise TapeError(f"{path} is saved as UTF-16; a tape is UTF-8")
    if data.startswith(b"version https://git-lfs"):
        raise TapeError(f"{path} is a Git LFS pointer, not the tape itself; run `git lfs pull`")
    claim = _VERSION.search(data)
    if claim is None:
        raise TapeError(f"{path} is not a softprobe-otel tape: it does not name the schema {SCHEMA}")
    if int(claim[1]) > SCHEMA_VERSION:
        raise TapeError(
            f"{path} has format v{int(claim[1])}, which is newer than this release reads (v{SCHEMA_VERSION}); "
            "upgrade softprobe-otel"
        )


def _damaged(path: Path, cause: str, entry: int | None = None, more: str = "") -> TapeError:
    where = f" at entry {entry}" if entry else ""
    return TapeError(f"{path} is damaged{where}: {cause}. Restore it, or record it again{more}")


def _parse_sealed(path: Path, data: bytes, trusted: bool) -> tuple[Setup, list[Entry]]:
    try:
        sealed = msgspec.json.decode(data, type=_Sealed)
        trailer = sealed_trailer(len(sealed.entries), sealed.digest)
        if trusted:
            for entry in sealed.entries:
                _is_whole(entry)  # which re-encodes it canonically
        elif not data.endswith(trailer) or digest_of(memoryview(data)[: -len(trailer)]) != sealed.digest:
            _check_reformatted(path, sealed)
    except _MALFORMED as error:
        raise _explain_malformed(path, data, error) from None
    return sealed.setup, sealed.entries


def _check_reformatted(path: Path, sealed: _Sealed) -> None:
    """Accept a file that an editor or git has only reformatted; otherwise find what changed."""
    for position, entry in enumerate(sealed.entries, 1):
        if entry.sequence != position:
            cause = f"entry {entry.sequence} stands in its place, so lines were lost or moved"
            raise _damaged(path, cause, position, _IF_MEANT)
        if not _is_whole(entry):
            raise _damaged(path, _CHANGED, position, _IF_MEANT)
    if sealed.count != len(sealed.entries):
        raise _damaged(path, f"it should have {sealed.count} entries", len(sealed.entries) + 1, _IF_MEANT)
    if sealed.schema != SCHEMA or digest_of(sealed_content(sealed.setup, sealed.entries)) != sealed.digest:
        cause = "its digest does not match, so its first or last line was changed or entries were moved"
        raise _damaged(path, cause, None, _IF_MEANT)


def _reencode(raw: Raw) -> Raw:
    return Raw(encode_sorted(msgspec.json.decode(raw))) if raw else raw


def _explain_malformed(path: Path, data: bytes, error: Exception) -> TapeError:
    if conflict := _CONFLICT.search(data):
        return _damaged(path, "it holds a merge conflict", _entry_at(data, conflict.start()) + 1)
    if isinstance(error, RecursionError):
        return _damaged(path, "it is nested too deeply")
    if "truncated" in str(error):
        return _damaged(path, "it is cut short", _entry_at(data, len(data)))
    if index := re.search(r"\$\.entries\[(\d+)]", str(error)):
        return _damaged(path, str(error), int(index[1]) + 1)
    offset = re.search(r"\(byte (\d+)\)", str(error))
    return _damaged(path, str(error), _entry_at(data, int(offset[1])) if offset else None)


def _entry_at(data: bytes, offset: int) -> int:
    return data.count(b'"sequence":', 0, offset)


def _parse_journal(path: Path, data: bytes, trusted: bool) -> tuple[Setup, list[Entry]]:
    # What follows the last line break is a write that a crash cut short; the program never saw that call end.
    lines = data.split(b"\n")[:-1]
    entries: list[Entry] = []
    if not lines:
        raise _damaged(path, "it is cut short")
    try:
        first = _decode_setup(lines[0])
        setup = first.setup
        if not (trusted or _is_whole(first)):
            raise _damaged(path, "its first line was changed")
        for before, record in enumerate(_records(lines[1:]), 1):
            if not (trusted or _is_whole(record)):
                raise _damaged(path, _CHANGED, len(entries) + 1, _IF_MEANT)
            if isinstance(record, Entry):
                if not trusted and record.sequence > before:
                    raise _damaged(path, "lines before it were lost or moved", len(entries) + 1, _IF_MEANT)
                entries.append(record)
            else:
                setup.absorb(record.setup)
        if not trusted and first.lines not in (0, len(lines) - 1):
            raise _damaged(path, f"it should have {first.lines + 1} lines, and has {len(lines)}", None, _IF_MEANT)
    except _MALFORMED as error:
        if _CONFLICT.search(data):
            raise _damaged(path, "it holds a merge conflict", len(entries) + 1) from None
        raise _damaged(path, str(error), len(entries) + 1) from None
    entries.sort(key=attrgetter("start_us"))
    for position, entry in enumerate(entries, 1):
        entry.sequence = position
    return setup, entries


def _records(lines: list[bytes]) -> Iterator[Entry | SetupLine]:
    for line in lines:
        try:
            yield _decode_entry(line)
        except _MALFORMED:
            yield from _other_records(line)


def _other_records(line: bytes) -> list[Entry | SetupLine]:
    try:
        return [read_record(line)]
    except _MALFORMED:
        if not (records := _around_torn_write(line)):
            raise
        return records


def read_record(line: bytes) -> Entry | SetupLine:
    """Decode one line of a journal."""
    return _decode_setup(line) if line.startswith(SETUP_LINE_START) else _decode_entry(line)


def _around_torn_write(line: bytes) -> list[Entry | SetupLine]:
    """Return the whole records in a line where one write was cut short and the next ran on from there."""
    starts = [found.start() for found in _RECORD_START.finditer(line, 1)]
    for start in reversed(starts[-_MOST_TORN:]):
        with contextlib.suppress(*_MALFORMED):
            if line.startswith(b"{") and _is_whole(record := read_record(line[start:])):
                # What has come to its end is not dropped: it lacks only its line break, or else is damaged.
                return [read_record(line[:start]), record] if _RECORD_END.search(line, 0, start) else [record]
    return []


def _is_whole(record: Entry | SetupLine) -> bool:
    """Return whether the record's check matches. An entry that fails is re-encoded canonically and tried again."""
    if isinstance(record, Entry):
        if check_of(record) == record.check:
            return True
        record.request.canonical = _reencode(record.request.canonical)
        record.response.head = _reencode(record.response.head)
        return check_of(record) == record.check
    return journal_line(msgspec.structs.replace(record, check="")).endswith(b'"%b"}\n' % record.check.encode())
