"""The launchers put this folder first on PYTHONPATH, so that no Python beneath them can run the program unseen.

It may run in an interpreter that lacks softprobe-otel, or is too old for it.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
import types

_HERE = os.path.dirname(os.path.abspath(__file__))


def _join_the_run() -> None:
    folder = os.environ.get("OTEL_PYTHON_SOFTPROBE_RUN")
    if not folder:
        return
    try:
        from softprobe_otel.launch.boot import boot
    except Exception as error:
        if not _stands_aside(folder) and "_OTEL_PYTHON_SOFTPROBE_ASKED_LIVE" not in os.environ:
            _refuse(folder, sys.executable + " cannot import softprobe_otel (" + str(error) + ")")
    else:
        boot()


def _stands_aside(folder: str) -> bool:
    """Return whether this is a runner or a build tool, and set it up. That needs only the standard library."""
    package = sys.modules["_softprobe_bootstrap"] = types.ModuleType("_softprobe_bootstrap")
    package.__path__ = [os.path.dirname(_HERE)]
    try:
        role = importlib.import_module("_softprobe_bootstrap.roles").role()
        importlib.import_module("_softprobe_bootstrap.runners").stand_aside(role, folder)
    except Exception:  # which site would only print, before it went on to the program
        return False
    return role in ("runner", "build_tool")


def _refuse(folder: str, cause: str) -> None:
    problem = cause + "; install it beside the program\n"
    try:
        with open(os.path.join(folder, "unjoined"), "a", encoding="utf-8") as unjoined:
            unjoined.write(problem)
    except OSError:
        sys.stderr.write("softprobe-otel: " + problem)
    os._exit(2)


def _run_the_hidden_sitecustomize() -> None:
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
_join_the_run()
_run_the_hidden_sitecustomize()
