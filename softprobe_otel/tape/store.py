"""Payloads: small ones inline, large ones in files that are named by the digest of their content."""

from __future__ import annotations

import contextlib
import hashlib
import io
import itertools
import re
import stat
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import msgspec

from softprobe_otel._util.real_os import open_file, os
from softprobe_otel.errors import TapeError
from softprobe_otel.tape.delta import apply_delta, delta_size, make_delta, resemblance
from softprobe_otel.tape.files import SCRATCH_PREFIX, append, create_private, remove_file, scratch_file
from softprobe_otel.tape.format import INLINE_LIMIT, REF_PREFIX, Pair, Payload, Shape, Size, encode_sorted
from softprobe_otel.tape.spool import BLOCK, Spool

DELTA_LIMIT = 64 << 20
_RECENT_COUNT = 32
_RECENT_BYTES = 32 << 20
_ATTRIBUTES_FILE = ".gitattributes"
_PAYLOAD_FILE = re.compile(r"[0-9a-f]{64}")
_OUR_FILE = re.compile(rf"{_PAYLOAD_FILE.pattern}|{re.escape(SCRATCH_PREFIX)}.*")


class _DeltaHeader(Shape):
    base: Payload
    steps: list[Size | Pair]


def _name(payload: Payload) -> str:
    return (payload.payload_ref or "").removeprefix(REF_PREFIX)


def size_of(payload: Payload) -> int:
    """Return the payload's size in bytes."""
    return payload.size if payload.payload_ref else len(_bytes_of(payload))


def inline(data: bytes) -> Payload:
    """Return a payload that holds the data itself, as text if it is UTF-8."""
    try:
        return Payload(data.decode())
    except UnicodeDecodeError:
        return Payload(base64=data)


def _bytes_of(payload: Payload) -> bytes:
    return payload.text.encode() if payload.text is not None else payload.base64 or b""


class PayloadReader:
    """Reads payloads from named files, and checks each against its name."""

    def __init__(self) -> None:
        self._recent: deque[tuple[Payload, bytes]] = deque(maxlen=_RECENT_COUNT)

    def open(self, name: str) -> IO[bytes]:
        """Open the stored file with this name. Raises TapeError."""
        raise NotImplementedError

    def read(self, payload: Payload) -> bytes:
        """Return the payload's bytes, with any deltas applied. Raises TapeError."""
        if payload.payload_ref is None:
            return _bytes_of(payload)
        # A conversation is read turn by turn, so the base of a delta is nearly always among the recent ones.
        recent = {known.payload_ref: data for known, data in tuple(self._recent)}
        chain: list[tuple[_DeltaHeader, bytes]] = []
        link = payload
        while link.delta and link.payload_ref not in recent:
            chain.append(self.delta(link))
            link = chain[-1][0].base
        data = recent.get(link.payload_ref) or b"".join(self.file_blocks(_name(link)))
        for header, fresh in reversed(chain):
            data = apply_delta(data, header.steps, fresh)
        if len(data) != payload.size:
            raise TapeError(f"payload {_name(payload)} has {len(data)} bytes, not {payload.size}")
        if payload.payload_ref not in recent:
            self._remember(payload, data)
        return data

    def blocks(self, payload: Payload) -> Iterator[bytes]:
        """Yield the payload's bytes in blocks, so that a large one is never whole in memory."""
        if payload.delta or payload.size <= BLOCK or not payload.payload_ref:
            return iter((self.read(payload),))
        return self.file_blocks(_name(payload))

    def file_blocks(self, name: str) -> Iterator[bytes]:
        """Yield one file as it is stored. The last block is held back until the digest is known to be right."""
        digest = hashlib.sha256()
        with self.open(name) as file:
            block = file.read(BLOCK)
            digest.update(block)
            while following := file.read(BLOCK):
                yield block
                digest.update(block := following)
        if digest.hexdigest() != name:
            raise TapeError(f"payload {name} was altered: its content does not match its name")
        yield block

    def collect(self, payload: Payload, names: set[str], *, verify: bool = False) -> None:
        """Add to `names` every file that `payload` needs."""
        while payload.payload_ref and _name(payload) not in names:
            names.add(_name(payload))
            if payload.delta:
                payload = self.delta(payload)[0].base
            elif verify and (size := sum(map(len, self.file_blocks(_name(payload))))) != payload.size:
                raise TapeError(f"payload {_name(payload)} has {size} bytes, not {payload.size}")

    def delta(self, payload: Payload) -> tuple[_DeltaHeader, bytes]:
        """Return a delta's base and steps, and its new bytes."""
        line, _, fresh = b"".join(self.file_blocks(_name(payload))).partition(b"\n")
        try:
            header = msgspec.json.decode(line, type=_DeltaHeader)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise TapeError(f"payload {_name(payload)} is not a delta: {error}") from None
        if not header.base.payload_ref or not delta_size(header.steps) == payload.size <= DELTA_LIMIT:
            raise TapeError(f"payload {_name(payload)} is a delta with no base, a wrong size or a size over 64 MiB")
        return header, fresh

    def _remember(self, payload: Payload, data: bytes) -> None:
        self._recent.append((payload, data))
        while len(self._recent) > 1 and sum(known.size for known, _ in tuple(self._recent)) > _RECENT_BYTES:
            with contextlib.suppress(IndexError):  # another thread is trimming too
                self._recent.popleft()


