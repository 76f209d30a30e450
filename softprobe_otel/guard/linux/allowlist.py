"""What the Pythons of a run have vouched for, and where the program listens."""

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
    def __init__(self) -> None:
        self.members: set[bytes] = set()  # by their images
        self.sockets: set[str] = set()
        self.names: set[str] = set()
        self.resolving: set[int] = set()  # the threads in which Python has looked a name up
        self.commands: set[int] = set()  # by their hashes
        self.rules = Rules(())
        self._live: Counter[int] = Counter()  # for each process, the calls in it that are running for real

    def hear(self, caller: StoppedThread) -> None:
        subject, _, detail = caller.read(*caller.arguments[1:3]).decode(errors="surrogatepass").partition(" ")
        match subject:
            case "member":
                self.members.add(image_of(caller.thread))
                del self._live[caller.process]
            case "socket":
                self.sockets.add(caller.socket(int(detail)))
            case "name":
                self.names.add(dns.as_sent(detail))
                self.resolving.add(caller.thread)
            case "command":
                self.commands.add(hash(detail))
            case "rule" if detail not in self.rules.spelled:
                self.rules = Rules([*self.rules.spelled, detail])
            case "live":
                self._live[caller.process] += int(detail)

    def is_member(self, process: int) -> bool:
        return image_of(process) in self.members

    def is_live(self, caller: StoppedThread) -> bool:
        """A native library works in threads of its own, so a call that runs for real covers its whole process."""
        process = caller.process
        while caller.call.startswith("exec") and self._live[process] <= 0 and self._is_fork(process):
            process = parent_of(process)
        return self._live[process] > 0

    def _is_fork(self, process: int) -> bool:
        try:
            return self.is_member(parent_of(process))
        except OSError:
            return False

    def is_served(self, address: Address, caller: StoppedThread) -> bool:
        """Whether a process of the program listens there."""
        import psutil

        for number in {caller.process, *(child.pid for child in psutil.Process().children(recursive=True))}:
            with contextlib.suppress(OSError, psutil.Error):
                process = psutil.Process(number)
                for own in process.net_connections("all") if self.is_member(number) else ():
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
