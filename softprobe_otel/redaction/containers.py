"""Binary formats that hide their contents or guard them with a checksum, and so are unpacked and packed again."""

import base64
import contextlib
import io
import re
import struct
import zlib
from collections.abc import Callable, Iterator
from importlib import import_module

from softprobe_otel.redaction.replacements import Edit, Finder, apply_edits, without_overlaps
from softprobe_otel.redaction.streams import shared_out

LARGEST = 64 << 20  # packed or unpacked; a container is held in memory

_ZIP_MAGIC = b"PK\x03\x04"
_MODULES = {b"BZh": "bz2", b"\xfd7zXZ\0": "lzma", b"\x28\xb5\x2f\xfd": "zstandard"}  # each has `open` and `compress`
ARCHIVE_MAGIC = (_ZIP_MAGIC, *_MODULES)
UNREAD_MAGIC = (b"7z\xbc\xaf\x27\x1c", b"Rar!\x1a\x07", b"\x04\x22\x4d\x18")
_DEFLATED_STREAM = re.compile(rb"stream\r?\n(?=x[\x01\x5e\x9c\xda])")
_PRELUDE = struct.Struct("!III")  # an AWS frame's length, its headers' length, and the checksum of those two
_WRAPPED = re.compile(rb'(\{"bytes": ?")([\w+/]+=*)(".*)', re.DOTALL)


def rewrite_archive(data: bytes, rewrite: Callable[[bytes], bytes]) -> bytes | None:
    """Return an archive with each member rewritten, or None if it cannot be opened."""
    if data.startswith(_ZIP_MAGIC):
        return _rewrite_zip(data, rewrite)
    try:
        module = import_module(next(name for magic, name in _MODULES.items() if data.startswith(magic)))
        with module.open(io.BytesIO(data)) as file:
            content = file.read(LARGEST + 1)
    except Exception:  # each format has errors of its own
        return None
    if len(content) > LARGEST:
        return None
    return data if (rewritten := rewrite(content)) == content else module.compress(rewritten)


def _rewrite_zip(data: bytes, rewrite: Callable[[bytes], bytes]) -> bytes | None:
    import zipfile

    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(member.file_size for member in archive.infolist()) > LARGEST:
                return None
            members = [(member, archive.read(member)) for member in archive.infolist()]
    except Exception:  # each compression method has errors of its own
        return None
    contents = [rewrite(content) for _, content in members]
    if contents == [content for _, content in members]:
        return data
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for (member, _), content in zip(members, contents, strict=True):
            archive.writestr(member, content)
    return packed.getvalue()


def is_package(data: bytes) -> bool:
    """Return whether an archive is a Python wheel or a Java archive."""
    return data.startswith(_ZIP_MAGIC) and (b".dist-info/RECORD" in data or b"META-INF/MANIFEST.MF" in data)


def in_pdf_streams(data: bytes, find: Finder) -> list[Edit]:
    """Return the edits that blank secrets in a PDF's compressed streams. Lengths stay, as the file counts its bytes."""
    edits, room = [], LARGEST
    for stream in _DEFLATED_STREAM.finditer(data):
        start, inflater = stream.end(), zlib.decompressobj()
        end = data.find(b"endstream", start)
        if end < 0 or room <= 0:
            break
        with contextlib.suppress(zlib.error):
            text = inflater.decompress(data[start:end], room)
            room -= len(text) + end - start
            if found := without_overlaps(find(text)):
                length = end - start - len(inflater.unused_data)
                packed = zlib.compress(apply_edits(text, [(at, to, b"*" * (to - at)) for at, to, _ in found]), 9)
                edits.append(
                    (start, start + length, (packed if len(packed) <= length else zlib.compress(b"")).ljust(length))
                )
    return edits


def is_event_stream(data: bytes) -> bool:
    """Return whether data has the framing of an AWS event stream, as Bedrock's answers do."""
    return len(data) >= _PRELUDE.size and not data[0] and _PRELUDE.unpack_from(data)[2] == zlib.crc32(data[:8])


def in_event_stream(data: bytes, find: Finder) -> list[Edit]:
    """Return the edits to an AWS event stream, each a whole frame. `find` gets the payloads as lines."""
    frames = list(_frames(data))
    wrappers = [_WRAPPED.fullmatch(payload) for *_, payload in frames]
    lines = [_unwrapped(frame[3], wrapper) + b"\n" for frame, wrapper in zip(frames, wrappers, strict=True)]
    changes: dict[int, list[Edit]] = {}
    for index, edit in shared_out(lines, find):
        changes.setdefault(index, []).append(edit)
    edits = []
    for index, change in changes.items():
        start, end, headers, _ = frames[index]
        payload = apply_edits(lines[index][:-1], change)
        if wrapper := wrappers[index]:
            payload = wrapper[1] + base64.b64encode(payload) + wrapper[3]
        lengths = struct.pack("!II", _PRELUDE.size + len(headers) + len(payload) + 4, len(headers))
        edits.append((start, end, _with_checksum(_with_checksum(lengths) + headers + payload)))
    rest = frames[-1][1] if frames else 0  # a frame that was cut short
    return edits + [(rest + start, rest + end, new) for start, end, new in find(data[rest:])]


def _unwrapped(payload: bytes, wrapper: re.Match[bytes] | None) -> bytes:
    with contextlib.suppress(ValueError):
        return base64.b64decode(wrapper[2]) if wrapper else payload
    return payload


def _with_checksum(data: bytes) -> bytes:
    return data + zlib.crc32(data).to_bytes(4)


def _frames(data: bytes) -> Iterator[tuple[int, int, bytes, bytes]]:
    at = 0
    while at + _PRELUDE.size <= len(data):
        length, headers_length, _ = _PRELUDE.unpack_from(data, at)
        payload_at, end = at + _PRELUDE.size + headers_length, at + length
        if not payload_at + 4 <= end <= len(data):
            return
        yield at, end, data[at + _PRELUDE.size : payload_at], data[payload_at : end - 4]
        at = end
