"""This module says how far chance may have moved the accuracies of a random model.

Each such accuracy is a mean over passes. The records give each sample its part of that mean's
variance, in a column such as `reported_variance`. The parts add up, so the standard errors also
hold after shards are combined. `core/draws.py` measures them.
"""

import math
from typing import Any

from .data import Accuracy, Evaluation, Records

# A difference of so many standard errors arises by chance once in 700 times.
BEYOND_CHANCE = 3
Z_OF_95 = 1.96  # This many standard deviations give a two-sided interval of 95%.
# Shares are computed in single precision, so two accuracies that differ by less are equal.
SHARE_ROUNDING = 1e-6


def variance_column(accuracy: str) -> str:
    """Return the name of the column that has the variance of this accuracy."""
    return f"{accuracy}_variance"


def with_variance(records: Records, accuracy: str, variance: float) -> Records:
    """Return the records with a column that shares out the variance of this accuracy's count."""
    samples = len(records["id"])
    part = float(f"{variance / samples:.3g}")
    return records | {variance_column(accuracy): [part] * samples}


def column_sum(records: Records, column: str) -> float | None:
    """Return the sum of a column, or None unless it has a value for every sample."""
    values: Any = records.get(column)
    if not values or None in values:
        return None
    return math.fsum(values)


def standard_error(records: Records, accuracy: str) -> float | None:
    """Return the standard error of the mean of this column, or None if it is not known."""
    variance = column_sum(records, variance_column(accuracy))
    if variance is None:
        return None
    return math.sqrt(variance) / len(records["id"])


def standard_errors(evaluation: Evaluation) -> Accuracy | None:
    """Return the standard error of each accuracy that we measured on a random model."""
    records = evaluation.sample_records
    errors = {name: standard_error(records, name) for name in vars(evaluation.accuracy)}
    if "scored" in records:  # The reported accuracy is then the program's figure, and not ours.
        errors["reported"] = None
    if all(error is None for error in errors.values()):
        return None
    return Accuracy(**errors)


def by_chance(evaluation: Evaluation, *accuracies: str) -> float:
    """Return how far chance may move one of our accuracies, or the difference of two.

    That is 0 on a deterministic model.
    """
    errors = [standard_error(evaluation.sample_records, name) or 0 for name in accuracies]
    return BEYOND_CHANCE * math.hypot(*errors)
