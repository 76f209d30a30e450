"""The process that a replay starts in a command's place, so that the program has a child to wait for."""

from __future__ import annotations

import contextlib
import os

from softprobe_instrumentors.subprocess.descriptors import Descriptor
from softprobe_instrumentors.subprocess.spawn import OUTPUTS, Spawn
from softprobe_otel.instrumentor import unobserved

# Nothing of a tape reaches it but an exit code, as a number.
_LINE = 'read -r code; exit "${code:-125}"'


class DummyProcess:
    """A shell that does nothing but exit with the code that it is sent."""

    def __init__(self, spawn: Spawn) -> None:
        """Start it. Whatever is wanted of the command's streams must have been taken."""
        child_end, self.control = Descriptor.pipe()
        spawn.hold(self.control)
        spawn.give("stdin", child_end)
        self._reader = spawn.hold(Descriptor.copy_of(child_end.number, private=True))  # so that no write raises SIGPIPE
        self.exit_pipe, child_end = Descriptor.pipe()  # at its end once the process has gone
        spawn.hold(self.exit_pipe)
        for stream in OUTPUTS:
            spawn.give(stream, child_end)
        given = spawn.arguments
        # preexec_fn is not run. It is usually os.setsid, after which the program expects a group that it may kill.
        session = given["start_new_session"] or given["preexec_fn"] is not None
        spawn.run(
            **dict.fromkeys(("executable", "preexec_fn", "cwd", "uid", "gid", "gids")),
            args=["/bin/sh", "-c", _LINE],
            shell=False,
            env={},
            close_fds=True,
            pass_fds=(),
            start_new_session=session,
            process_group=-1 if session else given["process_group"],
        )

    @classmethod
    def start(cls, spawn: Spawn) -> DummyProcess:
        """Start the dummy process in place of the command."""
        with unobserved():
            return cls(spawn)

    def has_gone(self) -> bool:
        """Return whether the process ended without being told to."""
        return bool(self.exit_pipe) and self.exit_pipe.read() == b""

    def exit(self, code: int | None = None) -> None:
        """Make the process exit with `code`, or with 125 if there is none."""
        if self.control and code is not None:
            with contextlib.suppress(OSError):
                os.write(self.control.number, b"%d\n" % code)
        for end in (self.control, self._reader, self.exit_pipe):
            end.close()
