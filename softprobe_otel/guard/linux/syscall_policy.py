"""Decides, in the launcher, about each connection, send and new program that the kernel has stopped.

What Python does was judged by the guard in its own process, and is allowlisted. What is left is native code's.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from softprobe_otel.bootstrap.environment import BUILD_TOOL
from softprobe_otel.bootstrap.roles import invocation, is_python, role_of
from softprobe_otel.config.policy import Policy
from softprobe_otel.config.rules import Rules
from softprobe_otel.guard.absence import NETWORK_UNGUARDED
from softprobe_otel.guard.addresses import Address, covers, names_in, resolve_host
from softprobe_otel.guard.linux import dns
from softprobe_otel.guard.linux.allowlist import Allowlist
from softprobe_otel.guard.linux.corked_sockets import CorkedSockets
from softprobe_otel.guard.linux.kernel import needs_privileges
from softprobe_otel.guard.linux.stopped_thread import StoppedThread, executable_of, parent_of, words_of
from softprobe_otel.guard.refusals import command_line, refusal
from softprobe_otel.shared_state.closure import Dependency, Provider
from softprobe_otel.shared_state.run_state import Event, Failed, Missed, Noted, UntapedDependency
from softprobe_otel.tape.format import Category

if TYPE_CHECKING:
    from softprobe_otel.guard.linux.guarded_run import GuardedRun
    from softprobe_otel.guard.linux.seccomp import SeccompNotification

# Services of this machine that the C library, a display's or a driver asks by itself.
_SYSTEM = (
    r"/dev/log$|@?/tmp/\.(X11|ICE)-unix/|@?/tmp/dbus-|/tmp/nvidia-|@cuda-|/var/lib/(sss|samba)/"
    r"|(/var)?/run/(systemd/(userdb|journal|notify|machine)|avahi-daemon|nslcd|samba|uuidd|nvidia-|dbus|\.heim_org)"
    r"|/run/user/\d+/(wayland-|pulse/|pipewire-|at-spi/|bus$)"
)
# These would look a name up unseen. Turned away, the C library asks DNS itself.
_RESOLVERS = r"(/var)?/run/(nscd|systemd/resolve)/"
_PROBE = r"(\S*/)?(uname|hostname|getconf|nproc|lscpu|ldd|ldconfig|ld-[\w.-]+)( -[\w-]+| [A-Z_]+)*( 2>\S+)?"
_SITE = "native code"
_PROCESS = Category.CHILD_PROCESS


class SyscallPolicy:
    """Applies a run's rules to the system calls of native code, and reports those that it refuses."""

    def __init__(self, run: GuardedRun) -> None:
        self._run, self._policy = run, Policy.of(run.plan.options)
        self._launcher = os.getpid()
        self._allowlist = Allowlist()
        self._released: set[int] = set()  # the processes that a joined Python has rightly turned into other programs
        self._peers: dict[str, Address] = {}  # of the datagram sockets that are connected
        self._looked_up: dict[str, set[str]] = {}  # the names that native code was let ask for, and their numbers
        self._datagram_verdicts: dict[
            tuple[str, Address], bool
        ] = {}  # what became of a socket's first datagram to a place
        self._name_servers: set[str] = set()
        self._posted: list[Event] = []
        self._announced: set[str] = set()
        self._deferred_misses: dict[Address, list[Event]] = {}  # for refused places where the program may yet listen
        self._corked = CorkedSockets()
        self._is_over = False

    def decide(self, notification: SeccompNotification) -> int | None:
        """Return the error to fail a call with, or None to let it go ahead."""
        caller = StoppedThread(notification)
        try:
            if caller.call == "pwrite":
                with contextlib.suppress(OSError):
                    self._allowlist.read_message(caller)
                return 0
            if caller.call.startswith("exec"):
                return None if self._may_start(caller) else errno.EACCES
            return None if self._may_send(caller) else errno.ECONNREFUSED
        except OSError as error:  # it has gone, has named nonsense, or may not be looked into
            if isinstance(error, PermissionError):
                self._post(Noted(f"{NETWORK_UNGUARDED}: the launcher may not look into one of the run's processes"))
            return None
        except Exception as error:
            self._post(Failed(f"a native {caller.call} could not be judged, and was refused: {error!r}"))
            return errno.EACCES

    def _may_start(self, caller: StoppedThread) -> bool:
        has_joined = self._allowlist.has_joined(caller.thread)
        if not os.path.isfile(program := caller.program()):
            return True  # execvp tries each folder of PATH
        if has_joined or (not is_python(program) and self._is_unjoined_python(caller)):
            line = command_line(caller.command())
            is_allowlisted = hash(line) in self._allowlist.commands or self._allowlist.rules.cover(_PROCESS, line)
            if not (is_allowlisted or self._allowlist.is_live(caller) or re.fullmatch(_PROBE, line)):
                # Its arguments may hold secrets that only the program knows of.
                name = os.path.basename(next((word for word in line.split() if "=" not in word), program).lstrip("("))
                if not self._judge(caller, _PROCESS.value, name, lambda rules: rules.cover(_PROCESS, line)):
                    return False
            self._released.add(caller.process)
        if needs_privileges(program):
            path = os.path.join(os.path.realpath(os.path.dirname(program)), os.path.basename(program))
            self._post(Noted(f"{path} ran without its privileges; to give it those, add --live process:{path}"))
        return True

    def _may_send(self, caller: StoppedThread) -> bool:
        if caller.call == "sendto" and not (caller.arguments[4] or self._peers):
            return True
        if (socket := caller.socket()) in self._allowlist.sockets:
            return True
        for named, content in caller.messages():
            if caller.call == "connect" and named and named.is_datagram:
                self._peers[socket] = named  # this sends nothing, and the C library does it to sort addresses
                return self._connect_datagrams(caller, named)
            if address := named or self._peers.get(socket):
                is_allowed: bool | None
                if not self._allowlist.has_joined(caller.thread) and not self._is_unjoined_python(caller):
                    return True
                if address.is_datagram and address.port == dns.PORT:
                    self._name_servers.add(address.host)
                    is_allowed = self._may_look_up(caller, dns.name_in(caller.read(content, dns.LONGEST)))
                elif (
                    is_allowed := self._allowlist.is_live(caller) or self._datagram_verdicts.get((socket, address))
                ) is None:
                    is_allowed = self._may_reach(caller, address)
                    if address.is_datagram:
                        self._datagram_verdicts[socket, address] = is_allowed
                if not is_allowed or (address.is_datagram and not self._corked.uncork(caller)):
                    return False
        return True

    def _connect_datagrams(self, caller: StoppedThread, address: Address) -> bool:
        """Cork a UDP socket that is being connected to a place that it may not reach."""
        allowlist, cover = self._allowlist, functools.partial(self._cover, address=address)
        if (
            address.port in (0, dns.PORT)
            or self._is_over
            or not (allowlist.has_joined(caller.thread) or self._is_unjoined_python(caller))
            or allowlist.is_live(caller)
            or cover(allowlist.rules)
            or (provider := self._verdict(cover)) == "live"
            or (address.is_this_machine and allowlist.is_served(address, caller))
        ):
            return self._corked.uncork(caller)
        _, events = self._describe(caller, "SOCKET", str(address), provider)
        self._corked.cork(caller, functools.partial(self._post, *events))
        return True

    def _may_look_up(self, caller: StoppedThread, asked: str) -> bool:
        allowlist, names = self._allowlist, [Address(name) for name in dns.without_search_domains(asked)]
        if asked.endswith(".arpa") and caller.thread in allowlist.resolving:
            return True
        if allowlist.is_live(caller) or any(name.is_this_machine for name in names):
            return True
        allowlisted = [name for name in names if name.host in allowlist.names or covers(allowlist.rules, name)]
        wanted = allowlisted or [
            name for name in names if self._verdict(functools.partial(covers, address=name)) == "live"
        ]
        for name in wanted:
            self._looked_up.setdefault(name.host, set())
        shortest = min(names, key=lambda name: len(name.host))
        return bool(wanted) or self._judge(
            caller, "SOCKET", shortest.host, lambda rules: any(covers(rules, name) for name in names)
        )

    def _may_reach(self, caller: StoppedThread, address: Address) -> bool:
        allowlist = self._allowlist
        if re.match(_SYSTEM, address.host):
            return True
        if re.match(_RESOLVERS, address.host):
            return caller.thread in allowlist.resolving
        if address.port == dns.PORT and address.host in self._name_servers:  # for an answer that was too long
            return True
        if self._cover(allowlist.rules, address):
            return True
        if allowlist.is_served(address, caller):
            self._deferred_misses.pop(
                address, None
            )  # ZeroMQ and others may connect first, and try again until it listens
            return True
        return self._judge(caller, "SOCKET", str(address), lambda rules: self._cover(rules, address), address)

    def _cover(self, rules: Rules, address: Address) -> bool:
        if local := re.search(r"/\.s\.PGSQL\.(\d+)$", address.host):  # where libpq goes when it is given no host
            return covers(rules, address) or covers(rules, Address("localhost", int(local[1])))
        if covers(rules, address):
            return True
        names = [] if rules is self._policy.mute or not address.port else [*self._looked_up, *names_in(rules)]
        return any(covers(rules, address._replace(host=name)) and self._leads_to(name, address) for name in names)

    def _leads_to(self, name: str, address: Address) -> bool:
        """Return whether a name may have resolved to the address.

        The answer that the program got is not seen, and a large service gives each client other public addresses.
        """
        import ipaddress

        if Address(name).is_number:
            return False
        if name in self._looked_up and ipaddress.ip_address(address.host).is_global:
            return True
        numbers = self._looked_up.get(name, set())
        if address.host not in numbers:
            numbers |= resolve_host(name)
        return address.host in numbers

    def _is_unjoined_python(self, caller: StoppedThread) -> bool:
        """Return whether a caller that has not joined the run is a Python of the program, and so should have."""
        process = caller.process
        if self._is_over or not is_python(executable_of(process)) or _role_of(process) != "program":
            return False
        while process != self._launcher:
            if process <= 1:  # an orphan, which only a command that was allowed to start could rightly have left
                return not self._released
            if process in self._released or _is_build_tool(process):
                return False
            process = parent_of(process)
        return True

    def _verdict(self, cover: Callable[[Rules], bool]) -> Provider:
        return self._policy.for_untaped(cover, replaying=True)

    def _judge(
        self,
        caller: StoppedThread,
        category: str,
        target: str,
        cover: Callable[[Rules], bool],
        address: Address | None = None,
    ) -> bool:
        provider = self._verdict(cover)
        operation, events = self._describe(caller, category, target, provider)
        if provider == "unsupported":
            if operation not in self._announced and not self._is_over:
                self._announced.add(operation)  # a client may try again for ever, and the summary would never come
                with contextlib.suppress(OSError):
                    os.write(2, f"softprobe-otel: refused {operation!a}\n".encode())
            if address and (address.port is None or address.is_this_machine):
                self._deferred_misses.setdefault(address, events)
                return False
        self._post(*events)
        return provider == "live"

    def _describe(
        self, caller: StoppedThread, category: str, target: str, provider: Provider
    ) -> tuple[str, list[Event]]:
        """Return the name of a native call, and the events that report it."""
        target, has_joined = self._scrubbed(target), self._allowlist.has_joined(caller.thread)
        library = caller.library() if has_joined else executable_of(caller.process)
        operation = f"{target} via {library}"
        events: list[Event] = [UntapedDependency(Dependency(category, operation, provider, _SITE, ""))]
        if provider == "live" and self._run.plan.out:
            events.append(Noted(f"{operation} cannot be taped, so a replay of the new tape needs the same rule"))
        elif provider == "unsupported":
            rule = f"{'socket' if category == 'SOCKET' else 'process'}:{target}"
            unjoined = f"{library} did not join the run, and was refused {target}; install softprobe-otel in it"
            events.append(
                Missed(refusal(category, operation, _SITE, library, rule)) if has_joined else Failed(unjoined)
            )
        return operation, events

    def finish(self) -> None:
        """Report the deferred misses. What the program has left running is still judged, but no longer reported."""
        self._corked.finish()
        for events in self._deferred_misses.values():
            self._post(*events)
        self._is_over = True

    def _scrubbed(self, text: str) -> str:
        from softprobe_otel.redaction.scrubber import Scrubber
        from softprobe_otel.redaction.secrets import Secrets
        from softprobe_otel.tape.fields import Fields

        setup = self._run.tape.setup
        secrets = Secrets(Fields([*setup.redact, *self._run.plan.options.get("redact", ())]), setup)
        secrets.refresh()
        return Scrubber(secrets).scrub_text(text)

    def _post(self, *events: Event) -> None:
        for event in events:
            if event not in self._posted and not self._is_over:
                self._posted.append(event)
                self._run.run_state.post(event)


def _role_of(process: int) -> str:
    return role_of(*invocation(words_of(process, "cmdline")[1:]))


def _is_build_tool(process: int) -> bool:
    is_told = f"{BUILD_TOOL}=1" in words_of(process, "environ")
    return is_told or (is_python(executable_of(process)) and _role_of(process) == "build_tool")
