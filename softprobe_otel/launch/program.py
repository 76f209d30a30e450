"""Runs a script, a module or a string as Python itself would, inside a new run."""

import builtins
import importlib.machinery
import os
import pkgutil
import runpy
import sys
import types

from softprobe_otel._util.stack import callers
from softprobe_otel.bootstrap.environment import RUN
from softprobe_otel.bootstrap.roles import role_of
from softprobe_otel.errors import UsageError
from softprobe_otel.launch.boot import abort, begin_run, take_part

_kept_alive: list[types.ModuleType] = []


def run_as_main(usage: str | None) -> None:
    """Run the program that sys.argv names as `__main__`, inside a run."""
    arguments = sys.argv[1:]
    if arguments[:1] in (["-h"], ["--help"]):
        print(usage)
        return
    try:
        option, target = _aim(arguments)
        _enter_run(role_of(option if option != "folder" else "", target))
    except Exception as error:
        abort(error)
    # runpy's public functions put the old __main__ back at the end, when threads and atexit handlers still need it.
    _kept_alive.append(sys.modules["__main__"])
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    try:
        _run(main, option, target)
    except SystemExit:
        raise
    except BaseException:
        hook = sys.excepthook
        ours = (__file__, next(callers()).f_code.co_filename, "<frozen runpy>")

        def without_our_frames(
            kind: type[BaseException], raised: BaseException, trace: types.TracebackType | None
        ) -> None:
            while trace is not None and trace.tb_frame.f_code.co_filename in ours:
                trace = trace.tb_next
            hook(kind, raised.with_traceback(trace), trace)

        sys.excepthook = without_our_frames
        raise


def _aim(arguments: list[str]) -> tuple[str, str]:
    """Set sys.argv and sys.path for the program."""
    option = arguments.pop(0) if arguments[:1] in (["-m"], ["-c"]) else ""
    if not arguments or (not option and arguments[0].startswith("-")):
        raise UsageError("name a program: python -m softprobe_otel.register (SCRIPT | -m MODULE | -c CODE) [ARGUMENTS]")
    target = arguments[0]
    if not option and not os.path.exists(target):
        raise UsageError(f"cannot run {target}: no such file")
    sys.argv[:] = [option or target, *arguments[1:]]
    if not option and pkgutil.get_importer(target) is not None:  # a folder or a zip file
        sys.path[: int(not sys.flags.safe_path)] = [os.path.abspath(target)]
        return "folder", target
    if option != "-m" and not sys.flags.safe_path:
        sys.path[0] = "" if option else os.path.dirname(os.path.realpath(target))
    return option, target if option else os.path.abspath(target)  # a workspace is about to become the working folder


def _enter_run(role: str) -> None:
    if folder := os.environ.get(RUN):
        take_part(folder, role)
    else:
        begin_run(role)


def _run(main: types.ModuleType, option: str, target: str) -> None:
    if option in ("-m", "folder"):
        name = target if option == "-m" else "__main__"
        runpy._run_module_as_main(name, alter_argv=option == "-m")  # type: ignore[attr-defined]
    elif option == "-c":
        exec(compile(target, "<string>", "exec"), vars(main))
    else:
        main.__file__ = path = os.path.abspath(target)
        main.__loader__ = loader = importlib.machinery.SourceFileLoader("__main__", path)
        exec(compile(loader.get_data(path), path, "exec"), vars(main))
