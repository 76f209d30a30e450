"""What /proc tells of a thread that the kernel has stopped in a system call."""

from __future__ import annotations

import _socket
import contextlib
import functools
import os
import re
import struct
from collections.abc import Iterator

from softprobe_otel.guard.addresses import Address, unix_address
from softprobe_otel.guard.linux.seccomp import SeccompNotification

_PAGE = 4096
_MOST_LINKS = 40
_MESSAGE = struct.Struct("=QI4xQ")  # the start of a msghdr: the address, its length, and the list of buffers
_MESSAGE_STRIDE, _MOST_MESSAGES = 64, 1024
_STACK_SEARCHED = 16 * _PAGE
_INSTALLED_CODE = re.compile(r"^(\w+)-(\w+) ..x.* /.*/(?:site|dist)-packages/([^/.\n]+)", re.MULTILINE)


def _read_proc(process: int, name: str) -> bytes:
    with open(f"/proc/{process}/{name}", "rb", buffering=0) as file:
        return file.read()


def parent_of(process: int) -> int:
    """Return the id of a process's parent."""
    return int(_read_proc(process, "stat").rpartition(b")")[2].split()[1])


def words_of(process: int, name: str) -> list[str]:
    """Return the items of a process's `cmdline` or `environ`, whichever `name` says."""
    return os.fsdecode(_read_proc(process, name)).split("\0")[:-1]


def executable_of(process: int) -> str:
    """Return the path of the program that a process runs."""
    return os.readlink(f"/proc/{process}/exe")


class StoppedThread:
    """A thread that waits in a system call, with access to that call's arguments.

    Every method raises OSError if the thread has gone, or may not be looked into.
    """

    def __init__(self, notification: SeccompNotification) -> None:
        _, self.thread, self.call, self.arguments = notification

    @functools.cached_property
    def process(self) -> int:
        """The id of the thread's process."""
        return int(_read_proc(self.thread, "status").partition(b"\nTgid:")[2].split(None, 1)[0])

    def read(self, address: int, size: int) -> bytes:
        """Return bytes from the thread's memory."""
        memory = os.open(f"/proc/{self.thread}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, address)
        finally:
            os.close(memory)

    def _text(self, address: int) -> str:
        data = b""
        while not data.endswith(b"\0"):
            data += b"".join(self.read(address + len(data), _PAGE).partition(b"\0")[:2]) or b"\0"
        return os.fsdecode(data[:-1])

    def program(self) -> str:
        """Return the file that an exec would run, as a path that is valid in this process too."""
        folder, path = (-1, self.arguments[0]) if self.call == "execve" else self.arguments[:2]
        start = f"fd/{folder}" if 0 <= folder < 1 << 31 else "cwd"
        if not (name := self._text(path)):  # `fexecve`
            return f"/proc/{self.thread}/{start}"
        if not name.startswith("/"):
            name = os.path.join(os.readlink(f"/proc/{self.thread}/{start}"), name)
        return self._through_proc_self(name) or name

    def _through_proc_self(self, path: str) -> str | None:
        """Return the thread's own entry for a path that leads through /proc/self, as /dev/fd does, or else None."""
        resolved, parts, links = "/", path.split("/"), 0
        while parts and links < _MOST_LINKS:
            step = os.path.normpath(os.path.join(resolved, parts.pop(0)))
            if step in ("/proc/self", "/proc/thread-self"):
                return "/".join([f"/proc/{self.thread}", *parts])
            if os.path.islink(step):
                target, links = os.readlink(step), links + 1
                resolved, parts = "/" if target.startswith("/") else resolved, [*target.split("/"), *parts]
            else:
                resolved = step
        return None

    def command(self) -> list[str]:
        """Return the arguments of an exec."""
        at, words = self.arguments[1 if self.call == "execve" else 2], list[str]()
        while at and (word := int.from_bytes(self.read(at + 8 * len(words), 8), "little")):
            words.append(self._text(word))
        return words

    def socket(self, descriptor: int | None = None) -> str:
        """Return a name for the call's socket, or for `descriptor`, that is the same in every process."""
        return os.readlink(self._descriptor(descriptor))

    def _descriptor(self, descriptor: int | None = None) -> str:
        return f"/proc/{self.thread}/fd/{self.arguments[0] & 0xFFFFFFFF if descriptor is None else descriptor}"

    def messages(self) -> Iterator[tuple[Address | None, int]]:
        """Yield, for each message of a connect or a send, the address that it names and a pointer to its content."""
        _, first, second, _, third, fourth = self.arguments
        if self.call == "connect":
            yield self._address(first, second), 0
        elif self.call == "sendto":
            yield self._address(third, fourth), first
        else:
            for place in range(1 if self.call == "sendmsg" else min(second & 0xFFFFFFFF, _MOST_MESSAGES)):
                address, size, buffers = _MESSAGE.unpack(self.read(first + place * _MESSAGE_STRIDE, _MESSAGE.size))
                yield self._address(address, size), buffers and int.from_bytes(self.read(buffers, 8), "little")

    def _address(self, at: int, size: int) -> Address | None:
        """Read a sockaddr. Returns None for no address, the kernel's own, or one that the kernel will reject."""
        data = self.read(at, min(size & 0xFFFFFFFF, 128)) if at else b""
        family, port = int.from_bytes(data[:2], "little"), int.from_bytes(data[2:4], "big")
        if family == _socket.AF_UNIX and len(data) > 2:
            path = os.fsdecode(data[2:] if data[2] == 0 else data[2:].partition(b"\0")[0])
            return unix_address(path if data[2] == 0 else os.path.join(os.readlink(f"/proc/{self.thread}/cwd"), path))
        if family == _socket.AF_INET and len(data) >= 8:
            host = _socket.inet_ntop(family, data[4:8])
        elif family == _socket.AF_INET6 and len(data) >= 24:
            host = re.sub(r"^::ffff:(?=\d+\.)", "", _socket.inet_ntop(family, data[8:24]))
        else:
            return None
        return Address(host, port, os.getxattr(self._descriptor(), "system.sockprotoname").startswith(b"UDP"))

    def library(self) -> str:
        """Guess which library made the call: the first installed package that the thread's stack points into."""
        with contextlib.suppress(OSError, ValueError, IndexError):
            code = [
                (range(int(start, 16), int(end, 16)), package)
                for start, end, package in _INSTALLED_CODE.findall(os.fsdecode(_read_proc(self.thread, "maps")))
                if package not in ("wrapt", "msgspec")
            ]
            stack = self.read(int(_read_proc(self.thread, "syscall").split()[-2], 16), _STACK_SEARCHED)
            for (word,) in struct.iter_unpack("Q", stack[: len(stack) // 8 * 8]):
                for addresses, package in code:
                    if word in addresses:
                        return f"native code of {package}"
        return "native code"
