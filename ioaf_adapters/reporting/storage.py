"""This module turns a report into strict JSON and back, for `Report.save` and `Report.load`.

A *document* is a report as plain dicts and lists. Reading refuses a file that is too large or too
deeply nested, passes it through `migration`, and has `decoding` check every value. Writing puts its
own output through the same reading, so whatever we save opens again.
"""

import dataclasses
import json
import os
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from . import decoding, migration
from .data import Evaluation, Run
from .decoding import ReportError as ReportError
from .notices import warn

FORMAT = 1
LARGEST_MEGABYTES = 1024  # A sample takes about 100 bytes.
DEEPEST_NESTING = 32
MOST_CONTAINERS = 10_000_000  # An evaluation has about 70, and even an empty one takes memory.

_MEGABYTE = 2**20
_NO_ILLUSTRATIONS: dict[str, Any] = {"curves": [], "pictures": [], "cross_section": {}}


@contextmanager
def refusing_if_out_of_memory(subject: object) -> Iterator[None]:
    """Turn a MemoryError into a `ReportError`, which says that the subject does not fit."""
    try:
        yield
    except MemoryError as error:
        traceback.clear_frames(error.__traceback__)  # Their variables hold the memory.
        raise ReportError(f"{subject} does not fit in memory") from None


def encode(evaluations: Iterable[Evaluation], run: Run) -> dict[str, Any]:
    """Return the document of a report with these evaluations."""
    encoded = [_encode_evaluation(evaluation) for evaluation in evaluations]
    return {"format": FORMAT, **dataclasses.asdict(run), "evaluations": encoded}


def _encode_evaluation(evaluation: Evaluation) -> dict[str, Any]:
    # `asdict` is slow on long lists, so we copy the records ourselves.
    encoded = dataclasses.asdict(dataclasses.replace(evaluation, records={}, examples=None))
    del encoded["examples"]
    encoded["records"] = {column: list(values) for column, values in evaluation.records.items()}
    return encoded


def as_json(value: Any, line_break: str = "\n") -> str:
    """Return indented JSON, in which each list of plain values stays on one line.

    `line_break` is a newline followed by the indentation of the line on which the value begins.
    """
    inner_break = line_break + " "
    if value and isinstance(value, dict):
        items = [f"{json.dumps(key)}: {as_json(item, inner_break)}" for key, item in value.items()]
        return "{" + ",".join(inner_break + item for item in items) + line_break + "}"
    if value and isinstance(value, list) and isinstance(value[0], dict):
        items = [as_json(item, inner_break) for item in value]
        return "[" + ",".join(inner_break + item for item in items) + line_break + "]"
    return json.dumps(value, allow_nan=False)


def dump(document: dict[str, Any], path: object) -> bytes:
    """Return the content of the file at `path`, once it has passed the checks of `read`.

    If it passes them only without its curves and pictures, those are left out, with a warning.
    """
    try:
        with refusing_if_out_of_memory(path):
            return _checked_content(document, path)
    except ReportError as error:
        evaluations = [evaluation | _NO_ILLUSTRATIONS for evaluation in document["evaluations"]]
        try:
            content = _checked_content(document | {"evaluations": evaluations}, path)
        except ReportError as refusal:
            raise ReportError(f"it could not be opened again: {refusal}") from None
        warn(f"the report is saved without its curves and pictures. With them, {error}")
        return content


def _checked_content(document: dict[str, Any], path: object) -> bytes:
    try:
        text = as_json(document)
    except ValueError:  # Strict JSON has no NaN or infinity, so those become null.
        text = as_json(json.loads(json.dumps(document), parse_constant=lambda _: None))
    content = f"{text}\n".encode()
    _parse(content, path)
    return content


def read(path: Path) -> tuple[list[Evaluation], Run]:
    """Return the evaluations and the run of a saved report, or raise `ReportError`."""
    content = bytearray()
    with path.open("rb") as file:
        _check_size(os.fstat(file.fileno()).st_size, path)
        while block := file.read(_MEGABYTE):  # A pipe has no size, so we count as we read.
            content += block
            _check_size(len(content), path)
    return _parse(content, path)


def _parse(content: bytes | bytearray, path: object) -> tuple[list[Evaluation], Run]:
    _check_size(len(content), path)
    if not content or content.isspace():
        raise ReportError(f"{path} is empty")
    if content.count(b"[") + content.count(b"{") > MOST_CONTAINERS:
        raise ReportError(f"{path} has more than the limit of {MOST_CONTAINERS} lists and objects")
    try:
        document = json.loads(content)  # Given bytes, json accepts a byte order mark and UTF-16.
        _check_depth(document, DEEPEST_NESTING)
    except RecursionError:
        raise ReportError(f"{path} is nested deeper than the limit of {DEEPEST_NESTING}") from None
    except ValueError as error:
        raise ReportError(f"{path} is damaged or is not JSON: {error}") from None
    return decode(document, path)


def _check_size(size: int, path: object) -> None:
    if size > LARGEST_MEGABYTES * _MEGABYTE:
        raise ReportError(f"{path} is larger than the limit of {LARGEST_MEGABYTES} MB")


def _check_depth(value: Any, levels_left: int) -> None:
    """Raise RecursionError if the value is nested too deeply, as `json` does at its own limit."""
    if not isinstance(value, dict | list):
        return
    if not levels_left:
        raise RecursionError
    items = value.values() if isinstance(value, dict) else value
    for item in items:
        if type(item) in (dict, list):
            _check_depth(item, levels_left - 1)


def decode(document: Any, path: object) -> tuple[list[Evaluation], Run]:
    """Return the evaluations and the run of a document, which errors call `path`."""
    _check_format(document, path)
    stored = document["evaluations"]
    if isinstance(stored, list):
        stored = [migration.upgraded(evaluation) for evaluation in stored]
    try:
        run = decoding.build(Run, document, "the report")
        evaluations = decoding.build(list[Evaluation], stored, "evaluations")
        for index, evaluation in enumerate(evaluations):
            decoding.validate(evaluation, f"evaluations[{index}]")
    except ReportError as error:
        raise ReportError(f"{path} is damaged: {error}") from None
    return evaluations, run


def _check_format(document: Any, path: object) -> None:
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
