"""The three system calls of Linux's Landlock, as <linux/landlock.h> declares them."""

from __future__ import annotations

import contextlib
import os
import stat
import struct
from collections.abc import Iterable

from softprobe_otel.guard.linux.kernel import set_no_new_privs, system_call

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_OTHER_NUMBERS = ("alpha", "mips", "ia64")  # machines on which the calls are numbered differently
_ASK_VERSION = _PATH_BENEATH = 1

_WRITE_FILE, _REMOVE_DIR, _REMOVE_FILE, _MAKE_DIR, _MAKE_REG, _MAKE_SYM, _REFER, _TRUNCATE = (
    1 << bit for bit in (1, 4, 5, 7, 8, 12, 13, 14)
)
_MAKE_SPECIAL = sum(1 << bit for bit in (6, 9, 10, 11))  # a character device, a socket, a FIFO, a block device


def version() -> int:
    """Return Landlock's ABI version, which is below 1 where the kernel or a container offers none."""
    if os.uname().machine.startswith(_OTHER_NUMBERS):
        return 0
    return system_call(_CREATE_RULESET, 0, 0, _ASK_VERSION)


def write_only_to(paths: Iterable[str]) -> bool:
    """Restrict the writes of this thread and its descendants to `paths`, for good. Returns whether it did.

    A path that does not exist is skipped.
    """
    on_files = _WRITE_FILE | (_TRUNCATE if version() > 2 else 0)
    on_folders = on_files | _REMOVE_DIR | _REMOVE_FILE | _MAKE_DIR | _MAKE_REG | _MAKE_SYM | _MAKE_SPECIAL | _REFER
    if (ruleset := system_call(_CREATE_RULESET, struct.pack("=Q", on_folders), 8, 0)) < 0:
        return False
    try:
        for path in paths:
            with contextlib.suppress(OSError):
                place = os.open(path, os.O_PATH)
                rights = on_folders if stat.S_ISDIR(os.fstat(place).st_mode) else on_files
                # This fails for a pipe or a socket, which Landlock does not restrict either.
                system_call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, place), 0)
                os.close(place)
        set_no_new_privs()
        return system_call(_RESTRICT_SELF, ruleset, 0) == 0
    finally:
        os.close(ruleset)
