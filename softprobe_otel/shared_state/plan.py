"""What every process of a run must know to take part in it."""

from __future__ import annotations

from typing import Any, Literal, cast

import msgspec
from msgspec import Struct

from softprobe_otel._util.real_os import os, read_file, write_file
from softprobe_otel.config.options import Options

Mode = Literal["record", "replay", "trace"]  # a run with no tape only traces

_FILE = "plan.json"


def stdin_identity() -> tuple[int, int] | None:
    """Return the device and inode of standard input, or None if it is closed."""
    try:
        status = os.fstat(0)
    except OSError:
        return None
    return status.st_dev, status.st_ino


class Plan(Struct, kw_only=True):
    """The fixed facts of a run: its mode, files, ids and options."""

    folder: str  # private to the run, and removed at its end
    mode: Mode
    temporary_folder: str  # the program's, as the run began
    tape: str | None  # None for a tape that is still only in the owner's memory
    out: str | None = None  # the tape on which a replay writes its own trajectory
    journal: str | None = None  # where the calls for a recording or for `out` are written meanwhile
    episode_id: str
    trace_id: str
    trace_context: dict[str, str] = {}  # the W3C headers of the episode's span, if the owner has made one
    started_ns: int
    started_wall_ns: int
    given: dict[str, Any]
    instrument: list[str] | None = None  # None stands for all
    folders: dict[str, str] = {}  # a worker's are its parent's; by default, each process finds its own
    more_folders: dict[str, str] = {}  # stand-ins for other paths that differ between runs, such as pytest's tmp_path
    under_pytest: bool = False  # a marked test's run
    workspace: dict[str, str] = {}  # the root, seed_root and seed_digest of the copy that `workspace` asked for
    stdin: tuple[int, int] | None = msgspec.field(default_factory=stdin_identity)  # the one that the run was given
    owner: int = msgspec.field(default_factory=os.getpid)  # the process that owns the run; all others descend from it

    @property
    def options(self) -> Options:
        """The options that the run was given."""
        return cast(Options, self.given)

    @property
    def evaluations_only(self) -> bool:
        """Whether the tape is an evaluation tape, which no other kind of call may notice."""
        return "evaluation_tape" in self.given

    @property
    def is_isolated(self) -> bool:
        """Whether the run is a replay that is cut off from the world. One of an evaluation tape is not."""
        return self.mode == "replay" and not self.evaluations_only

    def publish(self) -> None:
        """Write the plan to the run's folder. Only the first call writes, since another process may be reading."""
        if not os.path.exists(path := os.path.join(self.folder, _FILE)):
            write_file(path, msgspec.json.encode(self))

    @staticmethod
    def read(folder: str) -> Plan:
        """Read the plan that was published in a run's folder."""
        return msgspec.json.decode(read_file(os.path.join(folder, _FILE)), type=Plan)
