"""A lock between processes that ends with its holder, and that no patch of the program's can reach."""

from softprobe_otel._util.forks import renew_in_forked_children
from softprobe_otel._util.real_os import is_open_on, os, private_copy

_system = private_copy("fcntl" if os.name == "posix" else "msvcrt")


def _lock(descriptor: int, *, wait: bool) -> None:
    if os.name == "posix":
        _system.flock(descriptor, _system.LOCK_EX | (0 if wait else _system.LOCK_NB))
    else:
        _system.locking(descriptor, _system.LK_LOCK if wait else _system.LK_NBLCK, 1)


class FileLock:
    """An exclusive lock on a file in a private folder. A forked child does not inherit it."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._descriptor = -1
        self._identity: os.stat_result | None = None
        renew_in_forked_children(self)

    @property
    def is_held(self) -> bool:
        """Whether this process holds it. The program may have closed the descriptor, and reused its number."""
        return is_open_on(self._descriptor, self._identity)

    def acquire(self, *, wait: bool) -> bool:
        """Take the lock, and return whether that worked."""
        while True:
            self._descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT | getattr(os, "O_BINARY", 0), 0o600)
            self._identity = os.fstat(self._descriptor)
            try:
                _lock(self._descriptor, wait=wait)
            except BaseException as error:
                self._close()
                if isinstance(error, BlockingIOError | PermissionError) and not wait:
                    return False
                raise
            if os.fstat(self._descriptor).st_nlink:
                return True
            self._close()  # its last holder has just removed it

    def write(self, content: bytes) -> None:
        """Replace the content of the file, once, while holding the lock."""
        os.ftruncate(self._descriptor, 0)
        os.write(self._descriptor, content)

    def release(self, *, remove: bool = False) -> None:
        """Give up the lock. `remove` deletes its file as well, where an open file can be deleted."""
        if self.is_held and os.name == "posix":
            if remove and os.path.exists(self.path):
                os.unlink(self.path)
            _system.flock(self._descriptor, _system.LOCK_UN)  # a command that is just starting has a copy
        self._close()

    def _close(self) -> None:
        if self.is_held:
            os.close(self._descriptor)
        self._identity = None

    renew_after_fork = _close

    def __enter__(self) -> None:
        self.acquire(wait=True)

    def __exit__(self, *_: object) -> None:
        self.release()
