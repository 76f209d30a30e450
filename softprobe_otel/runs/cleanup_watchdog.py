"""Clears up after a run's owner that is killed outright, as by SIGKILL, and so cannot do it itself."""

from __future__ import annotations

import contextlib
import shlex
import sys
import threading
from collections.abc import Iterator, Sequence

from softprobe_otel._util.forks import renew_in_forked_children
from softprobe_otel._util.real_os import is_open_on, os, private_copy

_RECOVER = (
    "import sys; sys.path[:] = sys.argv[3:]; from softprobe_otel.tape.work_folder import recover_runs_of; "
    "sys.exit(not recover_runs_of(int(sys.argv[1]), sys.argv[2]))"
)
# Each line of input is a command. The input ends when the owner does, and then the shell does what is left to do.
# Until then it holds the owner's stderr, so whoever reads that to its end finds the `.partial` file in place.
# An owner that lives on has only closed its descriptors or called exec, and is waited for.
_SCRIPT = """
trap '' HUP INT TERM
finally=$1 python=$2 code=$3 owner=$4; shift 4; cd /
recover() { "$python" -I -S -B -c "$code" "$owner" "$root" "$@"; }
exec 3<&0 4>&2 2>/dev/null
(
    nl='
'
    while IFS= read -r line; do eval "$line"; done <&3
    [ "$program" ] && kill -KILL "$program"
    if [ "$root" ] && ! recover "$@"; then
        exec 4>&-
        while kill -0 "$owner"; do command -p sleep 1 || exit; done
        recover "$@"
    fi
    for folder in ${folder0:+"$folder0"} ${folder1:+"$folder1"}; do
        command -p mv "$folder" "$folder-ended" && folder=$folder-ended
        command -p chmod -R u+rwx "$folder"
        command -p rm -rf "$folder"
    done
) &
$finally
"""


class CleanupWatchdog:
    """An idle shell in a process group of its own. A process has at most one.

    If this process dies, it kills the launched program, gives each tape in progress its `.partial`, and removes the
    launcher's temporary folders. In a program it starts with the first recording and ends with the process. It is no
    child there, so the program cannot wait for it or count it.
    """

    def __init__(self) -> None:
        self._pipe = -1
        self._identity: os.stat_result | None = None
        self._recordings = self._child = 0
        self._lock = threading.RLock()
        renew_in_forked_children(self)

    def renew_after_fork(self) -> None:
        """Close the child's copy of the pipe, which would hide the owner's death."""
        if is_open_on(self._pipe, self._identity):
            os.close(self._pipe)
        self._identity, self._recordings, self._child, self._lock = None, 0, 0, threading.RLock()

    def start_as_child(self) -> None:
        """Start the shell for a supervisor, which reaps it in `dismiss`: a container may have no init to do that."""
        with self._lock, contextlib.suppress(OSError):
            self.dismiss()
            if hasattr(os, "posix_spawn"):
                self._child = self._start("wait")

    def dismiss(self) -> None:
        """End a shell that `start_as_child` started, with nothing left for it to do."""
        if child := self._child:
            self._tell("exit")
            self.renew_after_fork()
            with contextlib.suppress(ChildProcessError):
                os.waitpid(child, 0)

    @contextlib.contextmanager
    def recovering(self, root: str) -> Iterator[None]:
        """Turn the work folders under `root` into `.partial` files if this process dies during the block."""
        owner = os.getpid()
        with self._lock:
            self._recordings += 1
            self._tell(f"root={_quoted(root)}")
        try:
            yield
        finally:
            with self._lock:
                self._recordings -= os.getpid() == owner
                if os.getpid() == owner and not self._recordings:
                    self._tell("root=; exec 4>&-")  # the program may go on to close its stderr, for a reader to see

    def remove_on_death(self, folders: Sequence[str]) -> None:
        """Name a launcher's temporary folders: at most the run's own and a workspace."""
        self._tell(" ".join(f"folder{at}={_quoted(one)}" for at, one in enumerate(folders)))

    def kill_on_death(self, program: int | None) -> None:
        """Name the launched program, or with None forget it, since its id may go to another process."""
        self._tell(f"program={program or ''}")

    def _tell(self, command: str) -> None:
        """Send the shell a command. If none can be started, whoever next reads or records the tape recovers it."""
        with self._lock, contextlib.suppress(OSError):
            if not hasattr(os, "posix_spawn"):
                return
            if not is_open_on(self._pipe, self._identity) or _has_no_reader(self._pipe):
                with contextlib.suppress(ChildProcessError):  # the program may reap every child
                    os.waitpid(self._start("exit"), 0)
            os.write(self._pipe, os.fsencode(command) + b"\n")

    def _start(self, then: str) -> int:
        """Start a shell that puts the watchdog in the background and `then` waits or exits. Returns its id."""
        if is_open_on(self._pipe, self._identity):
            os.close(self._pipe)
        listening, self._pipe = os.pipe()
        self._identity = os.fstat(self._pipe)
        actions: list[tuple[object, ...]] = [
            (os.POSIX_SPAWN_DUP2, listening, 0),
            (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
            *((os.POSIX_SPAWN_CLOSE, descriptor) for descriptor in _inheritable_descriptors()),
        ]
        search_path = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
        package_parent = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
        arguments = [then, sys.executable or "", _RECOVER, str(os.getpid()), *search_path, package_parent]
        # Python may need these to start. All else stays behind, since it may hold credentials.
        variables = {name: value for name, value in os.environ.items() if name.endswith("LD_LIBRARY_PATH")}
        try:
            return os.posix_spawn(
                "/bin/sh",
                ["sh", "-c", _SCRIPT, "softprobe-otel", *arguments],
                variables,
                file_actions=actions,
                setpgroup=0,
            )
        finally:
            os.close(listening)


def _quoted(path: str) -> str:
    """Return the path as one shell word on one line."""
    return '"$nl"'.join(map(shlex.quote, path.split("\n")))


def _has_no_reader(pipe: int) -> bool:
    """Return whether the shell is gone. A write would then kill a program that does not ignore SIGPIPE."""
    poll = private_copy("select").poll()
    poll.register(pipe, 0)
    return bool(poll.poll(0))


def _inheritable_descriptors() -> Iterator[int]:
    """Yield those above stderr. The shell must not keep open a pipe that the program closes."""
    with contextlib.suppress(OSError):
        for descriptor in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):
                if descriptor > 2 and os.get_inheritable(descriptor):
                    yield descriptor


watchdog = CleanupWatchdog()
