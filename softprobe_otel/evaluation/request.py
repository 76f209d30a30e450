"""The request of an evaluation: its types, its validation and its normal form."""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from softprobe_otel.errors import UsageError
from softprobe_otel.tape.format import encode_sorted

# Raise it with any change to the prompt, the schema or what an answer means: older tapes then stop matching.
CONTRACT = "softprobe.evaluation/v1"
_MAX_DEPTH = 200
_TOO_DEEP = f"it is nested more than {_MAX_DEPTH} deep, or holds itself"

Name = Annotated[str, Meta(min_length=1, max_length=256)]
Probability = Annotated[float, Meta(ge=0, le=1)]
Dollars = Annotated[float, Meta(ge=0, le=1e9)]


class _Strict(Struct, forbid_unknown_fields=True, gc=False):
    pass


class _Question(_Strict, tag_field="kind"):
    instructions: str


class Boolean(_Question, tag="boolean"):
    """A question that is answered with true or false."""


class Choice(_Question, tag="choice"):
    """A question that is answered with the label of one criterion."""

    criteria: dict[str, str]


class Score(_Question, tag="score"):
    """A question that is answered with one of its levels, which run from lowest to highest."""

    levels: list[str]


Question = Boolean | Choice | Score


class Policy(_Strict):
    """The model to ask, the confidence to require, and the cost limits."""

    provider: Name
    model: Name
    threshold: Probability
    backend: Literal["structured_llm"] = "structured_llm"
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    evaluation_cost_limit: Dollars | None = None
    run_cost_limit: Dollars | None = None


class Request(_Strict):
    """The validated arguments of `evaluate`."""

    site_id: Name
    state: Any
    questions: dict[str, Question]
    policy: Policy


class Normalised(NamedTuple):
    """A copy of a request, which the caller's later changes do not reach."""

    request: Request
    plain: dict[str, Any]  # as JSON values, with the defaults and the contract filled in
    encoded: bytes


def normalise(given: Any) -> Normalised:
    """Validate and copy a request, or raise a UsageError that names the bad field."""
    try:
        request = msgspec.convert(given, Request)
    except msgspec.ValidationError as error:
        raise _malformed(error, given) from None
    try:
        fields = _as_json(request)
        plain = {"contract": CONTRACT, "params": fields}  # `params` is where the json:PATH of a field starts
        encoded = encode_sorted(plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise _not_json(request, error) from None
    request.state = fields["state"]
    # These searches are quick, and spare most states the walk.
    has_null = encoded.count(b"null") > sum(value is None for value in fields["policy"].values())
    if has_null or encoded.count(b"{") + encoded.count(b"[") > _MAX_DEPTH:
        _check_values(request.state)
    return Normalised(request, plain, encoded)


def _as_json(value: Any) -> Any:
    return msgspec.to_builtins(value, str_keys=True, order="deterministic", enc_hook=_dump_model)


def _dump_model(value: Any) -> Any:
    if not hasattr(value, "model_dump"):
        raise TypeError(f"it holds a value of type {type(value).__name__}")
    return value.model_dump(mode="json")


def _not_json(request: Request, error: Exception) -> UsageError:
    cause = _TOO_DEEP if isinstance(error, RecursionError) else error
    for name in ("site_id", "questions", "policy"):
        try:
            encode_sorted(getattr(request, name))
        except ValueError:
            return _bad(f"{name} is not JSON: {cause}")
    return _bad(f"state is not JSON: {cause}")


def _check_values(state: Any) -> None:
    """Reject NaN and infinity, which would be encoded as null, and nesting too deep to read back from a tape."""
    level = [state]
    for _ in range(_MAX_DEPTH + 1):
        below: list[Any] = []
        for value in level:
            if isinstance(value, dict | list | tuple):
                below += value.values() if isinstance(value, dict) else value
            elif isinstance(value, float) and not math.isfinite(value):
                raise _bad(f"state is not JSON: it holds {value}")
        if not (level := below):
            return
    raise _bad(f"state is not JSON: {_TOO_DEEP}")


def _bad(problem: str) -> UsageError:
    return UsageError(f"bad evaluation request: {problem}")


def _malformed(error: msgspec.ValidationError, given: Any) -> UsageError:
    problem, _, place = str(error).partition(" - at `")
    place = re.sub(r"\$\.?|`", "", place)
    if "questions[...]" in place:  # msgspec does not say which
        name = next(name for name, question in given["questions"].items() if not _is_question(question))
        place = place.replace("questions[...]", f"questions.{name}").replace("[...]", "")
    if place.endswith(".kind"):
        problem += "; a kind is boolean, choice or score"
    problem = problem.replace("Object contains ", "").replace("Object missing", "missing")
    return _bad(f"{place + ': ' if place else ''}{problem[0].lower()}{problem[1:]}")


def _is_question(given: Any) -> bool:
    try:
        msgspec.convert(given, Question)
    except msgspec.ValidationError:
        return False
    return True


def read_request(path: Path, data: bytes) -> Normalised:
    """Parse the bytes of a JSON request file, or raise a UsageError that names `path`."""
    try:
        return normalise(json.loads(data, object_pairs_hook=_without_repeats))
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        repeated = Counter(name for name, _ in pairs).most_common(1)[0][0]
        raise _bad(f"the field `{repeated}` is given twice in one object")
    return fields
