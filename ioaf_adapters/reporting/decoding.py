"""This module builds the dataclasses of `data` from parsed JSON, and refuses what does not fit.

A report may be damaged, or may come from a stranger. `build` follows the type annotations, so every
value has its declared type, and `validate` tests what types cannot say. Code that gets an
`Evaluation` from `storage` can therefore trust it. Each error names the value at fault, as in
`evaluations[0].accuracy.clean`. Keys that we do not know are ignored, since a later release may
add some.
"""

import dataclasses
import math
import types
import typing
from typing import Any, Literal

from . import segmentation
from .data import PIXELS, UNSTORED, Accuracy, Evaluation, Integer, Records, Scalar
from .notices import printable

_PLAIN_TYPES: dict[Any, str] = {
    bool: "true or false",
    int: "a count",
    Integer: "a whole number",
    float: "a number",
    str: "text",
    type(None): "null",
}
_LARGEST_FLOAT = 1e308
_LARGEST_COUNT = 2**63

# These columns of the records hold numbers, from the first value to the second.
_COLUMN_RANGES = {
    "clean": (0, 1),
    "reported": (0, 1),
    "best_point": (0, 1),
    "repaired": (0, 1),
    "counter_attack": (0, 1),
    "other_attacks": (0, 1),
    "scored": (0, 1),
    "scored_after_fix": (0, 1),
    "trial": (0, 1),
    "certified": (0, 1),
    "library_flags": (0, 1),
    "clean_variance": (0, _LARGEST_COUNT),
    "reported_variance": (0, _LARGEST_COUNT),
    "best_point_variance": (0, _LARGEST_COUNT),
    "repaired_variance": (0, _LARGEST_COUNT),
    "pass_variance": (0, _LARGEST_COUNT),
    "largest_loss": (0, _LARGEST_COUNT),
    PIXELS: (0, _LARGEST_COUNT),
    "first_success": (0, math.inf),
    "distance": (0, math.inf),
    "attacks": (0, math.inf),
    "margin": (-math.inf, math.inf),
    "steps_to_boundary": (-math.inf, math.inf),
    "clean_margin": (-math.inf, math.inf),
}


class ReportError(ValueError):
    """A file is not a report that this release can read."""

    def __init__(self, message: object = "") -> None:
        super().__init__(printable(message))  # The message may quote a file's name or its keys.


def build(annotation: Any, value: Any, where: str) -> Any:
    """Return the parsed JSON `value` as the type `annotation`. Errors call the value `where`."""
    if annotation in _PLAIN_TYPES and _fits(annotation, value):
        return value
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin is list:
        return _build_list(arguments[0], value, where)
    if origin is dict:
        if not isinstance(value, dict):
            raise _mismatch(where, "an object", value)
        return {key: build(arguments[1], item, f"{where}.{key}") for key, item in value.items()}
    if origin is Literal:
        if value not in arguments:
            raise _mismatch(where, "one of " + ", ".join(arguments), value)
        return value
    if dataclasses.is_dataclass(annotation):
        return _build_dataclass(annotation, value, where)
    if origin in (types.UnionType, typing.Union):
        return _build_union(arguments, value, where)
    raise _mismatch(where, _PLAIN_TYPES[annotation], value)


def _build_list(item_type: Any, value: Any, where: str) -> list[Any]:
    if not isinstance(value, list):
        raise _mismatch(where, "a list", value)
    # A column has a value for each sample, so lists of plain values get a quick test first.
    if item_type == Scalar and all(map(_is_scalar, value)):
        return value
    if item_type in _PLAIN_TYPES and all(_fits(item_type, item) for item in value):
        return value
    return [build(item_type, item, f"{where}[{index}]") for index, item in enumerate(value)]


def _build_dataclass(cls: Any, value: Any, where: str) -> Any:
    if not isinstance(value, dict):
        raise _mismatch(where, "an object", value)
    arguments = {}
    for field in dataclasses.fields(cls):
        if field.name in value and field.name not in UNSTORED:
            arguments[field.name] = build(field.type, value[field.name], f"{where}.{field.name}")
        elif field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING:
            raise ReportError(f'{where} has no "{field.name}"')
    return cls(**arguments)


