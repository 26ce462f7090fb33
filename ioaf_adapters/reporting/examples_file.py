"""This module writes the examples that evaluations hold to a file, apart from a proof.

`write_recovered` makes the file of `Report.save_examples`. For evaluation 0 it has `0/points`, and
`0/samples` with each point's row in the evaluation's records.

`store` and `restored` carry all the examples from one of our processes to another, beside a saved
report. That file lasts only as long as a run, so its layout may change.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from . import array_file, files
from .array_file import numpy
from .data import Evaluation
from .examples import Example, Examples
from .notices import warn
from .same_samples import sample_keys


def require_examples(evaluations: Sequence[Evaluation]) -> None:
    """Raise a ValueError if any of the evaluations was loaded, and so has lost its examples."""
    for evaluation in evaluations:
        has_results = evaluation.sample_records or evaluation.checked_accuracy is not None
        if has_results and evaluation.examples is None:
            raise ValueError("this report holds no examples: save them from the watched run itself")


def write_recovered(
    evaluations: Sequence[Evaluation], path: Path, permissions_from: files.FilePath | None
) -> None:
    """Write the points that we found and the attacks did not return, as `files.write` does."""
    arrays = {}
    for index, evaluation in enumerate(evaluations):
        if not evaluation.examples or not evaluation.sample_records:
            continue
        if not evaluation.examples.has_all_recovered:
            warn(f"{evaluation.name} has too many examples to keep, so some are not saved")
        points = _recovered_by_row(evaluation, evaluation.examples)
        if points:
            arrays[f"{index}/samples"] = list(points)
            arrays[f"{index}/points"] = numpy().stack(list(map(numpy().asarray, points.values())))
    files.write(lambda file: numpy().savez(file, **arrays), path, permissions_from=permissions_from)


def _recovered_by_row(evaluation: Evaluation, examples: Examples) -> dict[int, Any]:
    """A sample may have several rows. The point goes to those where the attack itself failed."""
    reported: Any = evaluation.sample_records.get("reported")
    is_all_ours = evaluation.is_our_attack or reported is None
    points = {}
    for row, key in enumerate(sample_keys(evaluation)):
        if key in examples.recovered and (is_all_ours or reported[row] > 0):
            points[row] = examples.recovered[key]
    return points


def store(
    evaluations: Sequence[Evaluation], path: Path, permissions_from: files.FilePath | None = None
) -> None:
    """Write all the examples of the evaluations, for `restored` to read."""
    stored = []
    for evaluation in evaluations:
        examples = evaluation.examples or Examples()
        best = list(examples.best.items())
        recovered = list(examples.recovered.items())
        stored.append(vars(examples) | {"best": best, "recovered": recovered})
    array_file.write(stored, path, permissions_from)


def restored(evaluations: Sequence[Evaluation], path: Path) -> list[Evaluation]:
    """Return loaded evaluations with the examples that `store` wrote for them.

    The points take no memory, so the file must stay until they have been saved elsewhere.
    """
    with_examples = []
    for evaluation, stored in zip(evaluations, array_file.read(path), strict=True):
        best = {tuple(key): Example(*example) for key, example in stored["best"]}
        recovered = {tuple(key): point for key, point in stored["recovered"]}
        examples = Examples(**stored | {"best": best, "recovered": recovered})
        with_examples.append(replace(evaluation, examples=examples))
    return with_examples
