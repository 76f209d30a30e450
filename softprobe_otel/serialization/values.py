"""Python values as JSON and back. Plain JSON stands for itself; all else is an object with one `$tag`."""

from __future__ import annotations

import collections
import dataclasses
import datetime as dt
import decimal
import enum
import fractions
import math
import operator
import pathlib
import sys
import types
import uuid
from collections.abc import Callable, Collection, Mapping
from typing import Any

from softprobe_otel.serialization.classes import class_name, find_class, restore_state, state_of
from softprobe_otel.tape.format import encode_sorted

DEEPEST = 200
REMEDY = "Use plain data, a dataclass or a pydantic model there, or wrap a function that does"
UNKEYABLE = "$untapeable"
_PLAIN = frozenset({type(None), bool})
_Sizes = dict[int, tuple[int, int, object]]  # by id: full size, own size, and the part, so that its id is not reused
_TEXTS = (str, bytes, bytearray)
_SMALL = frozenset({type(None), bool, int, float})
_FREE_EXPANSION, _MOST_EXPANSION = 10, 128 << 20  # times a value's own size, and bytes beyond that
_PART_COST, _ITEM_COST = 128, 4  # rough bytes for an encoded container, and for each item in it
_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float, str)}
_PYDANTIC_SLOTS = ("__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__")


class UnsupportedError(Exception):
    """A value cannot be encoded or rebuilt. The message names its type, or the class that is not loaded."""


def _as_text(data: bytes | bytearray) -> Any:
    """Encode bytes as text. Base64 would hide a secret from the scrubber."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return {"latin-1": data.decode("latin-1")}


def _bytes(encoded: Any) -> bytes:
    return encoded.encode() if isinstance(encoded, str) else str(encoded["latin-1"]).encode("latin-1")


def _zone(zone: dt.tzinfo | None, moment: dt.datetime | dt.time) -> Any:
    """Return the zone's key or name, which the offset in an ISO string does not give."""
    if type(zone).__name__ == "ZoneInfo" and (key := getattr(zone, "key", None)):
        return {"key": key}
    name = moment.tzname()
    offset = moment.utcoffset()
    return {"name": name} if name and offset is not None and name != dt.timezone(offset).tzname(None) else None


def _encode_moment(moment: dt.datetime | dt.time) -> Any:
    zone = _zone(moment.tzinfo, moment)
    return [moment.isoformat(), zone, moment.fold] if zone or moment.fold else moment.isoformat()


def _read_moment(kind: Any, encoded: Any) -> Any:
    text, zone, fold = encoded if isinstance(encoded, list) else (encoded, None, 0)
    moment = kind.fromisoformat(text).replace(fold=fold)
    if zone and "key" in zone:
        import zoneinfo

        return moment.replace(tzinfo=zoneinfo.ZoneInfo(zone["key"]))
    return moment.replace(tzinfo=dt.timezone(moment.utcoffset(), zone["name"])) if zone else moment


