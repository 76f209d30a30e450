"""Parts of Linux for which Python has no function."""

import errno
import os
import stat

_SET_NO_NEW_PRIVS = 38


def system_call(number: int, *arguments: int | bytes) -> int:
    """Make a system call. Returns its result, or the negative of its error number."""
    try:
        import ctypes

        call = ctypes.CDLL(None, use_errno=True).syscall
    except (ImportError, OSError, AttributeError):  # a Python without ctypes, or linked statically
        return -errno.ENOSYS
    result = int(call(*(ctypes.c_long(one) if isinstance(one, int) else one for one in (number, *arguments))))
    return -ctypes.get_errno() if result < 0 else result


def image_of(process: int) -> bytes:
    """Return bytes that identify a process image: the same for its forks, and new after an exec.

    They are its auxiliary vector, which holds addresses that are chosen at random.
    """
    with open(f"/proc/{process}/auxv", "rb", buffering=0) as vector:
        return vector.read()


def set_no_new_privs() -> None:
    """Give up gaining privileges through set-user-ID programs, as seccomp and Landlock require."""
    import ctypes

    ctypes.CDLL(None).prctl(_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def needs_privileges(program: str) -> bool:
    """Return whether a program would fail, or work differently, after `set_no_new_privs`."""
    try:
        return (
            bool(os.geteuid())
            and not os.path.isdir(program)
            and (
                bool(os.stat(program).st_mode & (stat.S_ISUID | stat.S_ISGID))
                or "security.capability" in os.listxattr(program)
                or os.path.basename(os.path.realpath(program)) == "snap"  # which goes on to a set-user-ID helper
            )
        )
    except OSError:
        return False
