"""Linux's system calls that take a path, with the place of each argument that points into the caller's memory."""

from __future__ import annotations

import os
import sys
from typing import NamedTuple

AT_CWD = -100


class PathCall(NamedTuple):
    """The signature of one system call."""

    number: int
    paths: tuple[tuple[int | None, int], ...]  # the places of each path's folder descriptor and of the path
    flags_at: int | None = None  # for a call that opens
    fills: tuple[int, int] | None = None  # a buffer's place and size; with size 0, the next argument gives it
    reads: tuple[int, int] | None = None
    only_looks: bool = False


def _calls(machine: str) -> dict[str, PathCall]:
    plain, at, stat_size = ((None, 0),), ((0, 1),), 144 if machine == "x86_64" else 128
    # The numbers on x86-64 and on AArch64, which has only the newer calls.
    table: dict[str, tuple[int, int, PathCall]] = {
        "open": (2, 0, PathCall(0, plain, flags_at=1)),
        "openat": (257, 56, PathCall(0, at, flags_at=2)),
        "stat": (4, 0, PathCall(0, plain, fills=(1, stat_size), only_looks=True)),
        "lstat": (6, 0, PathCall(0, plain, fills=(1, stat_size), only_looks=True)),
        "newfstatat": (262, 79, PathCall(0, at, fills=(2, stat_size), only_looks=True)),
        "statx": (332, 291, PathCall(0, at, fills=(4, 256), only_looks=True)),
        "statfs": (137, 43, PathCall(0, plain, fills=(1, 120), only_looks=True)),
        "access": (21, 0, PathCall(0, plain, only_looks=True)),
        "faccessat": (269, 48, PathCall(0, at, only_looks=True)),
        "faccessat2": (439, 439, PathCall(0, at, only_looks=True)),
        "readlink": (89, 0, PathCall(0, plain, fills=(1, 0), only_looks=True)),
        "readlinkat": (267, 78, PathCall(0, at, fills=(2, 0), only_looks=True)),
        "mkdir": (83, 0, PathCall(0, plain)),
        "mkdirat": (258, 34, PathCall(0, at)),
        "rmdir": (84, 0, PathCall(0, plain)),
        "unlink": (87, 0, PathCall(0, plain)),
        "unlinkat": (263, 35, PathCall(0, at)),
        "rename": (82, 0, PathCall(0, ((None, 0), (None, 1)))),
        "renameat": (264, 38, PathCall(0, ((0, 1), (2, 3)))),
        "renameat2": (316, 276, PathCall(0, ((0, 1), (2, 3)))),
        "link": (86, 0, PathCall(0, ((None, 0), (None, 1)))),
        "linkat": (265, 37, PathCall(0, ((0, 1), (2, 3)))),
        "truncate": (76, 45, PathCall(0, plain)),
        "chmod": (90, 0, PathCall(0, plain)),
        "fchmodat": (268, 53, PathCall(0, at)),
        "utimensat": (280, 88, PathCall(0, at, reads=(2, 32))),
    }
    return {
        name: call._replace(number=number)
        for name, (intel, arm, call) in table.items()
        if (number := {"x86_64": intel, "aarch64": arm}.get(machine))
    }


PATH_CALLS = _calls(os.uname().machine if sys.platform == "linux" else "")
