"""Files that were open for writing before `sp.episode()` began. A replay may not change them, and cannot shadow them.

Their readers and writers outside the episode go on using the same objects, so each write is judged by who makes it.
A guard therefore stays on its object, where it also stops work that outlives the replay.
"""

from __future__ import annotations

import _io
import contextlib
import functools
import gc
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType
from typing import Any

from softprobe_instrumentors.files import live_files, real_writes
from softprobe_instrumentors.files.descriptors import OpenFile, open_for_writing
from softprobe_otel._util import ForkSafeLock, InPlacePatch, LockRank, patch_in_place
from softprobe_otel.episodes import PropagatedContext
from softprobe_otel.errors import ReplayMissError
from softprobe_otel.filesystem import EpisodeFiles
from softprobe_otel.instrumentor import Function, unobserved

_FILE_MODULES = frozenset({"_io", "gzip", "bz2", "lzma"})
_BUFFERED = (_io.TextIOWrapper, _io.BufferedWriter, _io.BufferedRandom)  # outermost first
_RAW = vars(_io)["FileIO"]
_DESCRIPTOR_CALLS = ("write", "writev", "pwrite", "pwritev", "sendfile", "ftruncate", "posix_fallocate")

_lock = ForkSafeLock(LockRank.STORED_FUNCTIONS)
_known: dict[int, OpenFile] = {}  # by descriptor
_watching_replays: set[EpisodeFiles] = set()


def watch(files: EpisodeFiles) -> None:
    """Refuse a replay's writes to the files that are open now. A recording only notes which of them change."""
    with _lock:
        early = [_as_known(file) for file in open_for_writing() if not files.stays_real(file.path)]
    if early:
        watching = _refusing_writes if files.episode.plan.is_isolated else _noting_changes
        files.episode.at_end.enter_context(watching(files, early))


@contextlib.contextmanager
def _noting_changes(files: EpisodeFiles, early: list[OpenFile]) -> Iterator[None]:
    before = [file.signature() for file in early]
    yield
    for file, signature in zip(early, before, strict=True):
        if file.has_changed(signature):
            files.episode.note(
                f"{files.shown(file.path.removesuffix('-wal'))} was opened before the episode and changed during it; "
                "a replay fails on such a write unless a wrapped call makes it, so open the file inside the episode"
            )


def _as_known(file: OpenFile) -> OpenFile:
    """Return the record that an earlier episode made of this file, which knows its guarded objects."""
    known = _known.get(file.number)
    if known is None or known.identity != file.identity or known.path != file.path or known.has_lost_objects():
        known = _known[file.number] = file
    return known


@contextlib.contextmanager
def _refusing_writes(files: EpisodeFiles, early: list[OpenFile]) -> Iterator[None]:
    with _lock:
        _guard_objects(new := [file for file in early if not file.objects and not file.is_database()])
        # A new database is still empty, and so is known only as a descriptor with no file object.
        if "sqlite3" in sys.modules and any(file.is_database() or not (file.objects or file.appends) for file in early):
            from softprobe_instrumentors.files import early_databases

            early_databases.guard_connections()
        is_first = not _watching_replays
        _watching_replays.add(files)
        switch_descriptor_calls()
    for file in early if is_first else [file for file in early if file in new]:
        _flush(file)  # what is buffered by now is not this replay's
    # Native code and memory maps write past every guard. Other programs may well append to a file, or share a database.
    unguarded = [file for file in early if not (file.objects or file.appends or file.is_database())]
    before = [(file.signature(), file.allowed_writes) for file in unguarded]
    try:
        yield
    finally:
        for file in early:  # a `write` that was looked up before the guard, as csv.writer does, has left data there
            PropagatedContext(files.episode).run(_discard_buffered, file)
        for file, (signature, allowed_writes) in zip(unguarded, before, strict=True):
            if file.has_changed(signature) and file.allowed_writes == allowed_writes and not file.is_database():
                files.refuse_early_handle(file.path, "it was changed on the real disk through a memory map or handle")
        with _lock:
            _watching_replays.remove(files)
            switch_descriptor_calls()


def _guard_objects(early: list[OpenFile]) -> None:
    """Find the file objects of these descriptors, and put a guard on the methods of each."""
    if not early:
        return
    found: dict[int, list[Any]] = {file.number: [] for file in early}
    for candidate in gc.get_objects():
        if issubclass(kind := type(candidate), _io._IOBase) and _is_file_class(kind):
            with contextlib.suppress(AttributeError, OSError, ValueError):  # closed, detached or in memory
                if candidate.writable():
                    found.get(candidate.fileno(), []).append(candidate)
    for file in early:
        objects = found[file.number]
        file.objects = [*map(weakref.ref, objects)]
        for one in objects:
            is_beneath_buffer = isinstance(one, _RAW) and len(objects) > 1
            for name in {"write", "truncate"} - vars(one).keys():
                guard = _discarding if is_beneath_buffer and name == "write" else _raising
                setattr(one, name, functools.partial(guard, file, weakref.ref(one), name))


def _is_file_class(kind: type) -> bool:
    return any(base.__module__ in _FILE_MODULES and not base.__name__.startswith("_") for base in kind.__mro__)


def _refusal(file: OpenFile, handle: str) -> ReplayMissError | None:
    if not real_writes.may_be_in_replay() or file.is_standard_output():
        return None
    return real_writes.refusal(file.path, handle)


def _raising(file: OpenFile, reference: Callable[[], Any], name: str, *args: Any, **kwargs: Any) -> Any:
    target = reference()
    if error := _refusal(file, "a file object"):
        raise error
    result = getattr(type(target), name)(target, *args, **kwargs)
    if _watching_replays:  # or it would stay in a buffer, and pass for a replay's
        _flush(file)
    return result


def _discarding(file: OpenFile, reference: Callable[[], Any], name: str, data: Any) -> Any:
    """Drop refused data. After an error, the buffer above would keep it and write it when the replay is over."""
    target = reference()
    return memoryview(data).nbytes if _refusal(file, "a file object") else getattr(type(target), name)(target, data)


def _flush(file: OpenFile) -> None:
    with unobserved():
        for target in file.live_objects(_BUFFERED):
            with contextlib.suppress(OSError, RuntimeError, ValueError):  # closed, or in the middle of a write
                target.flush()


def _discard_buffered(file: OpenFile) -> None:
    for target in file.live_objects(_BUFFERED):
        with contextlib.suppress(OSError, ReplayMissError, RuntimeError, ValueError):  # a miss has failed the run
            target.flush()


def switch_descriptor_calls() -> None:
    """Have `os.write` and its relatives checked while any descriptor is watched."""
    for patch in _descriptor_patches():
        patch.switch(bool(_watching_replays or live_files.checks))


@functools.cache
def _descriptor_patches() -> list[InPlacePatch]:
    functions = (vars(sys.modules[os.name]).get(name) for name in _DESCRIPTOR_CALLS)
    return [patch_in_place(one, _checking_descriptor) for one in functions if type(one) is BuiltinFunctionType]


def _checking_descriptor(original: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        if args and type(args[0]) is int and (file := _known.get(args[0])) and file.signature() is not None:
            if error := _refusal(file, "a descriptor"):
                raise error
            file.allowed_writes += 1
        if (dropped := live_files.refused_size(original.__name__, args)) is not None:
            return dropped
        return original(*args, **kwargs)

    return call
