"""Where in the user's own code a call was made."""

import os
from types import FrameType

from softprobe_otel._util.stack import calling_frame, frames_from, is_library

_GENERATED = ("<string>", "__init__")
_library_modules: set[str] = set()
_sites: dict[tuple[str, str, int], str] = {}


def call_site() -> str:
    """Return the application's innermost frame, as `agent.py:42 in main`, or `library` if there is none."""
    for frame in frames_from(calling_frame(1)):
        # Reading a frame's code raises an audit event, so libraries are passed over by their module's file.
        if frame.f_globals.get("__file__") not in _library_modules and (site := _site_of(frame)):
            return site
    return "library"


def _site_of(frame: FrameType) -> str | None:
    code = frame.f_code
    place = (code.co_filename, code.co_name, frame.f_lineno)
    if site := _sites.get(place):
        return site
    if type(module_file := frame.f_globals.get("__file__")) is str and is_library(module_file):
        _library_modules.add(module_file)
    elif place[:2] != _GENERATED and not is_library(place[0]):  # a dataclass's __init__ has no file
        return _sites.setdefault(place, f"{os.path.basename(place[0])}:{place[2]} in {place[1]}")
    return None


def without_line(site: str) -> str:
    """Lines move with every edit, so they must not decide which answer a call gets."""
    place, _, function = site.partition(" in ")
    return f"{place.rpartition(':')[0]} in {function}" if function else site
