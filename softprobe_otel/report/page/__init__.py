"""One HTML file that shows a tape or a comparison. Taped text is only ever data in it."""

from __future__ import annotations

import base64
import hashlib
import string
from importlib import resources

import msgspec

from softprobe_otel.conversation.trajectory import Trajectory
from softprobe_otel.report.comparison import Comparison
from softprobe_otel.report.page.contents import contents_of

_SCRIPTS = ("text.js", "data.js", "messages.js", "detail.js", "timeline.js", "sheets.js", "app.js")


def render_page(shown: Trajectory | Comparison) -> bytes:
    """Return a tape or a comparison as one self-contained HTML file."""

    def read(name: str) -> str:
        return resources.files(__name__).joinpath(name).read_text(encoding="utf-8")

    style, script = read("page.css"), "\n".join(map(read, _SCRIPTS))
    policy = f"default-src 'none'; base-uri 'none'; style-src {_hash(style)}; script-src {_hash(script)}"
    page = string.Template(read("page.html")).substitute(policy=policy, style=style, script=script, data="\0")
    # With no "<" in it, the data cannot end its element.
    return msgspec.json.encode(contents_of(shown)).replace(b"<", b"\\u003c").join(page.encode().split(b"\0"))


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
