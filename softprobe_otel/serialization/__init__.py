"""Python values and exceptions as JSON, and back.

The names here are for instrumentors. The core imports each from its module.
"""

from typing import TYPE_CHECKING

from softprobe_otel._util.exports import lazy_exports

if TYPE_CHECKING:
    from softprobe_otel.serialization.classes import class_name as class_name, find_class as find_class
else:
    __all__, __getattr__ = lazy_exports(
        __name__,
        {
            ".classes": "class_name find_class",
        },
    )
