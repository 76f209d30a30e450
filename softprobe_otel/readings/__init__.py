"""Clock readings and random draws: whose they are, and how they are taped and served.

The names here are for instrumentors. The core imports each from its module.
"""

from typing import TYPE_CHECKING

from softprobe_otel._util.exports import lazy_exports

if TYPE_CHECKING:
    from softprobe_otel.readings.callers import (
        CallerKind as CallerKind,
        bookkeepers as bookkeepers,
        is_library_starting_up as is_library_starting_up,
        reading_function as reading_function,
    )
    from softprobe_otel.readings.reader import Reader as Reader
    from softprobe_otel.readings.recording import ReadingsRecorder as ReadingsRecorder
    from softprobe_otel.readings.sequence_store import (
        Read as Read,
        SequenceStore as SequenceStore,
        SequenceStores as SequenceStores,
    )
    from softprobe_otel.readings.sources import (
        WALL as WALL,
        Clock as Clock,
        Names as Names,
        Numbers as Numbers,
        Source as Source,
    )
    from softprobe_otel.readings.stored import has_every_task as has_every_task
    from softprobe_otel.readings.strands import (
        TaskIdentity as TaskIdentity,
        branch_strand as branch_strand,
        continue_in_strand as continue_in_strand,
        current_strand as current_strand,
        owning_episode as owning_episode,
        root_strand as root_strand,
        run_in_strand as run_in_strand,
        strand_of_task as strand_of_task,
    )
    from softprobe_otel.readings.zone import in_zone as in_zone
else:
    __all__, __getattr__ = lazy_exports(
        __name__,
        {
            ".callers": "CallerKind bookkeepers is_library_starting_up reading_function",
            ".reader": "Reader",
            ".recording": "ReadingsRecorder",
            ".sequence_store": "Read SequenceStore SequenceStores",
            ".sources": "Clock Names Numbers Source WALL",
            ".stored": "has_every_task",
            ".strands": "TaskIdentity branch_strand continue_in_strand current_strand owning_episode "
            "root_strand run_in_strand strand_of_task",
            ".zone": "in_zone",
        },
    )
