import gc
import os
import signal
import sys
import threading

import hypothesis
import pytest

import softprobe_otel as sp
from softprobe_otel.episodes.instrumentation import instrumented
from support.programs import Program
from support.world import World

hypothesis.settings.register_profile("quick", derandomize=True, max_examples=100, deadline=None, database=None)
hypothesis.settings.load_profile("quick")

# With every SDK loaded, one full collection takes about 0.4 s. gc.freeze() would hide objects from the clock's patch.
gc.set_threshold(*gc.get_threshold()[:2], 1000)
# Many container images switch the cache off, and then each worker compiles every SDK and test module again.
sys.dont_write_bytecode = False

# A shell starts a background job with SIGINT ignored, and the programs that tests interrupt would inherit that.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

for name in list(os.environ):
    if name.startswith(("OTEL_", "SOFTPROBE_")) or name.lower().endswith("_proxy"):
        del os.environ[name]


# Folders whose tests are about other things than the patching of files.
KEEPING_FILES_PATCHED = {"commands", "conversation", "divergence", "http_clients", "importing", "redaction", "tracing"}


@pytest.fixture(scope="module", autouse=True)
def files_stay_patched(request):
    """Saves each episode a search of all loaded modules. Other instrumentors still come and go with each."""
    with instrumented(["files"] if request.path.parent.name in KEEPING_FILES_PATCHED else []):
        yield


@pytest.fixture
def world():
    with World() as server:
        yield server


@pytest.fixture
def tape(tmp_path):
    return tmp_path / "run.tape"


@pytest.fixture
def program(tmp_path):
    return lambda source: Program(tmp_path, source)


@pytest.fixture
def round_trip(world, tape):
    """Records `action()`, replays it with the world unreached, and returns both results."""

    def both(action, **options):
        with sp.episode(tape, mode="record", **options):
            recorded = action()
        with world.unreached(), sp.episode(tape, mode="replay", strict=True):
            return recorded, action()

    return both


@pytest.fixture
def busy_thread():
    """A thread in the application's own code, which might be the one that changes a tool's arguments."""
    ended = threading.Event()
    (thread := threading.Thread(target=lambda: ended.wait())).start()  # noqa: PLW0108
    yield
    ended.set()
    thread.join()
