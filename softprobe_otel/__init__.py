"""Record one real run of an unmodified agent, and replay it with no network, credentials or side effects.

PYTEST_DONT_REWRITE: or else pytest warns when a launcher has imported its plugin's package before it.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from softprobe_otel.conversation.messages import Message, ToolCall
    from softprobe_otel.conversation.trajectory import ModelTurn, Trajectory, read_trajectory
    from softprobe_otel.diagnostics import MissDiagnostic
    from softprobe_otel.episodes.context import get_episode_context
    from softprobe_otel.episodes.episode import Episode, build_closure_report
    from softprobe_otel.errors import (
        RecordingError,
        ReplayMissError,
        SoftprobeError,
        TapeError,
        UnsupportedForkError,
        UntapeableValueError,
        UnusedEntriesError,
        UsageError,
    )
    from softprobe_otel.evaluation.api import evaluate, evaluate_async
    from softprobe_otel.evaluation.results import EvaluationOutcome, EvaluationReceipt, EvaluationResult
    from softprobe_otel.filesystem.workspaces.seeded import Workspace, create_workspace, reset_environment
    from softprobe_otel.report.comparison import Comparison, compare_tapes
    from softprobe_otel.report.steps import FieldDifference, Step
    from softprobe_otel.runs.api import episode
    from softprobe_otel.shared_state.closure import ClosureReport, save_closure_report
    from softprobe_otel.tape.reader import load_tape
    from softprobe_otel.tape.tape import Tape, empty_tape
    from softprobe_otel.tape.writer import save_tape
    from softprobe_otel.wrappers.decorator import tool
    from softprobe_otel.wrappers.functions import (
        wrap_child_process,
        wrap_fs,
        wrap_http_client,
        wrap_mcp_call,
        wrap_tool_call,
    )

__all__ = [
    "ClosureReport",
    "Comparison",
    "Episode",
    "EvaluationOutcome",
    "EvaluationReceipt",
    "EvaluationResult",
    "FieldDifference",
    "Message",
    "MissDiagnostic",
    "ModelTurn",
    "RecordingError",
    "ReplayMissError",
    "SoftprobeError",
    "Step",
    "Tape",
    "TapeError",
    "ToolCall",
    "Trajectory",
    "UnsupportedForkError",
    "UntapeableValueError",
    "UnusedEntriesError",
    "UsageError",
    "Workspace",
    "build_closure_report",
    "compare_tapes",
    "create_workspace",
    "empty_tape",
    "episode",
    "evaluate",
    "evaluate_async",
    "get_episode_context",
    "load_tape",
    "read_trajectory",
    "reset_environment",
    "save_closure_report",
    "save_tape",
    "tool",
    "wrap_child_process",
    "wrap_fs",
    "wrap_http_client",
    "wrap_mcp_call",
    "wrap_tool_call",
]

# Searched in this order on a name's first use, so that importing the package costs nothing.
_HOMES = (
    "errors",
    "tape.tape",
    "tape.reader",
    "tape.writer",
    "episodes.context",
    "shared_state.closure",
    "wrappers.decorator",
    "wrappers.functions",
    "episodes.episode",
    "runs.api",
    "filesystem.workspaces.seeded",
    "evaluation.results",
    "evaluation.api",
    "conversation.trajectory",
    "report.comparison",
)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for home in _HOMES if name in __all__ else ():
            from softprobe_otel._util.io_patchers import real_file_system

            with real_file_system():
                module = importlib.import_module(f"{__name__}.{home}")
            if name in vars(module):
                globals()[name] = value = vars(module)[name]
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
