"""Begins, joins, seals and judges a run. This is the one place where features are assembled.

The names here are for instrumentors. The core imports each from its module.
"""

from typing import TYPE_CHECKING

from softprobe_otel._util.exports import lazy_exports

if TYPE_CHECKING:
    from softprobe_otel.bootstrap.environment import as_text as as_text
    from softprobe_otel.runs.children import (
        command_environment as command_environment,
        is_part_of_program as is_part_of_program,
        is_worker as is_worker,
        joining_environment as joining_environment,
    )
    from softprobe_otel.runs.propagation import (
        JobWithContext as JobWithContext,
        JoinOnUnpickle as JoinOnUnpickle,
        WorkerContext as WorkerContext,
        leave_ended_episodes as leave_ended_episodes,
    )
    from softprobe_otel.shared_state.plan import stdin_identity as stdin_identity
    from softprobe_otel.shared_state.run_state import Joined as Joined
else:
    __all__, __getattr__ = lazy_exports(
        __name__,
        {
            "softprobe_otel.bootstrap.environment": "as_text",
            ".children": "command_environment is_part_of_program is_worker joining_environment",
            ".propagation": "JobWithContext JoinOnUnpickle WorkerContext leave_ended_episodes",
            "softprobe_otel.shared_state.plan": "stdin_identity",
            "softprobe_otel.shared_state.run_state": "Joined",
        },
    )
