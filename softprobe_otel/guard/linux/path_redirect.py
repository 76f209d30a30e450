"""Leads native code's absolute paths to the shadow tree, with no mount and so with no namespace or privilege.

The seccomp filter stops each system call that takes a path. If native code means a file of the project, the launcher
makes the call on the shadow tree's file instead, and hands back the result.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import os
import shlex
import stat
from typing import TYPE_CHECKING

import msgspec

from softprobe_otel.config.policy import Policy
from softprobe_otel.filesystem.entries import record_of
from softprobe_otel.filesystem.layout import PLACES_NAME, own_files, shadow_root
from softprobe_otel.filesystem.native import thread_marks
from softprobe_otel.filesystem.native.entries import use_of
from softprobe_otel.filesystem.native.scope import TOOL_FOLDERS, is_module, may_be_data
from softprobe_otel.filesystem.passthrough import below, passing_folders
from softprobe_otel.filesystem.places import Places, ancestors, is_within, mirrored, normal
from softprobe_otel.guard.linux import seccomp
from softprobe_otel.guard.linux.path_calls import AT_CWD, PATH_CALLS, PathCall
from softprobe_otel.shared_state.run_state import Failed

if TYPE_CHECKING:
    from softprobe_otel.guard.linux.guarded_run import GuardedRun

_LONGEST_PATH = 4096
_syscall = ctypes.CDLL(None, use_errno=True).syscall
_syscall.restype = ctypes.c_long


class PathRedirect:
    """Answers the filter's notifications about calls that take a path."""

    def __init__(self, run: GuardedRun) -> None:
        self._run, self._folder = run, run.plan.folder
        self._shadow = shadow_root(self._folder)
        self._probe = os.path.join(self._folder, thread_marks.PROBE)
        self._marks = thread_marks.open_marks(self._folder)
        self._live = Policy.of(run.plan.options).live
        self._ours = below([self._folder, os.path.dirname(self._shadow), *own_files(run.plan, run.tape.path)])
        self._is_in_use = False  # until a Python has joined the run
        self._reported: set[str] = set()

    def answer(self, listener: int, notification: seccomp.SeccompNotification) -> None:
        """Make the stopped call in the shadow tree, or let it go ahead."""
        thread, call = notification.thread, PATH_CALLS[notification.call]
        mark = self._marks[thread]
        if mark == thread_marks.NEXT_CALL and not call.only_looks:
            self._marks[thread] = thread_marks.NATIVE
        elif mark != thread_marks.ALL_CALLS:
            with contextlib.suppress(OSError, OverflowError), _Memory(thread) as memory:
                if self._redirect(listener, notification, call, memory):
                    return
        seccomp.answer(listener, notification, None)

    def _redirect(self, listener: int, asked: seccomp.SeccompNotification, call: PathCall, memory: _Memory) -> bool:
        arguments = asked.arguments
        paths = [memory.path(arguments[at], AT_CWD if start is None else arguments[start]) for start, at in call.paths]
        if paths == [self._probe]:
            self._is_in_use = True
            seccomp.answer(listener, asked, 0)
            return True
        if not self._is_in_use or not all(paths):
            return False
        flags = arguments[call.flags_at] if call.flags_at is not None else 0
        twins = [self._twin(path, only_looks=call.only_looks) for path in paths]
        is_opening = call.flags_at is not None and not flags & os.O_PATH
        unknown = self._unknown_file(twins[0] or paths[0]) if is_opening and not flags & os.O_CREAT else None
        if not (any(twins) or unknown) or not os.path.exists(thread_marks.membership_file(self._folder, asked.thread)):
            return False
        if unknown:
            self._report(unknown)
        targets = [twin or path for twin, path in zip(twins, paths, strict=True)]
        if not any(twins) or flags & os.O_PATH or not all(map(self._is_safe, targets)):
            return False
        result = _make_call(call, arguments, targets, memory)
        if is_opening and result >= 0:
            try:
                seccomp.answer_with_descriptor(listener, asked, result, close_on_exec=bool(flags & os.O_CLOEXEC))
            except OSError:
                seccomp.answer(listener, asked, errno.EMFILE)
            finally:
                os.close(result)
        else:
            seccomp.answer(listener, asked, max(-result, 0), max(result, 0))
        return True

    @functools.cached_property
    def _places(self) -> Places:
        with open(os.path.join(self._folder, PLACES_NAME), "rb") as file:
            return Places(msgspec.json.decode(file.read()), self._run.tape.setup.places)

    @functools.cached_property
    def _own(self) -> tuple[str, ...]:
        return below(self._places.here[token] for token in ("<cwd>", "<project>"))

    @functools.cached_property
    def _real(self) -> tuple[str, ...]:
        """Prefixes of what stays real inside the project and the temporary folder."""
        passing = [one for one in passing_folders() if not any(own.startswith(one) for own in self._own)]
        return (*self._ours, *passing, *below(map(self._places.path_here, self._run.tape.setup.workspaces)))

    @functools.cached_property
    def _taped(self) -> set[str]:
        """The names that the tape's native entries are about."""
        return {record_of(self._places, entry).at for entry in self._run.tape.entries if use_of(entry)}

    def _twin(self, path: str, *, only_looks: bool) -> str | None:
        """Return the shadow tree's path for one that native code gave, or None if the call is left alone."""
        inside = path + os.sep
        is_own = inside.startswith(self._own)
        if not (is_own or is_within(path, self._places.here["<tmp>"])) or inside.startswith(self._real):
            return None
        if not may_be_data(path) or self._is_live(path):
            return None
        name = self._places.name_for(path, self._taped)
        twin = mirrored(self._shadow, name)
        if not is_own:  # only what the program has made in the temporary folder
            folder = os.path.dirname(path)
            is_made = os.path.lexists(twin) or (os.path.isdir(os.path.dirname(twin)) and not os.path.isdir(folder))
            return twin if is_made and not os.path.lexists(path) else None
        if not only_looks:
            return twin
        # Python gives no sign of its own `stat`, with which imports and test tools look for code and settings.
        if _holds_modules(path):
            return None
        is_taped = any(
            one in self._taped and not _holds_modules(self._places.path_here(one)) for one in ancestors(name)
        )
        return twin if is_taped or name in self._taped or os.path.lexists(twin) else None

    def _is_live(self, path: str) -> bool:
        if not self._live:
            return False
        relative, home = os.path.relpath(path, self._places.here["<cwd>"]), self._places.here["<home>"]
        forms = (path, relative, f"./{relative}", f"~/{os.path.relpath(path, home)}")
        return any(self._live.cover_target("file", form) for form in forms)

    def _is_safe(self, path: str) -> bool:
        """Return whether the launcher may use a path: no link leads out of the tree, and no pipe would block it."""
        with contextlib.suppress(OSError):
            if stat.S_ISFIFO(os.stat(path).st_mode):
                return False
        return is_within(os.path.realpath(path), self._shadow)

    def _unknown_file(self, twin: str) -> str | None:
        """Return the name of a file that is on the real disk, and of which neither the tape nor the replay knows."""
        if not is_within(twin, self._shadow) or os.path.lexists(twin) or not may_be_data(twin):
            return None
        name = twin.removeprefix(self._shadow)
        is_new = any(one in self._taped and one in self._made for one in ancestors(name))
        if name in self._taped or is_new or not self._places.is_own(name):
            return None
        return name if os.path.isfile(self._places.path_here(name)) else None

    @functools.cached_property
    def _made(self) -> set[str]:
        """The names that the recording made. What it left in them is no input."""
        records = (record_of(self._places, entry) for entry in self._run.tape.entries if use_of(entry))
        return {record.at for record in records if record.kind == "missing"}

    def _report(self, name: str) -> None:
        if name not in self._reported:
            self._reported.add(name)
            shown = self._places.shown(name)
            self._run.run_state.post(
                Failed(
                    f"native code looked for {shown}, which is on the disk and not on the tape; record the tape again, "
                    f"or let it use the real file with --live {shlex.quote(f'file:{shown}')}"
                )
            )


