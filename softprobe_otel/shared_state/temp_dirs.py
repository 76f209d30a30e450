"""Temporary folders that are named for their process, so that a later run can clear away those of a killed one."""

import contextlib
import functools
import re
import tempfile
import zlib

from softprobe_otel._util.real_os import is_private, os, remove_tree

_NAME = re.compile(r"softprobe-(\w{8})-(\d{1,9})-[0-9a-f]{12}(-ended)?")


def _pid_namespace_id() -> str:
    """Return an id for this machine and PID namespace. A temporary folder may be shared with others."""
    namespace = os.uname().nodename if hasattr(os, "uname") else ""
    with contextlib.suppress(OSError):
        namespace += os.readlink("/proc/self/ns/pid")
    return f"{zlib.crc32(os.fsencode(namespace)):08x}"


def temporary_path(parent: str) -> str:
    """Return an unguessable path for a new folder, which is to be made with mode 0o700."""
    name = f"softprobe-{_pid_namespace_id()}-{os.getpid()}-{os.urandom(6).hex()}"
    return os.path.join(os.path.abspath(parent), name)


def temporary_folder(parent: str | None = None) -> str:
    """Make a private temporary folder that is named for this process: by default, in TMPDIR."""
    os.mkdir(path := temporary_path(parent or tempfile.gettempdir()), 0o700)
    return path


def is_in_temporary_folder(path: str) -> bool:
    """Return whether a path lies in a folder that `temporary_folder` made, in any process."""
    return any(map(_NAME.fullmatch, path.split(os.sep)))


def _has_ended(process: int) -> bool:
    try:
        os.kill(process, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


@functools.cache
def remove_stale(parent: str) -> None:
    """Remove this user's folders of processes that are known to be gone. It runs once in a process."""
    names: list[str] = []
    with contextlib.suppress(OSError):
        names = os.listdir(parent) if os.name == "posix" else []
    for found in filter(None, map(_NAME.fullmatch, names)):
        path = os.path.join(parent, found[0])
        with contextlib.suppress(OSError):
            if found[1] == _pid_namespace_id() and _has_ended(int(found[2])) and is_private(path):
                remove_tree(path)
