"""Exceptions as JSON and back: their own class, arguments, attributes, frames and chain. No constructor runs."""

from __future__ import annotations

import builtins
import contextlib
import functools
import json
import sys
from collections.abc import Mapping
from typing import Any

import msgspec

from softprobe_otel._util import stack
from softprobe_otel._util.stack import is_own_frame
from softprobe_otel.errors import UntapeableValueError
from softprobe_otel.serialization.classes import class_name, find_class, restore_state, slots_of, state_of
from softprobe_otel.serialization.frames import encode_frames, rebuild_traceback
from softprobe_otel.serialization.values import Decoder, Encoder, UnsupportedError, check_expansion, checked_items

TRACE = "trace"  # the part of an encoded exception that says where it was raised
_DEEPEST_CAUSE = 12
_SKETCHED_BODY = 1 << 20
_VALIDATION_ERROR = "pydantic_core._pydantic_core:ValidationError"


class Sketch:
    """Stands in for an object that an exception carried and a tape cannot hold, such as an HTTP response.

    It has the object's plain attributes. Asking for any other raises.
    """

    def __init__(self, kind: str, shown: str, text: str, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self._kind, self._shown, self._text = kind, shown, text

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("text", "json") and isinstance(content := vars(self).get("content"), bytes):
            return content.decode(errors="replace") if name == "text" else lambda: json.loads(content)
        raise UntapeableValueError(
            f"a replayed exception carries a {self._kind}, whose {name!r} could not be taped. "
            "Read it inside the tool, and put it in the exception as plain data"
        )

    def __repr__(self) -> str:
        return self._shown

    def __str__(self) -> str:
        return self._text


class _Lenient(Encoder):
    """An encoder that describes what it cannot encode, so that an exception is taped whatever it carries."""

    def __init__(self, known: Mapping[str, object], depth: int, traced: bool) -> None:
        super().__init__()
        self._traced = traced
        self._known = known
        self._depth = depth

    def _tagged(self, value: Any, kind: type, depth: int) -> Any:
        for name, known in self._known.items():
            if value is known:
                return {"$known": name}
        return super()._tagged(value, kind, depth)

    def other(self, value: Any, depth: int) -> Any:
        if isinstance(value, BaseException) and self._depth < _DEEPEST_CAUSE:
            return encode_exception(value, self._known, self._depth + 1, traced=self._traced)
        return {"$sketch": [class_name(type(value)), repr(value), str(value), _plain_attributes(value)]}

    def field(self, value: Any) -> Any:
        try:
            return self.encode(value)
        except UnsupportedError:  # it contains itself
            return self.other(value, 0)


def _plain_attributes(value: object) -> dict[str, Any]:
    state = {} if isinstance(value, type) else state_of(value)
    if isinstance(content := state.get("_content"), bytes) and len(content) <= _SKETCHED_BODY:
        state["content"] = content  # the responses of httpx and requests both keep their body here
    plain = {}
    for name, attribute in state.items():
        if not name.startswith("_") and isinstance(attribute, str | int | float | bytes | None):
            with contextlib.suppress(UnsupportedError):
                plain[name] = Encoder().encode(attribute)
    return plain


def encode_exception(
    error: BaseException, known: Mapping[str, object] | None = None, depth: int = 0, *, traced: bool = True
) -> Any:
    """Return an exception as JSON values.

    `known` names live objects, such as a connection pool, that the replay will supply afresh.
    Without `traced`, the frames and the context are left out.
    """
    check_expansion(error)  # before its message, which would repeat the same parts
    encoder = _Lenient(known or {}, depth, traced)
    slots = slots_of(type(error))
    state = {name: value for name, value in state_of(error).items() if value is not None or name not in slots}
    encoded = {
        "classes": [class_name(kind) for kind in type(error).__mro__ if issubclass(kind, BaseException)],
        "message": Encoder().encode(message_of(error)),
        "args": [encoder.field(argument) for argument in error.args],
        "attributes": {name: encoder.field(value) for name, value in state.items()},
    }
    if encoded["classes"][0] == _VALIDATION_ERROR:
        encoded["args"] = [error.title, encoder.field(error.errors(include_url=False))]  # type: ignore[attr-defined]
    if error.__cause__ is not None and depth < _DEEPEST_CAUSE:
        encoded["cause"] = encoder.other(error.__cause__, 0)
    if traced:
        encoded[TRACE] = {"frames": encode_frames(error.__traceback__), "suppressed": error.__suppress_context__}
        if depth < _DEEPEST_CAUSE and (context := _encode_context(error, encoder)) is not None:
            encoded[TRACE]["context"] = context
    return {"$exception": encoded}


def _encode_context(error: BaseException, encoder: _Lenient) -> Any:
    """Return the context that a traceback shows: itself, or where it is to be found."""
    context = error.__context__
    if context is None or context is error.__cause__:
        return None if context is None else "cause"
    if error.__suppress_context__:
        return None
    callers = (frame for frame in stack.callers() if not is_own_frame(frame))
    if context.__traceback__ and context.__traceback__.tb_frame in callers:
        return "caller"  # the program was handling it when it made the call
    places = [at for at, argument in enumerate(error.args) if argument is context]
    return places[0] if places else encoder.other(context, 0)


def message_of(error: BaseException) -> str:
    """Return an exception's text, which is empty if its `__str__` fails."""
    try:
        return str(error)
    except Exception:
        return ""


def rebuild_exception(encoded: dict[str, Any], decoder: Decoder) -> BaseException:
    """Return the exception that `encode_exception` described, without running its constructor."""
    lenient = decoder if isinstance(decoder, _Sketching) else _Sketching({})
    args = tuple(checked_items(lenient.decode(encoded["args"])))
    names = encoded["classes"]
    if names[0] == _VALIDATION_ERROR and "pydantic_core" in sys.modules:
        return _with_chain(_validation_error(*args), encoded, lenient)
    error = _blank_exception(names, args, lenient.decode(encoded["message"]))
    BaseException.args.__set__(error, args)  # type: ignore[attr-defined]
    for name, value in encoded["attributes"].items():
        with contextlib.suppress(AttributeError):  # a group's members are read-only, and already set
            restore_state(error, {name: lenient.decode(value)})
    return _with_chain(error, encoded, lenient)


def _with_chain(error: BaseException, encoded: dict[str, Any], decoder: Decoder) -> BaseException:
    """Give an exception its cause, context and frames."""
    set_field = functools.partial(BaseException.__setattr__, error)
    if "cause" in encoded:
        set_field("__cause__", _as_exception(decoder.decode(encoded["cause"])))
    if trace := encoded.get(TRACE):
        match trace.get("context"):
            case "cause":
                context = error.__cause__
            case "caller":
                context = sys.exception()
            case int(at):
                context = _as_exception(error.args[at])
            case other:
                context = _as_exception(decoder.decode(other))
        set_field("__context__", context)
        set_field("__suppress_context__", bool(trace["suppressed"]))
        # While the program is handling another exception, `raise` makes that the context.
        replaced = context if sys.exception() not in (None, context) else None
        set_field("__traceback__", rebuild_traceback(trace["frames"], replaced))
    return error


def _as_exception(value: Any) -> BaseException | None:
    return value if isinstance(value, BaseException) else None


def _blank_exception(names: list[str], args: tuple[Any, ...], message: str) -> BaseException:
    for position, name in enumerate(names):
        kind = find_class(name, BaseException)
        if kind is None:
            continue
        if position:
            # Its own class is not loaded, so no `except` clause can name it; a namesake keeps the message and bases.
            module, _, qualified = names[0].partition(":")
            members = {"__module__": module, "__qualname__": qualified, "__str__": lambda _: message}
            kind = type(qualified.rpartition(".")[2], (kind,), members)
        builtin = next(base for base in kind.__mro__ if vars(builtins).get(base.__name__) is base)
        with contextlib.suppress(TypeError):  # an extension's class, which only its own constructor can make
            made: BaseException = builtin.__new__(
                kind, *(_members(args) if issubclass(kind, BaseExceptionGroup) else ())
            )
            return made
    raise UnsupportedError(f"{names[0]}, which is not an exception")


def _members(args: tuple[Any, ...]) -> tuple[Any, ...]:
    if any(isinstance(argument, range) for argument in args):  # which the group would expand
        raise UnsupportedError("an exception group that is filled from a range")
    return args


def _validation_error(title: str, errors: list[dict[str, Any]]) -> BaseException:
    core = sys.modules["pydantic_core"]
    details = [{"type": e["type"], "loc": e["loc"], "input": e["input"], "ctx": e.get("ctx", {})} for e in errors]
    for detail, recorded in zip(details, errors, strict=True):
        try:
            core.PydanticKnownError(detail["type"], detail["ctx"] or None)
        except (KeyError, TypeError):
            detail["type"] = core.PydanticCustomError(recorded["type"], recorded["msg"], recorded.get("ctx"))
    made: BaseException = core.ValidationError.from_exception_data(title, details)
    return made


class _Sketching(Decoder):
    def __init__(self, known: Mapping[str, object]) -> None:
        super().__init__()
        self._known = known

    def tagged(self, tag: str, content: Any) -> Any:
        if tag == "$known":
            return self._known.get(content)
        if tag == "$sketch":
            return Sketch(content[0], content[1], content[2], checked_items(self.decode(content[3]), dict))
        return super().tagged(tag, content)


def dump_exception(error: BaseException, known: Mapping[str, object] | None = None) -> bytes:
    """Return an exception as JSON bytes. `known` names live objects that `load_exception` will be given."""
    return msgspec.json.encode(encode_exception(error, known))


def load_exception(data: bytes, known: Mapping[str, object] | None = None) -> BaseException:
    """Rebuild an exception from the bytes of `dump_exception`."""
    return rebuild_exception(msgspec.json.decode(data)["$exception"], _Sketching(known or {}))


def recorded_message(data: bytes) -> str:
    """Return the text of the exception in the bytes of `dump_exception`."""
    message = Decoder().decode(msgspec.json.decode(data)["$exception"]["message"])
    return message if isinstance(message, str) else ""