class MemoryStore(PayloadReader):
    """The payloads of a tape that has no file."""

    def __init__(self, files: dict[str, bytes] | None = None) -> None:
        super().__init__()
        self._files = files or {}

    def open(self, name: str) -> IO[bytes]:
        """Open the payload with this name. Raises TapeError."""
        if name not in self._files:
            raise TapeError(f"payload {name} is missing")
        return io.BytesIO(self._files[name])


class FolderStore(PayloadReader):
    """The `.cas` folder beside a tape. It is made when the first large payload arrives."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        self._prepared = self._is_no_link = False

    def open(self, name: str) -> IO[bytes]:
        """Open the payload file with this name. Raises TapeError, also for a link."""
        path = f"{self.folder}{os.sep}{name}"
        try:
            self.refuse_link()
            if not stat.S_ISREG(os.lstat(path).st_mode):
                raise TapeError(f"payload {path} is not a plain file")
            return open_file(path)
        except FileNotFoundError:
            raise TapeError(f"payload {path} is missing; the .cas folder must travel with its tape") from None
        except OSError as error:
            raise TapeError(f"payload {path} cannot be read: {error.strerror}") from None

    def refuse_link(self) -> None:
        """Raise TapeError if the folder is a link, which would lead our reads, writes and removals elsewhere."""
        if not self._is_no_link and os.path.islink(self.folder):
            raise TapeError(f"{self.folder} is a symbolic link, and a store must be a folder; copy the folder there")
        self._is_no_link = True

    def put(self, data: bytes | Spool) -> Payload:
        """Store the data inline, whole or as a delta, and return the payload that names it."""
        if isinstance(data, Spool):
            if data.size > 4 * BLOCK:
                return Payload(payload_ref=self.write_file(data.blocks()), size=data.size)
            data = data.read()
        return self._put_large(data) if len(data) > INLINE_LIMIT else inline(data)

    def _put_large(self, data: bytes) -> Payload:
        base, base_data = self._closest(data)
        if base is not None and base_data == data:
            return base
        payload = None
        if base is not None and len(data) <= DELTA_LIMIT:
            steps, fresh = make_delta(base_data, data)
            if len(fresh) < len(data) * 0.8:
                header = encode_sorted(_DeltaHeader(base, steps))
                payload = Payload(
                    payload_ref=self._write_whole(b"%b\n%b" % (header, fresh)), size=len(data), delta=True
                )
                if len(data) - len(fresh) > len(base_data) * 0.9:
                    # The next turn will resemble this one more; dropping the base leaves room for other dialogues.
                    with contextlib.suppress(ValueError, IndexError, RuntimeError):
                        self._recent.remove((base, base_data))
        payload = payload or Payload(payload_ref=self._write_whole(data), size=len(data))
        self._remember(payload, data)
        return payload

    def _closest(self, data: bytes) -> tuple[Payload | None, bytes]:
        best: tuple[Payload | None, bytes] = (None, b"")
        most = len(data) // 8
        for payload, known in reversed(tuple(self._recent)):
            if len(known) > most and (shared := resemblance(known, data, most)) > most:
                best, most = (payload, known), shared
                if shared > len(data) * 0.9:
                    break
        return best

    def _prepare(self) -> None:
        if not self._prepared:
            self.refuse_link()
            with contextlib.suppress(FileExistsError):
                os.mkdir(self.folder, 0o700)
            # git's line-ending conversion would change the content that the names vouch for.
            with scratch_file(self.folder) as (file, scratch):
                file.write(b"* -text\n")
                file.close()
                os.replace(scratch, self.folder / _ATTRIBUTES_FILE)  # which replaces a link, and does not follow it
            self._prepared = True

    def _write_whole(self, data: bytes) -> str:
        """Store the data straight under its digest, and return its reference.

        What a crash leaves of it is on no tape, and is replaced or removed later.
        """
        self._prepare()
        name = hashlib.sha256(data).hexdigest()
        try:
            descriptor = create_private(f"{self.folder}{os.sep}{name}")
        except FileExistsError:
            with contextlib.suppress(TapeError), self.open(name) as file:
                if file.read(len(data) + 1) == data:
                    return REF_PREFIX + name
            return self.write_file((data,))
        try:
            append(descriptor, data)
        finally:
            os.close(descriptor)
        return REF_PREFIX + name

    def copy_file(self, source: PayloadReader, name: str) -> None:
        """Store a payload file of another store. Raises TapeError if it is damaged."""
        blocks = source.file_blocks(name)
        first = next(blocks, b"")
        if (second := next(blocks, None)) is None:
            self._write_whole(first)
        else:
            self.write_file(itertools.chain((first, second), blocks))

    def write_file(self, blocks: Iterable[bytes]) -> str:
        """Store these bytes as they are, and return their reference."""
        self._prepare()
        digest = hashlib.sha256()
        with scratch_file(self.folder) as (file, scratch):
            for block in blocks:
                digest.update(block)
                file.write(block)
            file.close()
            # The tape that is being replaced may need this very file, and only its copy is sure to be on the disk.
            if not self._holds_intact(name := digest.hexdigest()):
                os.replace(scratch, f"{self.folder}{os.sep}{name}")
        return REF_PREFIX + name

    def _holds_intact(self, name: str) -> bool:
        try:
            deque(self.file_blocks(name), maxlen=0)
        except TapeError:
            return False
        return True

    def names(self) -> list[str]:
        """Return the names of the payload files in the folder."""
        return list(filter(_PAYLOAD_FILE.fullmatch, os.listdir(self.folder))) if os.path.isdir(self.folder) else []

    def holds_just(self, payloads: Iterable[Payload]) -> bool:
        """Return whether the folder holds some of these payloads, and nothing else."""
        present = set(os.listdir(self.folder)) - {_ATTRIBUTES_FILE}
        return bool(present) and present.issubset(map(_name, payloads))

    def keep_only(self, names: set[str]) -> None:
        """Remove the payloads that no tape needs, and the folder if that empties it."""
        if not os.path.isdir(self.folder):
            return
        self.refuse_link()
        present = set(os.listdir(self.folder))
        orphans = set(filter(_OUR_FILE.fullmatch, present - names))
        for name in orphans:
            os.unlink(self.folder / name)
        if present - orphans <= {_ATTRIBUTES_FILE}:
            remove_file(self.folder / _ATTRIBUTES_FILE)
            os.rmdir(self.folder)
