"""The launcher's side of the seccomp filter: it installs it in a replayed program, and answers its notifications.

docs/guard.md says when there is no filter.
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
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from softprobe_otel._util.threads import start_thread_with_signals_blocked
from softprobe_otel.config.policy import Policy
from softprobe_otel.filesystem.native.entries import use_of
from softprobe_otel.guard.absence import NETWORK_UNGUARDED
from softprobe_otel.guard.linux import seccomp
from softprobe_otel.guard.linux.kernel import image_of, needs_privileges
from softprobe_otel.guard.linux.path_calls import PATH_CALLS
from softprobe_otel.shared_state.run_state import Failed, Noted

if TYPE_CHECKING:
    import subprocess

    from softprobe_otel.guard.linux.guarded_run import GuardedRun
    from softprobe_otel.guard.linux.path_redirect import PathRedirect
    from softprobe_otel.guard.linux.syscall_policy import SyscallPolicy


class SeccompSupervisor:
    """Filters a replayed program's system calls, and has a `SyscallPolicy` decide each.

    The launcher either calls `start`, or forks and calls `install_filter` in the child and `begin` in the parent.
    """

    def __init__(self, run: GuardedRun, command: Sequence[str] = ()) -> None:
        self._run = run
        self._listener = -1
        self._own_image = b""
        self._policy: SyscallPolicy | None = None
        self._working = _thread.allocate_lock()
        self._is_active = run.plan.is_isolated
        if self._is_active and (obstacle := _obstacle([*command[:1], *_programs_in_rules(run)])):
            self._is_active = False
            run.run_state.post(Noted(f"{NETWORK_UNGUARDED}: {obstacle}"))
        self._redirect: PathRedirect | None = None
        if self._is_active:
            self._near, self._far = _socket.socketpair()
            if any(map(use_of, run.tape.entries)) and not run.tape.setup.writes_anywhere:
                from softprobe_otel.guard.linux import path_redirect

                self._redirect = path_redirect.PathRedirect(run)

    def start(self, command: Sequence[str], env: Mapping[str, str]) -> subprocess.Popen[bytes]:
        """Start a command under the filter."""
        import subprocess  # which a launcher that forks needs only later

        if not self._is_active:
            return subprocess.Popen(command, env=env, close_fds=False)
        self._own_image = image_of(os.getpid())
        self.begin()
        program = subprocess.Popen(command, env=env, close_fds=False, preexec_fn=self.install_filter)  # noqa: PLW1509
        import softprobe_otel.guard.linux.syscall_policy  # noqa: F401  (now, while the program is busy starting)

        return program

    def install_filter(self) -> None:
        """Filter the calling child process, and send the listener to its parent."""
        if self._is_active:
            self._near.close()
            if (listener := seccomp.install(with_paths=self._redirect is not None)) >= 0:
                ancillary = _socket.SOL_SOCKET, _socket.SCM_RIGHTS, listener.to_bytes(4, sys.byteorder)
                self._far.sendmsg([b"."], [ancillary], seccomp.UNFILTERED_FLAGS)
                os.close(listener)
            else:
                os.write(self._far.fileno(), b".")
            self._far.close()

    def begin(self) -> None:
        """Start the thread that answers the kernel's notifications."""
        if self._is_active:
            self._working.acquire()
            start_thread_with_signals_blocked(self._work)

    def _work(self) -> None:
        try:
            word, ancillary, *_ = self._near.recvmsg(1, _socket.CMSG_SPACE(4), _socket.MSG_CMSG_CLOEXEC)
            if ancillary:
                self._listener = int.from_bytes(ancillary[0][2], sys.byteorder)
                self._answer(self._near.fileno())
            elif word:
                self._run.run_state.post(
                    Noted(f"{NETWORK_UNGUARDED}: the kernel refused the filter, as it does beneath another listener")
                )
        except Exception as error:
            self._run.run_state.post(Failed(f"the launcher could not go on guarding the program: {error!r}"))
            if self._listener >= 0:  # closed, it fails each call that would otherwise wait for ever
                os.close(self._listener)
                self._listener = -1
        finally:
            self._working.release()

    def _answer(self, *alarms: int) -> None:
        """Answer notifications until one of `alarms` is readable, or the last filtered process has gone."""
        waiting = _watching(self._listener, *alarms)
        while waiting.poll() == [(self._listener, select.POLLIN)]:
            with contextlib.suppress(OSError):  # the thread that asked is no longer waiting
                notification = seccomp.receive(self._listener)
                if notification.call not in PATH_CALLS:
                    seccomp.answer(self._listener, notification, self._decide(notification))
                elif self._redirect:
                    self._redirect.answer(self._listener, notification)
                else:
                    seccomp.answer(self._listener, notification, None)

    def _decide(self, notification: seccomp.SeccompNotification) -> int | None:
        if self._policy is None:
            with contextlib.suppress(OSError):
                if image_of(notification.thread) == self._own_image:  # the launcher's fork, about to become the command
                    return None
            from softprobe_otel.guard.linux.syscall_policy import SyscallPolicy

            self._policy = SyscallPolicy(self._run)
        return self._policy.decide(notification)

    def end(self) -> None:
        """Report what is outstanding and stop answering, once the program has ended."""
        if not self._is_active:
            return
        self._near.shutdown(_socket.SHUT_RDWR)
        with self._working, contextlib.closing(self._near), contextlib.closing(self._far):
            self._redirect = None  # the shadow tree is about to go
            if self._policy:
                self._policy.finish()
            if self._listener >= 0:
                if not any(events & select.POLLHUP for _, events in _watching(self._listener).poll(0)):
                    self._stay_behind()
                os.close(self._listener)

    def _stay_behind(self) -> None:
        """Fork a daemon that answers for the processes that outlive the program.

        With nobody to ask, the kernel would refuse everything to a server that a live command has left running.
        """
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


def _programs_in_rules(run: GuardedRun) -> list[str]:
    rules = Policy.of(run.plan.options).live_and_fallback
    return [rule.removeprefix("process:").split()[0] for rule in rules if rule.startswith("process:")]


def _obstacle(programs: Sequence[str]) -> str | None:
    """Return why the filter cannot be used, or None."""
    if sys.platform != "linux":
        return "only Linux has the filter that prevents it"
    if not seccomp.is_supported():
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
