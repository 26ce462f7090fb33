"""This module writes, reads and joins the adversarial examples that a report holds.

They are the proof of an overstatement. Since they lie close to the user's inputs, they never go
into the report's JSON, and are written to an npz file only on request. For evaluation 0 that file
has `0/points`, and `0/samples` with each point's row in the evaluation's records.
"""

import importlib
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from . import files
from .data import Evaluation
from .same_samples import first_rows, sample_keys

# These are one evaluation's examples: a NumPy array for each of some rows of its records.
Examples = Mapping[int, Any]


def _numpy() -> Any:
    """Import NumPy, which reports do not otherwise need. Whoever has arrays has it."""
    return importlib.import_module("numpy")


def write(
    all_examples: Sequence[Examples], path: Path, permissions_from: files.FilePath | None
) -> None:
    """Write the examples of each evaluation to `path`, as `files.write` does."""
    arrays = {}
    for index, examples in enumerate(all_examples):
        rows = sorted(examples)
        if rows:
            arrays[f"{index}/samples"] = rows
            arrays[f"{index}/points"] = _numpy().stack([examples[row] for row in rows])
    buffer = io.BytesIO()
    _numpy().savez(buffer, **arrays)
    files.write(buffer.getvalue(), path, permissions_from=permissions_from)


def read(path: Path, evaluations: int) -> list[Examples]:
    """Return the examples that `write` saved for each of so many evaluations."""
    all_examples: list[Examples] = []
    with _numpy().load(path) as arrays:
        for index in range(evaluations):
            rows = map(int, arrays.get(f"{index}/samples", ()))
            points = arrays.get(f"{index}/points", ())
            all_examples.append(dict(zip(rows, points, strict=True)))
    return all_examples


def joined(whole: Evaluation, parts: Sequence[tuple[Evaluation, Examples]]) -> Examples:
    """Return the parts' examples, by the rows of the `whole` evaluation that was made of them."""
    if len(parts) == 1:
        _, examples = parts[0]
        return examples
    rows_in_whole = first_rows(whole)
    points = {}
    for part, examples in reversed(parts):  # Of two examples for a sample, the first part's stays.
        keys = sample_keys(part)
        for row, point in examples.items():
            points[rows_in_whole[keys[row]]] = point
    return points
