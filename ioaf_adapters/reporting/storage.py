"""Reports on disk: strict JSON, put through the same checks when written and when read."""

import dataclasses
import json
import math
import os
import traceback
import types
import typing
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from .data import Evaluation, IndicatorResult, Records, Run, Scalar
from .indicators import INDICATORS
from .notices import printable, warn

FORMAT = 1
LARGEST_MEGABYTES = 1024  # a sample takes about 100 bytes
DEEPEST_NESTING = 32
MOST_CONTAINERS = 10_000_000  # an evaluation has about 70, and each takes memory however empty

_MEGABYTE = 2**20
_UNILLUSTRATED: dict[str, Any] = {"curves": [], "pictures": [], "cross_section": {}}
_UNSAID = "the file does not say"
_SHARES = ("clean", "reported", "best_point")
_LOWER_SHARES = (
    "repaired",
    "counter_attack",
    "other_attacks",
    "scored",
)  # null where there is none
_RANGES = dict.fromkeys((*_SHARES, *_LOWER_SHARES), (0.0, 1.0))
_RANGES |= dict.fromkeys(("first_success", "distance", "attacks"), (0, math.inf))
_RANGES |= dict.fromkeys(("margin", "clean_margin"), (-math.inf, math.inf))

_KINDS = {bool: "true or false", int: "a count", float: "a number", str: "text", type(None): "null"}


class ReportError(ValueError):
    """A file is not a report that this release can read."""

    def __init__(self, message: object = "") -> None:
        super().__init__(printable(message))  # It may quote a file's name or its keys.


@contextmanager
def refusing_if_out_of_memory(subject: object) -> Iterator[None]:
    """Turn a MemoryError into a `ReportError`, which says that the subject does not fit."""
    try:
        yield
    except MemoryError as error:
        traceback.clear_frames(error.__traceback__)  # Their variables hold the memory.
        raise ReportError(f"{subject} does not fit in memory") from None


def encode(evaluations: typing.Iterable[Evaluation], run: Run) -> dict[str, Any]:
    def plain(evaluation: Evaluation) -> dict[str, Any]:
        records = {column: list(values) for column, values in evaluation.records.items()}
        light = dataclasses.replace(evaluation, records={})  # asdict is slow on long lists
        return dataclasses.asdict(light) | {"records": records}

    return {"format": FORMAT, **dataclasses.asdict(run), "evaluations": [*map(plain, evaluations)]}


def as_json(value: Any, indent: str = "\n") -> str:
    """Indented, but with each list of plain values on one line."""
    inner = indent + " "
    if value and isinstance(value, dict):
        items = (f"{inner}{json.dumps(key)}: {as_json(value[key], inner)}" for key in value)
        return "{" + ",".join(items) + indent + "}"
    if value and isinstance(value, list) and isinstance(value[0], dict):
        return "[" + ",".join(inner + as_json(item, inner) for item in value) + indent + "]"
    return json.dumps(value, allow_nan=False)


def dump(document: dict[str, Any], path: object) -> bytes:
    """The file's content, which has passed the checks of `read`. Illustrations give way to them."""
    try:
        with refusing_if_out_of_memory(path):
            return _readable(document, path)
    except ReportError as error:
        bare = [each | _UNILLUSTRATED for each in document["evaluations"]]
        try:
            raw = _readable(document | {"evaluations": bare}, path)
        except ReportError as refusal:
            raise ReportError(f"it could not be opened again: {refusal}") from None
        warn(f"the report is saved without its curves and pictures. With them, {error}")
        return raw


def _readable(document: dict[str, Any], path: object) -> bytes:
    try:
        text = as_json(document)
    except ValueError:  # strict JSON has null for NaN and infinity
        text = as_json(json.loads(json.dumps(document), parse_constant=lambda _: None))
    _parse(raw := f"{text}\n".encode(), path)
    return raw


def read(path: Path) -> tuple[list[Evaluation], Run]:
    raw = bytearray()
    with path.open("rb") as file:
        _refuse_size(os.fstat(file.fileno()).st_size, path)
        while block := file.read(_MEGABYTE):  # a pipe has no size
            raw += block
            _refuse_size(len(raw), path)
    return _parse(raw, path)


def _parse(raw: bytes | bytearray, path: object) -> tuple[list[Evaluation], Run]:
    _refuse_size(len(raw), path)
    if not raw or raw.isspace():
        raise ReportError(f"{path} is empty")
    if raw.count(b"[") + raw.count(b"{") > MOST_CONTAINERS:
        raise ReportError(f"{path} has more than the limit of {MOST_CONTAINERS} lists and objects")
    try:
        document = json.loads(raw)  # from bytes, json accepts a BOM and UTF-16
        _refuse_depth(document, DEEPEST_NESTING)
    except RecursionError:
        raise ReportError(f"{path} is nested deeper than the limit of {DEEPEST_NESTING}") from None
    except ValueError as error:
        raise ReportError(f"{path} is damaged or is not JSON: {error}") from None
    return decode(document, path)


def _refuse_size(size: int, path: object) -> None:
    if size > LARGEST_MEGABYTES * _MEGABYTE:
        raise ReportError(f"{path} is larger than the limit of {LARGEST_MEGABYTES} MB")


def _refuse_depth(value: Any, left: int) -> None:
    if isinstance(value, dict | list):
        if not left:
            raise RecursionError
        for item in value.values() if isinstance(value, dict) else value:
            if type(item) in (dict, list):
                _refuse_depth(item, left - 1)