# For each class: its tag, how to encode a value, and how to read one.
_SCALARS: dict[type, tuple[str, Callable[[Any], Any], Callable[[Any], Any]]] = {
    bytes: ("$bytes", _as_text, _bytes),
    bytearray: ("$bytearray", _as_text, lambda encoded: bytearray(_bytes(encoded))),
    int: ("$int", hex, lambda encoded: int(encoded, 16)),
    float: ("$float", repr, float),
    str: (
        "$str",
        lambda text: text.encode(errors="surrogatepass").decode("latin-1"),
        lambda encoded: encoded.encode("latin-1").decode(errors="surrogatepass"),
    ),
    complex: ("$complex", repr, complex),
    decimal.Decimal: ("$decimal", str, decimal.Decimal),
    fractions.Fraction: (
        "$fraction",
        lambda f: [f.numerator, f.denominator],
        lambda pair: fractions.Fraction(*map(operator.index, pair)),
    ),
    uuid.UUID: ("$uuid", str, uuid.UUID),
    dt.datetime: ("$datetime", _encode_moment, lambda encoded: _read_moment(dt.datetime, encoded)),
    dt.time: ("$time", _encode_moment, lambda encoded: _read_moment(dt.time, encoded)),
    dt.date: ("$date", dt.date.isoformat, dt.date.fromisoformat),
    dt.timedelta: ("$timedelta", lambda d: [d.days, d.seconds, d.microseconds], lambda parts: dt.timedelta(*parts)),
    range: ("$range", lambda r: [r.start, r.stop, r.step], lambda parts: range(*parts)),
    type(pathlib.Path()): ("$path", str, pathlib.Path),
    pathlib.PurePosixPath: ("$posix_path", str, pathlib.PurePosixPath),
    pathlib.PureWindowsPath: ("$windows_path", str, pathlib.PureWindowsPath),
}
_SCALAR_READERS = {tag: read for tag, _, read in _SCALARS.values()}
_SEQUENCES: dict[type, str] = {tuple: "$tuple", set: "$set", frozenset: "$frozenset"}
_MAPPINGS: dict[type, str] = {
    collections.OrderedDict: "$ordered_dict",
    collections.Counter: "$counter",
}
_COLLECTIONS = {tag: kind for kind, tag in (_SEQUENCES | _MAPPINGS).items()}


def _pydantic_base() -> type | None:
    return getattr(sys.modules.get("pydantic.main"), "BaseModel", None)


def is_record(kind: type) -> bool:
    """Return whether a class declares that its fields are all there is to it."""
    model = _pydantic_base()
    return (
        dataclasses.is_dataclass(kind)
        or hasattr(kind, "__attrs_attrs__")
        or (model is not None and issubclass(kind, model))
        or kind is types.SimpleNamespace
        or class_name(kind) in ("subprocess:CompletedProcess", "pydantic.types:SecretStr")
    )


