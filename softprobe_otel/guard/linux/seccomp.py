"""A seccomp filter that has the kernel ask another process before a connection, a send or a new program.

The layouts are those of <linux/seccomp.h> and <linux/filter.h>.
"""

from __future__ import annotations

import errno
import os
import struct
import sys
from typing import NamedTuple

from softprobe_otel.guard.linux.allowlist_client import MESSAGE_FD
from softprobe_otel.guard.linux.kernel import set_no_new_privs, system_call
from softprobe_otel.guard.linux.path_calls import PATH_CALLS

# For each machine: its audit number, the number of `seccomp`, and those of the calls that are asked about.
_CALLS = ("connect", "sendto", "sendmsg", "sendmmsg", "execve", "execveat", "pwrite")
_MACHINES = {
    "x86_64": (0xC000003E, 317, (42, 44, 46, 307, 59, 322, 18)),
    "aarch64": (0xC00000B7, 277, (203, 206, 211, 269, 221, 281, 68)),
}
_MACHINE = os.uname().machine if sys.platform == "linux" and sys.maxsize > 1 << 32 else ""
_ARCHITECTURE, _SECCOMP, _NUMBERS = _MACHINES.get(_MACHINE, (0, 0, ()))
_NAMES = dict(zip(_NUMBERS, _CALLS, strict=False)) | {call.number: name for name, call in PATH_CALLS.items()}

_SET_FILTER = 1
_FLAGS = 1 << 2 | 1 << 3 | 1 << 5  # leave speculation alone, give a listener, let no signal break off a question
_LOAD, _IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ASK, _ALLOW, _FAIL = 0x7FC00000, 0x7FFF0000, 0x00050000
_IO_URING_SETUP = 425  # on both machines
_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_NOTIFICATION, _ANSWER = struct.Struct("=QI4xi12x6Q"), struct.Struct("=QqiI")
_CONTINUE = 1
_ADD_DESCRIPTOR, _NEW_DESCRIPTOR, _AS_THE_ANSWER = 0x40182103, struct.Struct("=QIIII"), 2

UNFILTERED_FLAGS = 0x4084  # flags for the one `sendmsg` that hands the listener over, when nobody could answer yet


class SeccompNotification(NamedTuple):
    """A system call that the kernel has stopped, with the thread that made it."""

    id: int
    thread: int
    call: str
    arguments: tuple[int, ...]


def is_supported() -> bool:
    """Return whether the kernel has the seccomp features that the filter needs.

    The kernel checks the flags before it finds that there is no filter to read.
    """
    return bool(_SECCOMP) and system_call(_SECCOMP, _SET_FILTER, _FLAGS, 0) == -errno.EFAULT


def install(*, with_paths: bool = False) -> int:
    """Filter this thread and its descendants, for good. Returns the listener's descriptor, or a negative number.

    `with_paths` has the kernel ask about each call that takes a path too.
    """
    import ctypes

    steps = _assembled(with_paths)
    code = ctypes.create_string_buffer(b"".join(steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    if (listener := system_call(_SECCOMP, _SET_FILTER, _FLAGS, program)) == -errno.EACCES:
        set_no_new_privs()
        listener = system_call(_SECCOMP, _SET_FILTER, _FLAGS, program)
    return listener


def _assembled(with_paths: bool) -> list[bytes]:
    """Return the filter's BPF instructions.

    In the source, a step has its operation, its constant, and the labels to jump to if it holds and if not.
    """
    number = dict(zip(_CALLS, _NUMBERS, strict=True))

    def argument(place: int) -> tuple[int, int]:
        return _LOAD, 16 + 8 * place

    source: dict[str, list[tuple[int | str, ...]]] = {
        "start": [
            (_LOAD, 4),
            (_IF_EQUAL, _ARCHITECTURE, "", "allow"),
            (_LOAD, 0),
            *((_IF_EQUAL, number[call], "ask", "") for call in ("connect", "sendto", "sendmmsg", "execve", "execveat")),
            *((_IF_EQUAL, call.number, "ask", "") for call in PATH_CALLS.values() if with_paths),
            (_IF_EQUAL, _IO_URING_SETUP, "absent", ""),  # it would connect unseen, and libraries can do without it
            (_IF_EQUAL, number["sendmsg"], "sendmsg", ""),
            (_IF_EQUAL, number["pwrite"], "", "allow"),
            argument(0),
            (_IF_EQUAL, MESSAGE_FD, "ask", "allow"),
        ],
        "sendmsg": [argument(2), (_IF_EQUAL, UNFILTERED_FLAGS, "allow", "ask")],
        "absent": [(_RETURN, _FAIL | errno.ENOSYS)],
        "ask": [(_RETURN, _ASK)],
        "allow": [(_RETURN, _ALLOW)],
    }
    steps: list[tuple[int | str, ...]] = []
    starts: dict[int | str, int] = {}
    for label, block in source.items():
        starts[label] = len(steps)
        steps += block
    return [
        struct.pack("HBBI", operation, *(starts[to] - at - 1 if to else 0 for to in labels or ("", "")), constant)
        for at, (operation, constant, *labels) in enumerate(steps)
    ]


def receive(listener: int) -> SeccompNotification:
    """Return the next stopped call. Raises OSError if its thread has been interrupted or killed."""
    import fcntl

    identity, thread, number, *arguments = _NOTIFICATION.unpack(
        fcntl.ioctl(listener, _RECEIVE, bytes(_NOTIFICATION.size))
    )
    return SeccompNotification(identity, thread, _NAMES[number], tuple(arguments))


def answer(listener: int, notification: SeccompNotification, error: int | None, result: int = 0) -> None:
    """Resume a stopped call.

    With None it goes ahead; otherwise it is skipped, and fails with `error` or, if that is 0, returns `result`.
    """
    import fcntl

    flags = _CONTINUE if error is None else 0
    fcntl.ioctl(listener, _SEND, _ANSWER.pack(notification.id, result, -(error or 0), flags))


def answer_with_descriptor(
    listener: int, notification: SeccompNotification, descriptor: int, *, close_on_exec: bool
) -> None:
    """Resume a stopped `open`, which returns a copy of one of this process's descriptors."""
    import fcntl

    flags = os.O_CLOEXEC if close_on_exec else 0
    fcntl.ioctl(listener, _ADD_DESCRIPTOR, _NEW_DESCRIPTOR.pack(notification.id, _AS_THE_ANSWER, descriptor, 0, flags))
