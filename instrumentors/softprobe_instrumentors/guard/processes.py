"""Processes that reach the system without having been served or taped. A fork is the program itself, and is free."""

import os
from collections.abc import Callable
from typing import Any

from softprobe_instrumentors.guard.verdict import Patcher, Wrap, before, guarding_episode, is_called_from, judge
from softprobe_otel.guard import allow_once, command_line, is_filter_active
from softprobe_otel.instrumentor import Category, unobserved

_KIND = Category.CHILD_PROCESS


def check_process(command: Any, library: str) -> None:
    """Raise if a process may not start. `command` is a line for the shell, or a list of words."""
    episode = None if is_called_from("platform.") else guarding_episode()  # model SDKs run `uname -p` that way
    if episode is None and not is_filter_active():
        return
    line = command_line(command)
    if episode is not None:
        program = os.path.basename(line.partition(" ")[0])
        judge(episode, _KIND.value, line, f"process:{program}", library, lambda rules: rules.cover(_KIND, line))
    allow_once("command", line)


def _exec(path: Any, argv: Any, *_: Any) -> None:
    with unobserved():
        exists = isinstance(path, int) or os.path.exists(path)
    if exists:  # execvp tries each folder of PATH
        check_process(argv, "os")


def _patch_fork_exec(wrap: Wrap, module: Any) -> None:
    """Patch `fork_exec`, which raises no audit event."""
    wrap(module, "fork_exec", before(lambda _, argv=None, *__: check_process(argv, "_posixsubprocess")))


def _patch_interpreters(wrap: Wrap, module: Any) -> None:
    """No patch of ours is in another interpreter, so it is as free as another process."""
    wrap(module, "create", before(lambda *_, **__: check_process("subinterpreter", "concurrent.interpreters")))


EVENTS: dict[str, Callable[..., None]] = {
    "subprocess.Popen": lambda _, argv, *__: check_process(argv, "subprocess"),
    "os.system": lambda command: check_process(command, "os"),
    "os.posix_spawn": lambda _, argv, *__: check_process(argv, "os"),
    "os.spawn": lambda _, __, argv, *___: check_process(argv, "os"),
    "os.startfile": lambda path, *_: check_process([path], "os"),
    "os.exec": _exec,
}
PATCHERS: dict[str, Patcher] = {
    "_posixsubprocess": _patch_fork_exec,
    "_interpreters": _patch_interpreters,
    "_xxsubinterpreters": _patch_interpreters,  # its name before Python 3.13
}