def _is_plain_text(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:  # a lone surrogate, as in an undecodable file name
        return False


def check_expansion(value: Any) -> None:
    """Raise UnsupportedError if JSON, which repeats a shared part wherever it occurs, would make the value vast.

    Each part is measured once, so this is quick however far the value expands.
    """
    known: _Sizes = {}
    size = _expanded_size(value, 0, known)
    if size > _MOST_EXPANSION and size > _MOST_EXPANSION + _FREE_EXPANSION * sum(own for _, own, _ in known.values()):
        raise UnsupportedError(
            f"a {type(value).__name__} whose parts are shared so often that, written out, "
            f"it would grow by over {_MOST_EXPANSION >> 20} MiB"
        )


def _expanded_size(part: Any, depth: int, known: _Sizes) -> int:
    """Return roughly how many bytes a part takes when it is written out."""
    if (address := id(part)) in known:
        return known[address][0]
    known[address] = 0, 0, part  # the encoder refuses a cycle, and what lies too deep
    own, below = len(part) if isinstance(part, _TEXTS) else _PART_COST, 0
    for item in _parts_of(part) if depth <= DEEPEST else ():
        if (kind := type(item)) in _SMALL:
            own += _ITEM_COST
        elif kind is str and len(item) < _PART_COST:
            own += _ITEM_COST + len(item)
        else:
            own += _ITEM_COST
            below += _expanded_size(item, depth + 1, known)
    known[address] = own + below, own, part
    return own + below


def _parts_of(value: Any) -> Collection[Any]:
    """Return the values that the encoder would find directly inside this one."""
    if type(value) is list:
        return value
    if isinstance(value, dict):
        return (*dict.keys(value), *dict.values(value))
    if type(value) in (set, frozenset, collections.deque) or isinstance(value, tuple):
        return tuple(value)
    if isinstance(value, BaseException):
        return (*value.args, value.__cause__, *state_of(value).values())
    return () if type(value) in _SCALARS or not is_record(type(value)) else tuple(state_of(value).values())


class Encoder:
    """Turns Python values into JSON values.

    With `as_key`, the result is for matching: equal values are encoded alike, and it need not be decodable.
    """

    def __init__(self, *, as_key: bool = False) -> None:
        self._as_key = as_key

    def encode(self, value: Any, depth: int = 0) -> Any:
        """Return `value` as JSON values. Raises UnsupportedError."""
        kind = type(value)
        if kind is str:
            if value.isascii() or _is_plain_text(value):
                return value
        elif (kind is int and -(2**63) <= value < 2**63) or kind in _PLAIN or (kind is float and math.isfinite(value)):
            return value
        if depth > DEEPEST and kind is not str:
            raise UnsupportedError(f"a {kind.__name__} that contains itself, or is nested over {DEEPEST} deep")
        if not depth:
            check_expansion(value)
        if kind is list:
            return [item if type(item) is str and item.isascii() else self.encode(item, depth + 1) for item in value]
        if kind is dict:
            return self._mapping(value, depth + 1)
        return self._tagged(value, kind, depth + 1)

    def _mapping(self, value: Mapping[Any, Any], depth: int) -> Any:
        encoded = {}
        for key, item in value.items():
            if type(key) is not str or not (key.isascii() or _is_plain_text(key)):
                pairs = [[self.encode(key, depth), self.encode(item, depth)] for key, item in value.items()]
                return {"$pairs": sorted(pairs, key=encode_sorted) if self._as_key else pairs}
            kind = type(item)
            as_it_is = item.isascii() if kind is str else kind is int and abs(item) < 2**62  # which spares most calls
            encoded["$" + key if "$" in key and key[0] == "$" else key] = item if as_it_is else self.encode(item, depth)
        return encoded

    def _tagged(self, value: Any, kind: type, depth: int) -> Any:
        if kind in _SCALARS:
            return {_SCALARS[kind][0]: _SCALARS[kind][1](value)}
        if kind in _SEQUENCES:
            items = [self.encode(item, depth) for item in value]
            return {_SEQUENCES[kind]: items if kind is tuple else sorted(items, key=encode_sorted)}
        if kind in _MAPPINGS:
            return {_MAPPINGS[kind]: self._mapping(value, depth)}
        if kind is collections.defaultdict and value.default_factory in (None, *_FACTORIES.values()):
            return {"$defaultdict": [getattr(value.default_factory, "__name__", None), self._mapping(value, depth)]}
        if kind is collections.deque:
            return {"$deque": [value.maxlen, self.encode(list(value), depth)]}
        if isinstance(value, enum.Enum):
            member = value.value if isinstance(value, enum.Flag) else value.name
            return {"$enum": [class_name(kind), member]}
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            return {"$namedtuple": [class_name(kind), self._mapping(value._asdict(), depth)]}  # type: ignore[attr-defined]
        if class_name(kind).startswith("pydantic.networks:") and hasattr(value, "_url"):
            return {"$url": [class_name(kind), str(value)]}
        if is_record(kind):
            return {"$object": [class_name(kind), self._mapping(self._fields(value), depth)]}
        return self.other(value, depth)

    def _fields(self, value: Any) -> dict[str, Any]:
        state = state_of(value)
        state.pop("__orig_class__", None)
        state.pop("__dict__", None)
        if type(value).__name__ == "SecretStr":
            return {"secret_key": value.get_secret_value()}  # under a name that is scrubbed
        if self._as_key and dataclasses.is_dataclass(value):
            return {field.name: state[field.name] for field in dataclasses.fields(value) if field.name in state}
        if self._as_key:
            state.pop("__pydantic_fields_set__", None)
        return {name: field for name, field in state.items() if field is not None or name not in _PYDANTIC_SLOTS}

    def other(self, value: Any, depth: int) -> Any:
        """Encode a value of no known type. Only an exception can be; subclasses may allow more."""
        if isinstance(value, BaseException):
            from softprobe_otel.serialization.exceptions import encode_exception

            return encode_exception(value, depth=depth, traced=not self._as_key)
        raise UnsupportedError(f"a value of type {class_name(type(value)).replace(':', '.').removeprefix('builtins.')}")


_encode_key = Encoder(as_key=True).encode


def key_of(value: Any) -> Any:
    """Encode an argument for matching. One that cannot be is marked, since `ignore` may yet leave it out."""
    try:
        return value if type(value) is str and value.isascii() else _encode_key(value)
    except UnsupportedError as error:
        return {UNKEYABLE: str(error)}


def checked_items(items: Any, kind: type = list) -> Any:
    """Return a collection's decoded items, which must be a `kind`.

    A `$range` in their place would make any number of items from a few bytes.
    """
    if type(items) is not kind:
        raise UnsupportedError(f"a collection that is filled from a {type(items).__name__}")
    return items


class Decoder:
    """Rebuilds Python values from what `Encoder` made of them."""

    def __init__(self) -> None:
        self._classes: dict[str, type] = {}

    def decode(self, encoded: Any) -> Any:
        """Return the Python value. Raises UnsupportedError."""
        kind = type(encoded)
        if kind is list:
            return [self.decode(item) for item in encoded]
        if kind is not dict:
            return encoded
        if len(encoded) == 1:
            ((tag, content),) = encoded.items()
            if tag.startswith("$") and not tag.startswith("$$"):
                return self.tagged(tag, content)
        return {key.removeprefix("$"): self.decode(item) for key, item in encoded.items()}

    def tagged(self, tag: str, content: Any) -> Any:
        """Return the value that `{tag: content}` stands for."""
        if tag in _SCALAR_READERS:
            return _SCALAR_READERS[tag](content)
        if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](checked_items(self.decode(content), dict if tag in _MAPPINGS.values() else list))
        match tag, content:
            case "$pairs", _:
                return {key: item for key, item in checked_items(self.decode(content))}  # noqa: C416 - dict() would run through a range
            case "$defaultdict", [factory, items]:
                return collections.defaultdict(_FACTORIES.get(factory), checked_items(self.decode(items), dict))
            case "$deque", [longest, items]:
                return collections.deque(checked_items(self.decode(items)), longest)
            case "$enum", [name, member]:
                members: Any = self._class(name, enum.Enum)
                return members(member) if issubclass(members, enum.Flag) else members.__members__[member]
            case "$namedtuple", [name, fields]:
                kind: Any = self._class(name, tuple)
                values = self.decode(fields)
                return tuple.__new__(kind, [values[field] for field in kind._fields])
            case "$url", [str(name), str(url)] if name.startswith("pydantic.networks:"):
                return self._class(name, getattr(sys.modules.get("pydantic.networks"), "AnyUrl", tuple))(url)
            case "$object", [name, state]:
                return self._record(name, self.decode(state))
            case "$exception", _:
                from softprobe_otel.serialization.exceptions import rebuild_exception

                return rebuild_exception(content, self)
        raise UnsupportedError(f"a value tagged {tag}")

    def _record(self, name: str, state: dict[str, Any]) -> Any:
        kind = self._class(name, object)
        if not is_record(kind):
            raise UnsupportedError(f"{name}, which is not a dataclass, an attrs class or a pydantic model")
        value: Any = types.SimpleNamespace() if kind is types.SimpleNamespace else object.__new__(kind)
        if hasattr(kind, "__pydantic_fields_set__"):
            state = dict.fromkeys(_PYDANTIC_SLOTS) | state
        elif dataclasses.is_dataclass(kind):
            if gained := [field.name for field in dataclasses.fields(kind) if field.init and field.name not in state]:
                raise UnsupportedError(f"{name} as it was before it gained {', '.join(gained)}; record again")
        elif kind.__name__ == "SecretStr":
            state = {"_secret_value": state["secret_key"]}
        restore_state(value, state)
        return value

    def _class(self, name: str, base: type) -> type:
        kind = self._classes.get(name) or find_class(name, base)
        if kind is None or not issubclass(kind, base):
            module, _, short = name.partition(":")
            raise UnsupportedError(
                f"the class {short}, which this run has not loaded. A tape never imports: "
                f"import {module} before the call, or record again if the class was renamed"
            )
        self._classes[name] = kind
        return kind
