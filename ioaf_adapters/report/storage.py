"""Reports on disk: strict JSON, written atomically and checked when read."""

import dataclasses
import json
import math
import os
import types
import typing
import uuid
from pathlib import Path
from typing import Any, Literal

from .data import INDICATORS, Evaluation, Indicator

FORMAT = 1

_KINDS = {bool: "true or false", int: "a count", float: "a number", str: "text", type(None): "null"}


class ReportError(ValueError):
    """A file is not a report that this release can read."""


def encode(evaluations: typing.Iterable[Evaluation]) -> dict[str, Any]:
    return {"format": FORMAT, "evaluations": [dataclasses.asdict(each) for each in evaluations]}


def write(document: dict[str, Any], path: Path) -> None:
    text = json.dumps(document, indent=1, allow_nan=False) + "\n"
    if path.is_dir():
        raise IsADirectoryError(f"cannot save the report as {path}: it is a folder")
    if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
        path.write_text(text, encoding="utf-8")
        return
    path = path.resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot save the report: there is no folder {path.parent}")
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def read(path: Path) -> list[Evaluation]:
    raw = path.read_bytes()
    if not raw.strip():
        raise ReportError(f"{path} is empty")
    try:
        document = json.loads(raw)  # from bytes, json accepts a BOM and UTF-16
    except (ValueError, RecursionError) as error:
        raise ReportError(f"{path} is damaged or is not JSON: {error}") from None
    return decode(document, path)


def decode(document: Any, path: object) -> list[Evaluation]:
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
        evaluations = _decode(list[Evaluation], document["evaluations"], "evaluations")
        return [_checked(each, f"evaluations[{i}]") for i, each in enumerate(evaluations)]
    except ReportError as error:
        raise ReportError(f"{path} is damaged: {error}") from None


def _checked(evaluation: Evaluation, where: str) -> Evaluation:
    for name, share in vars(evaluation.accuracy).items():
        if share is not None and not 0 <= share <= 1:
            raise ReportError(f"{where}.accuracy.{name} should lie between 0 and 1, not {share}")
    for code, indicator in evaluation.indicators.items():
        if not 0 <= indicator.count <= indicator.of:
            raise ReportError(
                f"{where}.indicators.{code} counts {indicator.count} of {indicator.of}"
            )
    absent = dict.fromkeys(INDICATORS, Indicator("not_measured", reason="the file does not say"))
    return dataclasses.replace(evaluation, indicators=absent | evaluation.indicators)


def _decode(kind: Any, value: Any, where: str) -> Any:
    """Build `kind` from parsed JSON, or say which value does not fit."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is list:
        _expect(isinstance(value, list), where, "a list", value)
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
    wanted = " or ".join(_KINDS[each] for each in kinds)
    _expect(any(_fits(each, value) for each in kinds), where, wanted, value)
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


def _is_finite_float(value: Any) -> bool:
    return type(value) is float and math.isfinite(value)


def _expect(holds: bool, where: str, wanted: str, value: Any) -> None:
    if not holds:
        raise ReportError(f"{where} should be {wanted}, not {value!r:.60}")
