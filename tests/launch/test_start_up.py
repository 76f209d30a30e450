"""What a start does not import, and that it leaves other libraries as they are."""

import sys

import pytest

import softprobe_otel as sp
from support.programs import CLI, run

pytestmark = pytest.mark.interpreter

REGISTER = (sys.executable, "-m", "softprobe_otel.register")
NEVER = (
    "aiohttp anyio brotli google grpc http httpx multiprocessing packaging psutil rich sqlite3 "
    "tomllib yaml zstandard opentelemetry.instrumentation opentelemetry.sdk opentelemetry.trace "
    "softprobe_otel.conversation softprobe_otel.evaluation softprobe_otel.http.exchange "
    "softprobe_otel.tracing.pipeline softprobe_otel.filesystem.view softprobe_instrumentors.subprocess.start"
)
NOT_ON_REPLAY = "filelock softprobe_otel.tape.exporter"
NOT_IN_A_SUPERVISOR = "wrapt importlib.metadata softprobe_otel.episodes.gate softprobe_otel.redaction.scrubber"
# Writes the modules of the command's own process, however that ends.
SPYING_CLI = """
import os, sys
from softprobe_otel.cli.main import main

def leave(status, leave=os._exit):
    os.write(2, " ".join(sys.modules).encode())
    leave(status)

os._exit = leave
leave(main(sys.argv[1:], standalone_mode=False) or 0)
"""


def among(modules, names):
    return sorted(name for name in names.split() if name in modules.split())


def registered(folder, mode, source):
    variables = {"OTEL_PYTHON_SOFTPROBE_TAPE": "run.tape", "OTEL_PYTHON_SOFTPROBE_MODE": mode}
    result = run(*REGISTER, "-c", source, cwd=folder, env=variables)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("launcher", ["register", "cli"])
def test_a_program_that_does_nothing_imports_nothing_heavy(tmp_path, launcher):
    source = "import gc, sys; assert gc.isenabled(); print(*sys.modules)"
    for mode, unwanted in (("record", NEVER), ("replay", f"{NEVER} {NOT_ON_REPLAY}")):
        if launcher == "register":
            modules = registered(tmp_path, mode, source)
        else:
            modules = run(CLI, mode, "run.tape", "--", sys.executable, "-c", source, cwd=tmp_path).stdout
        assert among(modules, f"{unwanted} wrapt") == ["wrapt"]


def test_each_command_imports_only_what_it_needs(tmp_path):
    registered(tmp_path, "record", "pass")
    for arguments, unwanted in (
        (["--help"], f"{NEVER} {NOT_IN_A_SUPERVISOR} msgspec"),
        (["show", "run.tape"], f"{NOT_ON_REPLAY} {NOT_IN_A_SUPERVISOR} rich.console yaml"),
        (["verify", "run.tape"], f"{NEVER} {NOT_ON_REPLAY} wrapt"),
        (["replay", "run.tape", "--", sys.executable, "-c", "pass"], f"{NEVER} {NOT_ON_REPLAY} {NOT_IN_A_SUPERVISOR}"),
    ):
        result = run(sys.executable, "-c", SPYING_CLI, *arguments, cwd=tmp_path)
        assert (result.returncode, among(result.stderr, f"{unwanted} click")) == (0, ["click"]), arguments


def test_other_libraries_keep_their_own_names(tmp_path):
    source = """if True:
        import builtins, importlib.metadata, wrapt
        from opentelemetry.instrumentation.instrumentor import BaseInstrumentor, DependencyConflictError
        from opentelemetry.sdk.resources import ProcessResourceDetector

        class Picky(BaseInstrumentor):
            instrumentation_dependencies = lambda self: ["wrapt < 1"]
            _uninstrument = None

        async def answer():
            return 42

        try:
            Picky().instrument(raise_exception_on_conflict=True)
        except DependencyConflictError as error:
            print(type(error).__name__)
        print(wrapt.async_to_sync(answer)(), importlib.metadata.metadata("wrapt")["Name"], builtins.__import__)
        print(sorted(ProcessResourceDetector().detect().attributes))
    """
    plain = run(sys.executable, "-c", source, cwd=tmp_path).stdout
    assert plain.startswith("DependencyConflictError\n42 wrapt <built-in")
    assert registered(tmp_path, "record", source) == registered(tmp_path, "replay", source) == plain


@pytest.mark.slow
def test_a_first_call_is_taped_however_late_it_comes(program):
    """It imports the SDK: here in many threads at once, from within that import, and as Python shuts down."""
    start = """if True:
        import os, sys, threading, softprobe_otel as sp

        add = sp.tool("add")(lambda number: os.urandom(4).hex())
        say = lambda number, write=os.write: write(1, add(number).encode())
    """
    for calls, ending in (
        (8, "[thread.start() for thread in [threading.Thread(target=add, args=[n]) for n in range(8)]]"),
        (2, "sys.addaudithook(lambda e, a: e == 'import' and a[0] == 'opentelemetry.trace' and add(1)); say(2)"),
        (1, "last = type('Last', (), {'__del__': lambda self, say=say: say(1)})()"),
    ):
        app = program(f"{start}    {ending}")
        assert app.record().returncode == 0
        assert len(sp.load_tape(app.tape).entries) == calls


def test_the_program_may_still_choose_its_semantic_conventions(tmp_path, world):
    source = f"""if True:
        import os
        os.environ["OTEL_SEMCONV_STABILITY_OPT_IN"] = "http"
        import requests
        from opentelemetry.instrumentation.requests import RequestsInstrumentor
        from opentelemetry.sdk.trace import TracerProvider

        hook = lambda span, request: print(*span.attributes)
        RequestsInstrumentor().instrument(tracer_provider=TracerProvider(), request_hook=hook)
        requests.get("{world.url}/")
    """
    assert "http.request.method" in registered(tmp_path, "record", source).split()
