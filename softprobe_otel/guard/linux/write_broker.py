"""The launcher makes the writes that a confined replay's Python is entitled to, and the kernel refuses.

The kernel cannot tell Python's writes from native ones, and its rules cannot be widened later. But a call that has come
through the `files` instrumentor has been judged: if it still names the real disk, as `save_tape` does, it may go there.
"""

from __future__ import annotations

import _socket
import _thread
import contextlib
import errno
import functools
import marshal
import os
import struct
from collections.abc import Callable, Iterator
from typing import Any

from softprobe_otel._util.threads import start_thread_with_signals_blocked
from softprobe_otel._util.unobserved import unobserved

SOCKET_NAME = "write-broker"
# The functions of os, each with its positional parameters.
BROKERED_CALLS = {
    "open": ("path", "flags", "mode"),
    **dict.fromkeys(("mkdir", "mkfifo"), ("path", "mode")),
    "truncate": ("path", "length"),
    **dict.fromkeys(("remove", "unlink", "rmdir"), ("path",)),
    **dict.fromkeys(("rename", "replace", "link", "symlink"), ("src", "dst")),
}
REFUSALS = (errno.EACCES, errno.EXDEV)
_LONGEST = 1 << 16
_NUMBER = struct.Struct("i")

run_folder: str | None = None  # set in a confined process


@contextlib.contextmanager
def _address(folder: str) -> Iterator[str]:
    """Yield a short path to the broker's socket, since a socket's path is limited to 107 bytes."""
    descriptor = os.open(folder, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}/{SOCKET_NAME}"
    finally:
        os.close(descriptor)


def can_listen_in(folder: str) -> bool:
    """Return whether the broker's socket can be made in a folder, which some mounted file systems refuse."""
    try:
        with _address(folder) as address, contextlib.closing(_socket.socket(_socket.AF_UNIX)) as trial:
            trial.bind(address)
            os.unlink(address)
    except OSError:
        return False
    return True


class WriteBroker:
    """Makes file calls for confined processes. It listens in the run's folder, which only its owner can enter."""

    def __init__(self, folder: str | None) -> None:
        self._listener: _socket.socket | None = None
        if folder is not None:
            with contextlib.suppress(OSError), _address(folder) as address:  # with no socket, nothing is confined
                listener = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
                listener.bind(address)
                listener.listen()
                self._listener = listener

    def close(self) -> None:
        """Close the listening socket in a process that will not serve it."""
        if self._listener is not None:
            self._listener.close()

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """Answer requests in background threads until the block ends."""
        if (listener := self._listener) is None:
            yield
            return
        start_thread_with_signals_blocked(functools.partial(_accept, listener))
        try:
            yield
        finally:
            listener.shutdown(_socket.SHUT_RDWR)


def _accept(listener: Any) -> None:
    with contextlib.closing(listener), contextlib.suppress(OSError):
        while True:  # a thread for each, since opening a pipe waits for its other end
            _thread.start_new_thread(_answer, (_socket.socket(fileno=listener._accept()[0]),))


def _answer(line: _socket.socket) -> None:
    with contextlib.suppress(OSError, EOFError), contextlib.ExitStack() as stack:
        stack.callback(line.close)
        request, passed, *_ = line.recvmsg(_LONGEST, _socket.CMSG_SPACE(_NUMBER.size), _socket.MSG_CMSG_CLOEXEC)
        name, arguments = marshal.loads(request)
        code, ancillary = 0, []
        try:
            if name == "bind":
                with contextlib.closing(_socket.socket(fileno=_NUMBER.unpack(passed[0][2])[0])) as unbound:
                    unbound.bind(arguments["path"])
            elif name in BROKERED_CALLS and (descriptor := getattr(os, name)(**arguments)) is not None:
                stack.callback(os.close, descriptor)
                ancillary = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, _NUMBER.pack(descriptor))]
        except OSError as error:
            code = error.errno or errno.EIO
        line.sendmsg([_NUMBER.pack(code)], ancillary)


def with_broker_fallback(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap one of BROKERED_CALLS, so that the launcher makes the call if the kernel refuses it here."""
    name = function.__name__

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except OSError as error:
            if run_folder is None or error.errno not in REFUSALS:
                raise
            refusal = error
        code, descriptor = refusal.errno or 0, None
        with unobserved(), contextlib.suppress(OSError, struct.error):  # the launcher may be gone
            given = dict(zip(BROKERED_CALLS[name], args, strict=False)) | kwargs
            code, descriptor = _ask(run_folder, name, _for_another_process(name, given))
        if code:
            raise OSError(code, os.strerror(code), refusal.filename, None, refusal.filename2)
        return descriptor

    return call


def bind_through_broker(descriptor: int, path: str) -> bool:
    """Have the launcher bind a Unix socket to an absolute path that Landlock refuses here. Returns whether it did."""
    with unobserved(), contextlib.suppress(OSError, struct.error):
        return run_folder is not None and not _ask(run_folder, "bind", {"path": os.fsencode(path)}, descriptor)[0]
    return False


def _ask(folder: str, name: str, arguments: dict[str, Any], *descriptors: int) -> tuple[int, int | None]:
    request = marshal.dumps((name, arguments))
    with contextlib.closing(_socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)) as line:
        line.settimeout(None)
        with _address(folder) as address:
            line.connect(address)
        line.sendmsg([request], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, _NUMBER.pack(one)) for one in descriptors])
        answer, ancillary, *_ = line.recvmsg(_NUMBER.size, _socket.CMSG_SPACE(_NUMBER.size), _socket.MSG_CMSG_CLOEXEC)
    return _NUMBER.unpack(answer)[0], _NUMBER.unpack(ancillary[0][2])[0] if ancillary else None


def _for_another_process(name: str, given: dict[str, Any]) -> dict[str, Any]:
    """Return a call's arguments made independent of this process's working folder, descriptors and umask."""
    arguments: dict[str, Any] = {key: int(given[key]) for key in ("flags", "length") if key in given}
    if name in ("open", "mkdir", "mkfifo"):
        with open("/proc/self/status", "rb") as status:
            umask = int(status.read().partition(b"Umask:")[2].split()[0], 8)
        arguments["mode"] = int(given.get("mode", 0o666 if name == "mkfifo" else 0o777)) & ~umask
    follows = name == "truncate" or (name == "open" and not given["flags"] & (os.O_NOFOLLOW | os.O_EXCL))
    for key in given.keys() & {"path", "src", "dst"}:
        path = os.fsdecode(given[key])
        if (name, key) != ("symlink", "src"):
            start = given.get(f"{key}_dir_fd", given.get("dir_fd"))
            path = os.path.join("/proc/self/cwd" if start is None else f"/proc/self/fd/{start}", path)
            folder, base = os.path.split(path)
            path = os.path.realpath(path) if follows else os.path.join(os.path.realpath(folder), base)
        arguments[key] = os.fsencode(path)
    return arguments


def has_write_broker() -> bool:
    """Return whether this process's run has a broker for the writes that Landlock refuses."""
    return bool(run_folder)