def _build_union(members: tuple[Any, ...], value: Any, where: str) -> Any:
    """Each of our unions is either of plain types alone, or of one other type and None."""
    if members[0] not in _PLAIN_TYPES:
        if value is None:
            return None
        return build(members[0], value, where)
    if not any(_fits(member, value) for member in members):
        raise _mismatch(where, " or ".join(_PLAIN_TYPES[member] for member in members), value)
    return value


def _fits(plain_type: Any, value: Any) -> bool:
    if plain_type == Integer:
        return type(value) is int and abs(value) < _LARGEST_COUNT
    if plain_type is int:
        return type(value) is int and 0 <= value < _LARGEST_COUNT
    if plain_type is float and type(value) is int:
        return abs(value) < _LARGEST_FLOAT
    if plain_type is float:
        return type(value) is float and math.isfinite(value)
    return type(value) is plain_type


def _is_scalar(value: Any) -> bool:
    if type(value) is float:
        return math.isfinite(value)
    return type(value) in _PLAIN_TYPES


def _mismatch(where: str, wanted: str, value: Any) -> ReportError:
    return ReportError(f"{where} should be {wanted}, not {value!r:.60}")


def validate(evaluation: Evaluation, where: str) -> None:
    """Raise `ReportError` if a value is out of its range, or a list has the wrong length."""
    _validate_shares(evaluation.accuracy, f"{where}.accuracy")
    if evaluation.miou:
        _validate_shares(evaluation.miou, f"{where}.miou")
    if evaluation.certified is not None and not 0 <= evaluation.certified <= 1:
        raise ReportError(f"{where}.certified should lie between 0 and 1")
    for code, result in evaluation.indicators.items():
        if not 0 <= result.count <= result.of:
            raise ReportError(f"{where}.indicators.{code} counts {result.count} of {result.of}")

    _validate_pair(evaluation.bounds, f"{where}.bounds")
    _validate_pair(evaluation.sampling_interval, f"{where}.sampling_interval")
    if evaluation.overstatement:
        _validate_pair(evaluation.overstatement.interval, f"{where}.overstatement.interval")

    samples = evaluation.samples
    weights = []
    if evaluation.is_segmentation or PIXELS in evaluation.sample_records:
        weights = [PIXELS]
    if evaluation.records:
        required = ["clean", "reported", "best_point", *weights]
        _validate_records(evaluation.records, samples, required, f"{where}.records")
    if evaluation.search_records:
        required = ["repaired", *weights]
        _validate_records(evaluation.search_records, samples, required, f"{where}.search_records")
    for curve in evaluation.curves:
        if not curve.steps or len(curve.steps) != len(curve.losses):
            raise ReportError(f"{where}.curves should have one loss for each step")


def _validate_shares(shares: Accuracy, where: str) -> None:
    for name, share in vars(shares).items():
        if share is not None and not 0 <= share <= 1:
            raise ReportError(f"{where}.{name} should lie between 0 and 1, not {share}")


def _validate_pair(ends: list[Any] | None, where: str) -> None:
    if ends is not None and len(ends) != 2:
        raise ReportError(f"{where} should have two ends, not {len(ends)}")


def _validate_records(records: Records, samples: int, required: list[str], where: str) -> None:
    """The `required` columns must be there, and may hold no null."""
    for column in ["id", "label", *required, *records]:
        if not samples or len(records.get(column, ())) != samples:
            raise ReportError(f"{where}.{column} should have one value for each sample")
    for column, (least, most) in _COLUMN_RANGES.items():
        values: Any = records.get(column, ())
        if column not in required:
            values = [value for value in values if value is not None]
        if not all(type(value) in (int, float) and least <= value <= most for value in values):
            raise ReportError(f"{where}.{column} should hold numbers from {least:g} to {most:g}")
    for column, texts in records.items():
        if column.startswith(segmentation.COUNTS_PREFIX):
            _validate_counts(texts, f"{where}.{column}")


def _validate_counts(texts: list[Scalar], where: str) -> None:
    for row, text in enumerate(texts):
        if text is None:
            continue
        try:
            segmentation.parsed(text)
        except ValueError as error:
            raise ReportError(f"{where}[{row}] should hold counts of pixels, but {error}") from None
