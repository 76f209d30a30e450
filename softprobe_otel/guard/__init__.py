"""Decides about connections and processes that no instrumentor tapes.

The names here are for instrumentors. The core imports each from its module.
"""

from typing import TYPE_CHECKING

from softprobe_otel._util.exports import lazy_exports

if TYPE_CHECKING:
    from softprobe_otel.config.rules import Rules as Rules
    from softprobe_otel.guard.addresses import (
        Address as Address,
        covers as covers,
        hosts_in as hosts_in,
        internet_address as internet_address,
        names_in as names_in,
        resolve_host as resolve_host,
        unix_address as unix_address,
    )
    from softprobe_otel.guard.leftover_work import (
        guarding_leftover_work as guarding_leftover_work,
        work_ended as work_ended,
        work_started as work_started,
    )
    from softprobe_otel.guard.linux.allowlist_client import (
        allow as allow,
        allow_once as allow_once,
        is_filter_active as is_filter_active,
        register_process as register_process,
    )
    from softprobe_otel.guard.linux.write_broker import (
        BROKERED_CALLS as BROKERED_CALLS,
        bind_through_broker as bind_through_broker,
        has_write_broker as has_write_broker,
        with_broker_fallback as with_broker_fallback,
    )
    from softprobe_otel.guard.refusals import command_line as command_line, refusal as refusal
else:
    __all__, __getattr__ = lazy_exports(
        __name__,
        {
            "softprobe_otel.config.rules": "Rules",
            ".addresses": "Address covers hosts_in internet_address names_in resolve_host unix_address",
            ".leftover_work": "guarding_leftover_work work_ended work_started",
            ".linux.allowlist_client": "allow allow_once is_filter_active register_process",
            ".linux.write_broker": "BROKERED_CALLS bind_through_broker has_write_broker with_broker_fallback",
            ".refusals": "command_line refusal",
        },
    )
