"""The adversarial examples that a report holds, and their npz files."""

import importlib
import io
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

from . import files
from .data import Evaluation

Examples = Mapping[int, Any]  # one evaluation's: an array for each of some of its samples


def _numpy() -> Any:
    return importlib.import_module("numpy")  # whoever has arrays has it; reports do not need it


def write(
    examples: Sequence[Examples], path: Path, permissions_from: files.FilePath | None
) -> None:
    arrays = {}
    for number, each in enumerate(examples):
        if samples := sorted(each):
            arrays[f"{number}/samples"] = samples
            arrays[f"{number}/points"] = _numpy().stack([each[sample] for sample in samples])
    _numpy().savez(buffer := io.BytesIO(), **arrays)
    files.write(buffer.getvalue(), path, permissions_from=permissions_from)


def read(path: Path, evaluations: int) -> list[Examples]:
    with _numpy().load(path) as file:
        parts = (
            (file.get(f"{it}/samples", ()), file.get(f"{it}/points", ()))
            for it in range(evaluations)
        )
        return [dict(zip(map(int, samples), points, strict=True)) for samples, points in parts]


def joined(whole: Evaluation, parts: Sequence[tuple[Evaluation, Examples]]) -> Examples:
    """The parts' examples, by the samples of the evaluation that was made of them."""
    if len(parts) == 1:
        return parts[0][1]
    rows: dict[Hashable, int] = {}
    for row, sample in enumerate(whole.sample_keys):
        rows.setdefault(sample, row)
    keyed = ((part.sample_keys, examples) for part, examples in reversed(parts))
    return {rows[keys[row]]: point for keys, examples in keyed for row, point in examples.items()}
