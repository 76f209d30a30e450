"""Finds out what the kernel offers without asking the package, so that a fault in its probes cannot skip a test."""

import ctypes
import functools
import os
import re
import subprocess
import sys
from pathlib import Path

_ENTER_NAMESPACES = """
import ctypes, os, pathlib, sys
libc, user, group = ctypes.CDLL(None), os.geteuid(), os.getegid()
if libc.unshare(0x10000000 | 0x40000000 | 0x20000000 | 0x20000):  # CLONE_NEWUSER, NEWNET, NEWPID and NEWNS
    sys.exit(1)
for name, text in (("setgroups", "deny"), ("uid_map", f"0 {user} 1"), ("gid_map", f"0 {group} 1")):
    pathlib.Path("/proc/self", name).write_text(text)
sys.exit(libc.mount(b"none", b"/tmp", b"tmpfs", 0, None) != 0)
"""


def _seccomp():
    """Return whether a filter can notify a listener and wait killably, which came with Linux 5.19."""
    actions = Path("/proc/sys/kernel/seccomp/actions_avail")
    release = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    return release >= (5, 19) and actions.exists() and "user_notif" in actions.read_text().split()


def _landlock():
    """Return whether landlock_create_ruleset reports version 3 or later, the first that covers truncation."""
    return ctypes.CDLL(None).syscall(*map(ctypes.c_long, (444, 0, 0, 1))) >= 3


def _namespaces():
    """Return whether this user can enter new user, network, process and mount namespaces, and mount a tmpfs there."""
    return subprocess.run([sys.executable, "-Sc", _ENTER_NAMESPACES], capture_output=True, check=False).returncode == 0


@functools.cache
def offers(feature):
    """Return whether the kernel offers "seccomp", "landlock" or "namespaces"."""
    probe = {"seccomp": _seccomp, "landlock": _landlock, "namespaces": _namespaces}[feature]
    return sys.platform == "linux" and probe()
