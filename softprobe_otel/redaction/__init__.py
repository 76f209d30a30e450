"""Keeps credentials out of what is stored or sent.

The names here are for instrumentors. The core imports each from its module.
"""

from typing import TYPE_CHECKING

from softprobe_otel._util.exports import lazy_exports

if TYPE_CHECKING:
    from softprobe_otel.redaction.outgoing import (
        placeholders_in_header as placeholders_in_header,
        placeholders_in_text as placeholders_in_text,
        placeholders_in_value as placeholders_in_value,
    )
    from softprobe_otel.redaction.placeholders import (
        MARK as MARK,
        PLACEHOLDER as PLACEHOLDER,
        for_literal as for_literal,
    )
    from softprobe_otel.redaction.prompts import (
        PASSWORD_ON_STDIN as PASSWORD_ON_STDIN,
        is_secret_answer as is_secret_answer,
    )
    from softprobe_otel.redaction.secret_names import (
        Secrecy as Secrecy,
        hides_variable as hides_variable,
        is_secret_variable as is_secret_variable,
        secrecy as secrecy,
    )
    from softprobe_otel.redaction.signatures import (
        forget_signatures as forget_signatures,
        note_signature as note_signature,
        signing_of as signing_of,
        verdict as verdict,
    )
    from softprobe_otel.redaction.source_text import is_hard_coded as is_hard_coded
    from softprobe_otel.redaction.stand_ins import is_made_up as is_made_up
    from softprobe_otel.redaction.values import (
        is_distinctive as is_distinctive,
        is_opaque as is_opaque,
        is_stand_in as is_stand_in,
    )
else:
    __all__, __getattr__ = lazy_exports(
        __name__,
        {
            ".outgoing": "placeholders_in_header placeholders_in_text placeholders_in_value",
            ".placeholders": "MARK PLACEHOLDER for_literal",
            ".prompts": "PASSWORD_ON_STDIN is_secret_answer",
            ".secret_names": "Secrecy hides_variable is_secret_variable secrecy",
            ".values": "is_distinctive is_opaque is_stand_in",
            ".signatures": "forget_signatures note_signature signing_of verdict",
            ".stand_ins": "is_made_up",
            ".source_text": "is_hard_coded",
        },
    )
