"""The process that a replay starts in a command's place, so that the program has a child to wait for."""

from __future__ import annotations

import contextlib
import os

from softprobe_instrumentors.subprocess.descriptors import Descriptor
from softprobe_instrumentors.subprocess.spawn import OUTPUTS, Spawn
from softprobe_otel.instrumentor import unobserved

# Nothing of a tape reaches it but an exit code, as a number.
_LINE = 'read -r code; exit "${code:-125}"'


class StandIn:
    def __init__(self, spawn: Spawn) -> None:
        """Start it. Whatever is wanted of the command's streams must have been taken."""
        childs, self.control = Descriptor.pipe()
        spawn.hold(self.control)
        spawn.give("stdin", childs)
        self._reader = spawn.hold(Descriptor.copy_of(childs.number, private=True))  # so that no write raises SIGPIPE
        self.lifeline, childs = Descriptor.pipe()  # at its end once the process has gone
        spawn.hold(self.lifeline)
        for stream in OUTPUTS:
            spawn.give(stream, childs)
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
    def start(cls, spawn: Spawn) -> StandIn:
        with unobserved():
            return cls(spawn)

    def has_gone(self) -> bool:
        return bool(self.lifeline) and self.lifeline.read() == b""

    def exit(self, code: int | None = None) -> None:
        if self.control and code is not None:
            with contextlib.suppress(OSError):
                os.write(self.control.number, b"%d\n" % code)
        for end in (self.control, self._reader, self.lifeline):
            end.close()
