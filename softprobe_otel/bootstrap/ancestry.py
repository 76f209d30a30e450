"""How a Python finds its run when something above it, such as `env -i`, has dropped our variables. It needs /proc.

Each supervisor puts a link to its run in a folder for its login session, whose presence is all that our .pth file
checks. A Python belongs to the nearest supervisor above it, but is a command if a joined process stands between.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

_JOINED = "joined-"


def _links() -> str:
    return f"/tmp/softprobe-otel-{os.getuid()}-{os.getsid(0)}"  # not TMPDIR, which is dropped with the rest


def is_private(folder: str) -> bool:
    """Return whether the path is a real folder that only this user can enter."""
    status = os.lstat(folder)
    return status.st_uid == os.getuid() and status.st_mode & 0o170077 == 0o040000


def _lineage() -> Iterator[str]:
    """Yield a name for this process and for each ancestor. The start time keeps a reused process id apart."""
    process = os.getpid()
    while process:
        with open(f"/proc/{process}/stat", "rb") as stat:
            fields = stat.read().rpartition(b")")[2].split()
        yield f"{process}-{int(fields[19])}"
        process = int(fields[1])


def announce(folder: str) -> None:
    """Publish the link by which this supervisor's descendants find the run's folder."""
    for _ in range(3):  # another supervisor may remove the empty folder at any moment
        with contextlib.suppress(OSError):
            name = next(_lineage())
            os.makedirs(_links(), 0o700, exist_ok=True)
            if is_private(_links()):
                os.symlink(folder, os.path.join(_links(), name))
            return


def retract() -> None:
    """Remove this supervisor's link, and the links of those that were killed, in any session."""
    with contextlib.suppress(OSError):
        own, (parent, name) = next(_lineage()), os.path.split(_links())
        for session in [one for one in os.listdir(parent) if one.startswith(name.rstrip("0123456789"))]:
            with contextlib.suppress(OSError):
                _clear(os.path.join(parent, session), own)


def _clear(links: str, own: str) -> None:
    if is_private(links):
        for name in os.listdir(links):
            # A supervisor in another container has no id here, but may share its run's folder too.
            is_over = not os.path.exists(link := os.path.join(links, name)) or links == _links()
            if name == own or (is_over and not os.path.exists(f"/proc/{name.partition('-')[0]}")):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(link)
        os.rmdir(links)


def mark_as_joined(folder: str) -> None:
    """Note that this process has joined, so that its commands do not join through their ancestors."""
    with contextlib.suppress(OSError):
        os.close(os.open(os.path.join(folder, _JOINED + next(_lineage())), os.O_CREAT | os.O_WRONLY, 0o600))


def run_above() -> str | None:
    """Return the folder of the run that this process should join, if any."""
    with contextlib.suppress(OSError):
        passed: list[str] = []
        for name in _lineage():
            if os.path.islink(link := os.path.join(_links(), name)) and is_private(_links()):
                folder = os.readlink(link)
                is_command = any(os.path.exists(os.path.join(folder, _JOINED + below)) for below in passed)
                return None if is_command or not passed else folder
            passed.append(name)
    return None
