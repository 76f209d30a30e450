"""The launcher's side of the kernel's guard: it has a replay's program filtered, and answers the kernel's questions.

docs/guard.md says when there is none.
"""

from __future__ import annotations

import _socket
import _thread
import contextlib
import os
import select
import shutil
import signal
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from softprobe_otel.episodes.ledger import Noted
from softprobe_otel.launch import seccomp
from softprobe_otel.launch.kernel import needs_privileges
from softprobe_otel.launch.signals import start_deaf_thread

if TYPE_CHECKING:
    from softprobe_otel.episodes.run import Run
    from softprobe_otel.launch.native_guard import NativeGuard

_ABSENT = "native code could have reached the network: "


class Warden:
    """`enclose` is for the new process. The launcher calls `begin` before that process can exec, and `end` after it."""

    def __init__(self, run: Run, command: Sequence[str] = ()) -> None:
        self._run = run
        self._listener = -1
        self._guard: NativeGuard | None = None
        self._working = _thread.allocate_lock()
        self.is_posted = sys.platform == "linux" and run.plan.mode == "replay" and not run.plan.evaluations_only
        if self.is_posted and (obstacle := _obstacle([*command[:1], *_programs_let_run(run)])):
            self.is_posted = False
            run.ledger.post(Noted(_ABSENT + obstacle))
        if self.is_posted:
            self._near, self._far = _socket.socketpair()

    def enclose(self) -> None:
        if self.is_posted:
            self._near.close()
            if (listener := seccomp.install()) >= 0:
                enclosed = _socket.SOL_SOCKET, _socket.SCM_RIGHTS, listener.to_bytes(4, sys.byteorder)
                self._far.sendmsg([b"."], [enclosed], seccomp.UNASKED)
                os.close(listener)
            else:
                os.write(self._far.fileno(), b".")
            self._far.close()

    def begin(self) -> None:
        if self.is_posted:
            self._working.acquire()
            start_deaf_thread(self._work)

    def _work(self) -> None:
        try:
            word, enclosed, *_ = self._near.recvmsg(1, _socket.CMSG_SPACE(4), _socket.MSG_CMSG_CLOEXEC)
            if enclosed:
                self._listener = int.from_bytes(enclosed[0][2], sys.byteorder)
                self._answer(self._near.fileno())
            elif word:
                self._run.ledger.post(Noted(_ABSENT + "something around the launcher has a seccomp listener already"))
        finally:
            self._working.release()

    def _answer(self, *alarms: int) -> None:
        """Until one of `alarms` is readable, or the last filtered process has gone."""
        from softprobe_otel.launch.native_guard import NativeGuard

        guard = self._guard = self._guard or NativeGuard(self._run)
        waiting = _watching(self._listener, *alarms)
        while waiting.poll() == [(self._listener, select.POLLIN)]:
            with contextlib.suppress(OSError):  # the thread that asked is no longer waiting
                question = seccomp.receive(self._listener)
                seccomp.answer(self._listener, question, guard.decide(question))

    def end(self) -> None:
        if not self.is_posted:
            return
        self._near.shutdown(_socket.SHUT_RDWR)
        with self._working, contextlib.closing(self._near), contextlib.closing(self._far):
            if self._guard:
                self._guard.conclude()
                if not any(events & select.POLLHUP for _, events in _watching(self._listener).poll(0)):
                    self._stay_behind()
                os.close(self._listener)

    def _stay_behind(self) -> None:
        """With nobody to ask, the kernel would refuse everything to a server that a live command has left running."""
        with contextlib.suppress(OSError):
            if not os.fork():
                try:
                    os.setsid()
                    os.chdir("/")
                    signal.signal(signal.SIGTERM, signal.SIG_DFL)
                    os.closerange(0, self._listener)
                    os.closerange(self._listener + 1, os.sysconf("SC_OPEN_MAX"))
                    self._answer()
                finally:
                    os._exit(0)


def _watching(*descriptors: int) -> select.poll:
    waiting = select.poll()
    for descriptor in descriptors:
        waiting.register(descriptor, select.POLLIN)
    return waiting


def _programs_let_run(run: Run) -> list[str]:
    rules = [*run.plan.options.get("live", ()), *run.plan.options.get("fallback", ())]
    return [rule.removeprefix("process:").split()[0] for rule in rules if rule.startswith("process:")]


def _obstacle(programs: Sequence[str]) -> str | None:
    """What would keep the warden from its work, or the program from its own."""
    if not seccomp.is_offered():
        return "this kernel cannot ask the launcher, which needs Linux 5.19 on x86-64 or AArch64"
    if not os.path.exists(f"/proc/self/task/{os.getpid()}"):
        return "/proc does not show the launcher"
    with contextlib.suppress(OSError), open("/proc/sys/kernel/yama/ptrace_scope", "rb") as setting:
        if int(setting.read()) > (1 if os.geteuid() else 2):
            return "kernel.yama.ptrace_scope keeps the launcher from looking into the program"
    for program in programs:
        if needs_privileges(shutil.which(program) or ""):
            return f"{program} needs privileges, which it could not gain beneath the kernel's guard"
    return None
