"""Plumbing that knows nothing of tapes.

The names here are for instrumentors. The core imports each from its module.
"""

from typing import TYPE_CHECKING

from softprobe_otel._util.exports import lazy_exports

if TYPE_CHECKING:
    from softprobe_otel._util.audit import listen_to_audit_events as listen_to_audit_events
    from softprobe_otel._util.clock import (
        is_travelling as is_travelling,
        real_time as real_time,
        steady_ns as steady_ns,
    )
    from softprobe_otel._util.forks import (
        renew_in_forked_children as renew_in_forked_children,
        wait_for_our_imports as wait_for_our_imports,
    )
    from softprobe_otel._util.in_place_patches import InPlacePatch as InPlacePatch, patch_in_place as patch_in_place
    from softprobe_otel._util.locks import ForkSafeLock as ForkSafeLock, LockRank as LockRank
    from softprobe_otel._util.native_types import Unlocked as Unlocked, set_special_method as set_special_method
    from softprobe_otel._util.packages import (
        CONSOLES as CONSOLES,
        DEBUGGERS as DEBUGGERS,
        LOG_WRITERS as LOG_WRITERS,
        LOGGERS as LOGGERS,
        MACHINE_PROBES as MACHINE_PROBES,
        OURS as OURS,
        PATCH_LAYER as PATCH_LAYER,
        POPEN_PLUMBING as POPEN_PLUMBING,
        PROCESS_POOLS as PROCESS_POOLS,
        QUEUE_PLUMBING as QUEUE_PLUMBING,
        READ_FOR_BOOKKEEPING as READ_FOR_BOOKKEEPING,
        REPORT_WRITERS as REPORT_WRITERS,
        TIMER_PLUMBING as TIMER_PLUMBING,
        USERS_OF_REAL_FILES as USERS_OF_REAL_FILES,
    )
    from softprobe_otel._util.real_os import private_copy as private_copy
    from softprobe_otel._util.stack import (
        callers as callers,
        calling_frame as calling_frame,
        first_caller_outside as first_caller_outside,
        frames_from as frames_from,
        is_library as is_library,
        library_callers as library_callers,
        module_of as module_of,
        thread_stacks as thread_stacks,
    )
    from softprobe_otel._util.unobserved import is_unobserved as is_unobserved
    from softprobe_otel._util.waiting import call_in_loop as call_in_loop, running_loop as running_loop
else:
    __all__, __getattr__ = lazy_exports(
        __name__,
        {
            ".audit": "listen_to_audit_events",
            ".clock": "is_travelling real_time steady_ns",
            ".forks": "renew_in_forked_children wait_for_our_imports",
            ".in_place_patches": "InPlacePatch patch_in_place",
            ".locks": "ForkSafeLock LockRank",
            ".native_types": "Unlocked set_special_method",
            ".packages": "CONSOLES DEBUGGERS LOGGERS LOG_WRITERS MACHINE_PROBES OURS PATCH_LAYER "
            "POPEN_PLUMBING PROCESS_POOLS QUEUE_PLUMBING READ_FOR_BOOKKEEPING REPORT_WRITERS "
            "TIMER_PLUMBING USERS_OF_REAL_FILES",
            ".real_os": "private_copy",
            ".stack": "callers calling_frame first_caller_outside frames_from is_library "
            "library_callers module_of thread_stacks",
            ".unobserved": "is_unobserved",
            ".waiting": "call_in_loop running_loop",
        },
    )
