"""Clears up after a supervisor that is killed outright, as by SIGKILL, and so cannot do it itself."""

import contextlib
import os
from collections.abc import Sequence

# It reads the program's id, a line when that has ended, and a line when the run has. Input that ends early is a death.
_SCRIPT = """
read -r program && { read -r _ || kill -KILL "$program"; }
read -r _ && exit
for folder; do
    command -p mv "$folder" "$folder-ended" && folder=$folder-ended
    command -p chmod -R u+rwx "$folder"
    command -p rm -rf "$folder"
done
"""


class CleanupWatchdog:
    """An idle shell in a process group of its own. It kills the program, as the signal would have with no launcher."""

    def __init__(self, folders: Sequence[str]) -> None:
        """`folders` are the run's temporary ones."""
        self._shell = self._line = -1
        if not hasattr(os, "posix_spawn"):
            return
        listening, self._line = os.pipe()
        quiet = [(os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_WRONLY, 0) for stream in (1, 2)]
        with contextlib.suppress(OSError):
            self._shell = os.posix_spawn(
                "/bin/sh",
                ["sh", "-c", _SCRIPT, "softprobe-otel", *folders],
                {},
                file_actions=[(os.POSIX_SPAWN_DUP2, listening, 0), *quiet],
                setpgroup=0,
            )
        os.close(listening)

    def watch(self, program: int) -> None:
        """Name the process to kill if the supervisor dies."""
        self._tell(b"%d\n" % program)

    def program_ended(self) -> None:
        """Stop watching the program, whose id may now go to another process."""
        self._tell(b"\n")

    def let_go(self) -> None:
        """Close the pipe. A forked child must, since its copy would hide the supervisor's death."""
        line, self._line = self._line, -1
        if line >= 0:
            os.close(line)

    def dismiss(self) -> None:
        """Tell the watchdog that the run has ended in order, and wait for it to exit."""
        self._tell(b"\n\n\n")
        self.let_go()
        if self._shell > 0:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(self._shell, 0)

    def _tell(self, lines: bytes) -> None:
        with contextlib.suppress(OSError):
            os.write(self._line, lines)
