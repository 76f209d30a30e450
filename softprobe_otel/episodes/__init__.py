"""Decides and records the calls of one process. Start with `episode` and `gate`.

The names here are for instrumentors. The core imports each from its module.
"""

from typing import TYPE_CHECKING

from softprobe_otel._util.exports import lazy_exports

if TYPE_CHECKING:
    from softprobe_otel.episodes.call_site import without_line as without_line
    from softprobe_otel.episodes.context import (
        PropagatedContext as PropagatedContext,
        Scope as Scope,
        candidate_episodes as candidate_episodes,
        open_scope as open_scope,
        owning_replay_id as owning_replay_id,
        running as running,
        scope as scope,
    )
    from softprobe_otel.episodes.damage import as_tape_error as as_tape_error, corrupt_entry as corrupt_entry
    from softprobe_otel.episodes.own_entries import OwnEntries as OwnEntries
    from softprobe_otel.episodes.placeholder_env import placeholders_withdrawn as placeholders_withdrawn
    from softprobe_otel.episodes.strands import (
        STRAND_ATTRIBUTE as STRAND_ATTRIBUTE,
        TaskIdentity as TaskIdentity,
        branch_strand as branch_strand,
        continue_in_strand as continue_in_strand,
        current_strand as current_strand,
        owning_episode as owning_episode,
        root_strand as root_strand,
        run_in_strand as run_in_strand,
        strand_of_task as strand_of_task,
    )
    from softprobe_otel.episodes.turns import LONGEST_WAIT_S as LONGEST_WAIT_S
else:
    __all__, __getattr__ = lazy_exports(
        __name__,
        {
            ".call_site": "without_line",
            ".context": "PropagatedContext Scope candidate_episodes open_scope owning_replay_id running scope",
            ".damage": "as_tape_error corrupt_entry",
            ".own_entries": "OwnEntries",
            ".placeholder_env": "placeholders_withdrawn",
            ".strands": "STRAND_ATTRIBUTE TaskIdentity branch_strand continue_in_strand current_strand "
            "owning_episode root_strand run_in_strand strand_of_task",
            ".turns": "LONGEST_WAIT_S",
        },
    )