@functools.cache
def _holds_modules(folder: str) -> bool:
    for _, inner, names in os.walk(folder):
        inner[:] = set(inner) - TOOL_FOLDERS
        if any(map(is_module, names)):
            return True
    return False


def _make_call(call: PathCall, given: tuple[int, ...], paths: list[str], memory: _Memory) -> int:
    """Make a stopped thread's call on other paths. Returns its result, or the negative of its error number."""
    arguments: list[object] = [ctypes.c_ulong(one) for one in given]
    for (start, at), path in zip(call.paths, paths, strict=True):
        arguments[at] = os.fsencode(path)
        if start is not None:
            arguments[start] = ctypes.c_long(AT_CWD)
    if call.reads and given[call.reads[0]]:
        arguments[call.reads[0]] = memory.read(given[call.reads[0]], call.reads[1])
    if call.fills:
        at, size = call.fills
        arguments[at] = buffer = ctypes.create_string_buffer(size or _LONGEST_PATH)
        if not size:
            arguments[at + 1] = ctypes.c_ulong(min(given[at + 1], _LONGEST_PATH))
    if (result := _syscall(ctypes.c_long(call.number), *arguments)) < 0:
        return -ctypes.get_errno()
    if call.fills:
        memory.write(given[at], buffer.raw[: size or result])
    return int(result)


class _Memory(contextlib.AbstractContextManager["_Memory"]):
    """A stopped thread's memory."""

    def __init__(self, thread: int) -> None:
        self._thread = thread
        self._descriptor = os.open(f"/proc/{thread}/mem", os.O_RDWR)

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)

    def read(self, address: int, size: int) -> bytes:
        return os.pread(self._descriptor, size, address).ljust(size, b"\0")

    def write(self, address: int, data: bytes) -> None:
        os.pwrite(self._descriptor, data, address)

    def path(self, address: int, start: int) -> str:
        """Return the absolute path that a call names, or "" if it names none."""
        path = os.fsdecode(os.pread(self._descriptor, _LONGEST_PATH, address).partition(b"\0")[0])
        if path and not path.startswith(os.sep):
            start = ctypes.c_int(start).value
            path = os.path.join(
                os.readlink(f"/proc/{self._thread}/{'cwd' if start == AT_CWD else f'fd/{start}'}"), path
            )
        return path and normal(path)
