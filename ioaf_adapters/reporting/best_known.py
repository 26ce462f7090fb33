"""This module says how low the adversarial examples that one evaluation holds bring its accuracy.

A row's best known accuracy is the lowest such bound among its evaluations. The table shows it, and
a proof claims it.
"""

from collections.abc import Iterator
from typing import Any

from .data import Evaluation, weighted_mean
from .overstatement import gains
from .same_samples import lowest_by_sample, sample_keys


def lowest_shares(evaluation: Evaluation) -> list[float]:
    """Return each sample's result under the strongest example that we hold for it."""
    received: Any = evaluation.sample_records[evaluation.received]
    robust = [share - gain for share, gain in zip(received, gains(evaluation), strict=True)]
    if evaluation.random_model:
        return robust
    lowest = lowest_by_sample(evaluation, robust)  # A repeated sample is broken if it ever was.
    return [lowest[sample] for sample in sample_keys(evaluation)]


def upper_bounds(evaluation: Evaluation) -> Iterator[float]:
    """Yield each accuracy that the evaluation proves with adversarial examples."""
    if evaluation.sample_records:
        yield weighted_mean(evaluation.sample_records, lowest_shares(evaluation))
    if evaluation.accuracy.repaired is not None:
        yield evaluation.accuracy.repaired
    checks_saw_all = evaluation.checked_samples in (None, evaluation.samples)
    if evaluation.checked_accuracy is not None and checks_saw_all:
        yield evaluation.checked_accuracy
