"""Compressed bodies, read and written in bounded blocks."""

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterable, Iterator

from softprobe_otel.tape.spool import BLOCK

Transform = Callable[[Iterable[bytes]], Iterator[bytes]]

GZIP_MAGIC = b"\x1f\x8b\x08"
_GZIP_WINDOW = 31


class UndecodableError(Exception):
    """A body is not in the coding that it claims."""


def _inflate(blocks: Iterable[bytes], window: int | None) -> Iterator[bytes]:
    decoder = None
    try:
        for arrived in blocks:
            block = arrived
            while block:
                if window is None:  # servers send "deflate" both with and without the zlib header
                    window = 15 if block[0] & 0x8F == 8 else -15
                if decoder is None or decoder.eof:
                    decoder = zlib.decompressobj(window)
                yield decoder.decompress(block, BLOCK)
                block = decoder.unused_data if decoder.eof else decoder.unconsumed_tail
        if decoder is not None:
            yield decoder.flush()
    except zlib.error as error:
        raise UndecodableError from error


def _deflate(blocks: Iterable[bytes], window: int) -> Iterator[bytes]:
    encoder = zlib.compressobj(wbits=window)
    yield from map(encoder.compress, blocks)
    yield encoder.flush()


def _from_brotli(blocks: Iterable[bytes]) -> Iterator[bytes]:
    import brotli

    decoder = brotli.Decompressor()
    try:
        for block in blocks:
            yield decoder.process(block, output_buffer_limit=BLOCK)
            while not decoder.is_finished() and (more := decoder.process(b"", output_buffer_limit=BLOCK)):
                yield more
    except brotli.error as error:
        raise UndecodableError from error


def _to_brotli(blocks: Iterable[bytes]) -> Iterator[bytes]:
    import brotli

    encoder = brotli.Compressor(quality=4)
    yield from map(encoder.process, blocks)
    yield encoder.finish()


def _from_zstd(blocks: Iterable[bytes]) -> Iterator[bytes]:
    import zstandard

    decoder = zstandard.ZstdDecompressor().decompressobj(read_across_frames=True)
    try:
        for block in blocks:
            # This decoder has no output limit, and one input byte can stand for 32 KiB.
            for offset in range(0, len(block), 1024):
                yield decoder.decompress(block[offset : offset + 1024])
    except zstandard.ZstdError as error:
        raise UndecodableError from error


def _to_zstd(blocks: Iterable[bytes]) -> Iterator[bytes]:
    import zstandard

    encoder = zstandard.ZstdCompressor().compressobj()
    yield from map(encoder.compress, blocks)
    yield encoder.flush()


_CODINGS: dict[str, tuple[Transform, Transform]] = {
    "gzip": (lambda blocks: _inflate(blocks, _GZIP_WINDOW), lambda blocks: _deflate(blocks, _GZIP_WINDOW)),
    "deflate": (lambda blocks: _inflate(blocks, None), lambda blocks: _deflate(blocks, 15)),
    "br": (_from_brotli, _to_brotli),
    "zstd": (_from_zstd, _to_zstd),
}


@functools.lru_cache(maxsize=64)
def known_coding(content_encoding: str) -> str:
    """Return a Content-Encoding in normal form, or "" if it is none or one that we cannot undo."""
    names = [name.strip().removeprefix("x-") for name in content_encoding.lower().split(",")]
    names = [name for name in names if name not in ("", "identity")]
    return ",".join(names) if all(name in _CODINGS for name in names) else ""


def decode(blocks: Iterable[bytes], coding: str) -> Iterator[bytes]:
    """Undo a `known_coding`. A body that was cut short gives as much as it holds."""
    for name in filter(None, reversed(known_coding(coding).split(","))):
        blocks = _CODINGS[name][0](blocks)
    return filter(None, blocks)


def decode_leniently(blocks: Iterable[bytes], coding: str) -> Iterator[bytes]:
    """Decompress as much as can be decompressed, which is all that any reader of the body can have seen."""
    with contextlib.suppress(UndecodableError):
        yield from decode(blocks, coding)


def encode(blocks: Iterable[bytes], coding: str) -> Iterator[bytes]:
    """Compress the blocks with a `known_coding`."""
    for name in filter(None, coding.split(",")):
        blocks = _CODINGS[name][1](blocks)
    return filter(None, blocks)
