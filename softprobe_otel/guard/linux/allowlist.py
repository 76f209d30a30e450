"""The calls that a run's Python processes have already checked, and the addresses where the program listens."""

from __future__ import annotations

import contextlib
import os
from collections import Counter

from softprobe_otel.config.rules import Rules
from softprobe_otel.guard.addresses import Address, internet_address, unix_address
from softprobe_otel.guard.linux import dns
from softprobe_otel.guard.linux.kernel import image_of
from softprobe_otel.guard.linux.stopped_thread import StoppedThread, parent_of


class Allowlist:
    """The supervisor's record of the sockets, names, commands and rules that Python's guard has allowed."""

    def __init__(self) -> None:
        self.joined: set[bytes] = set()  # by their images
        self.sockets: set[str] = set()
        self.names: set[str] = set()
        self.resolving: set[int] = set()  # the threads in which Python has looked a name up
        self.commands: set[int] = set()  # by their hashes
        self.rules = Rules(())
        self._live: Counter[int] = Counter()  # for each process, the calls in it that are running for real

    def read_message(self, caller: StoppedThread) -> None:
        """Add what a stopped thread has sent through `allowlist_client`."""
        subject, _, detail = caller.read(*caller.arguments[1:3]).decode(errors="surrogatepass").partition(" ")
        match subject:
            case "joined":
                self.joined.add(image_of(caller.thread))
                del self._live[caller.process]
            case "socket":
                self.sockets.add(caller.socket(int(detail)))
            case "name":
                self.names.add(dns.as_sent(detail))
                self.resolving.add(caller.thread)
            case "command":
                self.commands.add(hash(detail))
            case "rule" if detail not in self.rules.given:
                self.rules = Rules([*self.rules.given, detail])
            case "live":
                self._live[caller.process] += int(detail)

    def has_joined(self, process: int) -> bool:
        """Return whether a process is a Python that joined the run, or a fork of one."""
        return image_of(process) in self.joined

    def is_live(self, caller: StoppedThread) -> bool:
        """Return whether the caller's process is inside a call that runs for real.

        A native library works in threads of its own, so a call that runs for real covers its whole process.
        """
        process = caller.process
        while caller.call.startswith("exec") and self._live[process] <= 0 and self._is_fork(process):
            process = parent_of(process)
        return self._live[process] > 0

    def _is_fork(self, process: int) -> bool:
        try:
            return self.has_joined(parent_of(process))
        except OSError:
            return False

    def is_served(self, address: Address, caller: StoppedThread) -> bool:
        """Return whether a process of the program listens at the address."""
        import psutil

        for number in {caller.process, *(child.pid for child in psutil.Process().children(recursive=True))}:
            with contextlib.suppress(OSError, psutil.Error):
                process = psutil.Process(number)
                for own in process.net_connections("all") if self.has_joined(number) else ():
                    if isinstance(own.laddr, str):
                        path = str(own.laddr)
                        path = "\0" + path[1:] if path.startswith("@") else os.path.join(process.cwd(), path)
                        if unix_address(path) == address:
                            return True
                    elif own.laddr and own.status in (psutil.CONN_LISTEN, psutil.CONN_NONE) and not own.raddr:
                        served = internet_address(*own.laddr, is_datagram=own.status == psutil.CONN_NONE)
                        if served.place == address.place:
                            return True
        return False