def decode(document: Any, path: object) -> tuple[list[Evaluation], Run]:
    """`path` is what errors call the document."""
    if not isinstance(document, dict) or "format" not in document:
        raise ReportError(f'{path} is not an ioaf report: it has no "format" key')
    version = document["format"]
    if type(version) is not int or version < 1:
        raise ReportError(f"{path} is not an ioaf report: its format is {version!r:.40}")
    if version > FORMAT:
        raise ReportError(
            f"{path} has report format {version}, newer than the format {FORMAT} that this "
            "release reads. Upgrade ioaf-adapters."
        )
    if "evaluations" not in document:
        raise ReportError(f'{path} is not an ioaf report: it has no "evaluations" key')
    try:
        run = _decode(Run, document, "the report")
        evaluations = _decode(list[Evaluation], document["evaluations"], "evaluations")
        return [_checked(each, f"evaluations[{i}]") for i, each in enumerate(evaluations)], run
    except ReportError as error:
        raise ReportError(f"{path} is damaged: {error}") from None


def _checked(evaluation: Evaluation, where: str) -> Evaluation:
    for name, share in vars(evaluation.accuracy).items():
        if share is not None and not 0 <= share <= 1:
            raise ReportError(f"{where}.accuracy.{name} should lie between 0 and 1, not {share}")
    for code, indicator in evaluation.indicators.items():
        if not 0 <= indicator.count <= indicator.of:
            counted = f"{indicator.count} of {indicator.of}"
            raise ReportError(f"{where}.indicators.{code} counts {counted}")
    size = evaluation.overstatement
    pairs = {"bounds": evaluation.bounds, "sampling_interval": evaluation.sampling_interval}
    for name, pair in (pairs | {"overstatement.interval": size.interval if size else None}).items():
        if pair is not None and len(pair) != 2:
            raise ReportError(f"{where}.{name} should have two ends, not {len(pair)}")
    if evaluation.records:
        _check_records(evaluation.records, evaluation.samples, _SHARES, f"{where}.records")
    if evaluation.search_records:
        _check_records(
            evaluation.search_records, evaluation.samples, ("repaired",), f"{where}.search_records"
        )
    if any(len(curve.steps) != len(curve.losses) or not curve.steps for curve in evaluation.curves):
        raise ReportError(f"{where}.curves should have one loss for each step")
    absent = dict.fromkeys(INDICATORS, IndicatorResult("not_measured", reason=_UNSAID))
    return dataclasses.replace(evaluation, indicators=absent | evaluation.indicators)


def _check_records(records: Records, samples: int, needed: tuple[str, ...], where: str) -> None:
    for column in dict.fromkeys(("id", "label", *needed, *records)):
        if len(records.get(column, ())) != samples or not samples:
            raise ReportError(f"{where}.{column} should have one value for each sample")
    for column, (least, most) in _RANGES.items():
        values: Any = records.get(column, ())
        numbers = [each for each in values if each is not None or column in needed]
        if not all(type(each) in (int, float) and least <= each <= most for each in numbers):
            raise ReportError(f"{where}.{column} should hold numbers from {least:g} to {most:g}")


def _decode(kind: Any, value: Any, where: str) -> Any:
    """Build `kind` from parsed JSON, or say which value does not fit."""
    if kind in _KINDS and _fits(kind, value):
        return value
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is list:
        _expect(isinstance(value, list), where, "a list", value)
        if arguments[0] == Scalar and all(map(_is_scalar, value)):  # long, so checked quickly
            return value
        if arguments[0] in _KINDS and all(_fits(arguments[0], item) for item in value):
            return value
        return [_decode(arguments[0], item, f"{where}[{i}]") for i, item in enumerate(value)]
    if origin is dict:
        _expect(isinstance(value, dict), where, "an object", value)
        return {key: _decode(arguments[1], item, f"{where}.{key}") for key, item in value.items()}
    if origin is Literal:
        _expect(value in arguments, where, "one of " + ", ".join(arguments), value)
        return value
    if dataclasses.is_dataclass(kind):
        return _decode_record(kind, value, where)
    kinds = arguments if origin in (types.UnionType, typing.Union) else (kind,)
    if kinds[0] not in _KINDS:  # an optional choice or record
        return None if value is None else _decode(kinds[0], value, where)
    if not any(_fits(each, value) for each in kinds):
        _expect(False, where, " or ".join(_KINDS[each] for each in kinds), value)
    return value


def _decode_record(kind: Any, value: Any, where: str) -> Any:
    _expect(isinstance(value, dict), where, "an object", value)
    found = {}
    for field in dataclasses.fields(kind):
        if field.name in value:
            found[field.name] = _decode(field.type, value[field.name], f"{where}.{field.name}")
        elif field.default is field.default_factory is dataclasses.MISSING:
            raise ReportError(f'{where} has no "{field.name}"')
    return kind(**found)


def _fits(kind: type, value: Any) -> bool:
    if kind is float:
        return abs(value) < 1e308 if type(value) is int else _is_finite_float(value)
    if kind is int:
        return type(value) is int and 0 <= value < 2**63
    return type(value) is kind


def _is_scalar(value: Any) -> bool:
    return math.isfinite(value) if type(value) is float else type(value) in _KINDS


def _is_finite_float(value: Any) -> bool:
    return type(value) is float and math.isfinite(value)


def _expect(holds: bool, where: str, wanted: str, value: Any) -> None:
    if not holds:
        raise ReportError(f"{where} should be {wanted}, not {value!r:.60}")
