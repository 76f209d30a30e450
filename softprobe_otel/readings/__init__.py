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
        name_of as name_of,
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
    from softprobe_otel.readings.timers import Timer as Timer, Timers as Timers
    from softprobe_otel.readings.zone import in_zone as in_zone, local_zone as local_zone, restore_zone as restore_zone
else:
    __all__, __getattr__ = lazy_exports(
        __name__,
        {
            ".callers": "CallerKind bookkeepers is_library_starting_up name_of reading_function",
            ".reader": "Reader",
            ".recording": "ReadingsRecorder",
            ".sequence_store": "Read SequenceStore SequenceStores",
            ".sources": "Clock Names Numbers Source WALL",
            ".stored": "has_every_task",
            ".timers": "Timer Timers",
            ".zone": "in_zone local_zone restore_zone",
        },
    )
