"""The one table of what other packages are to us. `stack.py` finds the frames that it is applied to.

What an instrumentor knows of its own library's internals stays with that instrumentor.
"""

from __future__ import annotations


class Packages:
    """A set of modules, given as names with spaces between them. Test one with `module in packages`.

    A name stands for that module and all below it. One that ends in `*` is a prefix.
    """

    def __init__(self, names: str, *others: Packages) -> None:
        own = (name[:-1] if name.endswith("*") else f"{name}." for name in names.split())
        self._prefixes: tuple[str, ...] = (*own, *(prefix for other in others for prefix in other._prefixes))

    def __contains__(self, module: object) -> bool:
        return f"{module}.".startswith(self._prefixes)


OURS = Packages("softprobe_otel softprobe_instrumentors")
PATCH_LAYER = Packages("wrapt", OURS)  # what our patches put between a caller and its library
DEBUGGERS = Packages("bdb debugpy pydevd* _pydev*")
CONSOLES = Packages("bdb pdb code")  # their prompts are for whoever is looking into the run

# Clock readings and random draws.
READ_FOR_THEIR_CALLER = Packages("""
    random uuid tempfile _strptime email gzip zipfile tarfile dataclasses functools contextlib copy unittest.mock
    pydantic pydantic_settings attr attrs msgspec wrapt jinja2 arrow pendulum dateutil pytz humanize shortuuid
    django.utils.timezone uuid_utils langchain_core.utils.uuid softprobe_instrumentors softprobe_otel.filesystem
""")
READ_FOR_BOOKKEEPING = Packages(
    """
    softprobe_otel opentelemetry logfire sentry_sdk ddtrace posthog langsmith langfuse genai_prices
    loguru structlog rich tqdm pytest _pytest pytest_* pluggy xdist execnet hypothesis coverage freezegun time_machine
    httpx* httpcore* h2 urllib3 requests aiohttp websockets anyio trio uvloop grpc uvicorn gunicorn hypercorn
    tenacity backoff stamina filelock cryptography OpenSSL oauthlib
    botocore.auth botocore.compat botocore.endpoint botocore.retries botocore.retryhandler botocore.useragent
    IPython ipykernel jupyter_client ray dask distributed mcp fastmcp
    """,
    DEBUGGERS,
)
TRACERS = Packages("agents.tracing")
AGENT_FRAMEWORKS = Packages("""
    langchain* langgraph pydantic_ai pydantic_graph agents llama_index crewai autogen* smolagents google.adk litellm
    dspy haystack semantic_kernel strands agno
""")

TIMER_PLUMBING = Packages(
    "threading queue concurrent.futures multiprocessing.pool multiprocessing.queues contextlib asyncio uvloop anyio "
    "trio gevent wrapt softprobe_instrumentors.timers softprobe_instrumentors.clock softprobe_instrumentors.strands "
    "softprobe_instrumentors.threads softprobe_otel.episodes.strands softprobe_otel.episodes.context"
)
# These keep books, and also decide by the clock whether a token or a cached answer is still good.
EXPIRE_BY_THE_CLOCK = Packages("http.cookiejar aiohttp.cookiejar oauthlib.oauth2 mcp fastmcp httpx_auth httpx_oauth")

# Files. The first read the program's code, or look for its parts, on behalf of whoever calls them.
CODE_FINDERS = Packages("""
    linecache inspect traceback pkgutil zipimport site sysconfig runpy doctest pdb bdb
    platform mimetypes zoneinfo._tzpath ctypes.util importlib.metadata importlib._bootstrap_external
    _frozen_importlib_external unittest.loader multiprocessing.util multiprocessing.connection multiprocessing.spawn
    multiprocessing.forkserver multiprocessing.heap
""")
# These call what the program has handed them, which may be a bare os.remove. Whatever lies behind them has no say.
DISPATCHERS = Packages("""
    threading weakref concurrent.futures asyncio.events multiprocessing.pool multiprocessing.process unittest.case
    _pytest.fixtures
""")
DEVELOPER_TOOLS = Packages(
    "_pytest pytest_cov xdist coverage hypothesis importlib_metadata pkg_resources executing stack_data rich.traceback "
    "griffe debugpy pydevd* _pydev*"
)
OUR_FILE_USERS = Packages("""
    softprobe_otel.tape softprobe_otel.report softprobe_otel.evaluation softprobe_otel.tracing softprobe_otel.filesystem
    softprobe_otel.redaction softprobe_otel.matching softprobe_otel.shared_state.closure softprobe_otel._util.fs
""")
# These hold the built-in file functions in order to reach the real disk.
USERS_OF_REAL_FILES = Packages("""
    softprobe_instrumentors.files softprobe_otel.filesystem softprobe_otel.launch softprobe_otel.guard
    softprobe_otel.bootstrap softprobe_otel.runs importlib._bootstrap* _frozen_importlib* zipimport
""")
LOGGERS = Packages("logging")
# What these write through a handle that is older than a replay stays real.
LOG_WRITERS = Packages("loguru structlog", LOGGERS)
REPORT_WRITERS = Packages("pytest_* IPython ipykernel opentelemetry", DEVELOPER_TOOLS)

# Processes.
POPEN_PLUMBING = Packages("subprocess os", PATCH_LAYER)
PROCESS_PLUMBING = Packages("subprocess asyncio anyio contextlib", PATCH_LAYER)
MACHINE_PROBES = Packages("platform ctypes.util uuid sysconfig _osx_support _aix_support debugpy.server.api")
QUEUE_PLUMBING = Packages("queue asyncio.queues multiprocessing.queues", PATCH_LAYER)
WORKER_STARTERS = Packages("anyio.to_process django.utils.autoreload execnet.gateway_io werkzeug._reloader")
PROCESS_POOLS = Packages("multiprocessing concurrent joblib loky")
