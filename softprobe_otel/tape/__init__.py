"""The tape: its format, payload store, journal, reader and exporter.

The names here are for instrumentors. The core imports each from its module.
"""

from typing import TYPE_CHECKING

from softprobe_otel._util.exports import lazy_exports

if TYPE_CHECKING:
    from softprobe_otel.tape.format import (
        MISSED as MISSED,
        End as End,
        Pair as Pair,
        Response as Response,
        Setup as Setup,
        Size as Size,
        encode_sorted as encode_sorted,
    )
    from softprobe_otel.tape.spool import BLOCK as BLOCK, cut as cut, unpack_sizes as unpack_sizes
else:
    __all__, __getattr__ = lazy_exports(
        __name__,
        {
            ".format": "End MISSED Pair Response Setup Size encode_sorted",
            ".spool": "BLOCK cut unpack_sizes",
        },
    )
