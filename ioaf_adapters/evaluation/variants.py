"""Tells models apart by their scores, where their weights, code and settings all look the same.

A program may sweep over a setting that the model's outline does not show: a constant in a graph, a
tensor, or a library's preprocessing. Its calls then have one key, and would make one evaluation
whose figures belong to no model. But a sweep attacks the same samples again. So when a sample comes
back, we compare its clean margin with the recorded one. If most such margins have changed, this is
another *variant* of the model. From then on, each call scores those samples to show which it has.

A program that attacks each sample once costs no query here.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core import Goal, Model, Threat, on_host, precise, rounding, row_numbers
from ..core.precision import evident_resolution, largest_score
from ..core.sample_identity import ids_in
from ..recording import Call
from .totals import Totals

Isolated = Callable[[], AbstractContextManager[Any]]

_FIRST_SAMPLES = 1024  # We look for a sample among so many of the evaluation's.
_SOUGHT_ROWS = 8  # We look for so many of a call's first rows.
_LEAST_CHANGE = 1e-3  # A margin that moves by less than this share of the scores is the same.


@dataclass
class Variants:
    """The samples that tell some variants apart, with their clean margins under each variant.

    The samples are the `rows` of one batch, which is scored whole so that it is rounded alike.
    """

    threat: Threat
    goal: Goal
    rows: list[int]
    margins: list[np.ndarray]
    noise: float

    def number_of(self, model: Model, isolated: Isolated) -> int:
        """Return the number of this model's variant, which is a new one if none fits."""
        with isolated():
            scores = model.under(self.threat).scores(self.threat.clean)
        margins = on_host(precise(self.goal.rank(scores)))[self.rows]
        share = max(_LEAST_CHANGE, rounding(evident_resolution(scores)), self.noise)
        tolerance = share * on_host(precise(largest_score(scores)))[self.rows]
        for number, known in enumerate(self.margins):
            if np.mean(np.abs(margins - known) > tolerance) <= 0.5:
                return number
        self.margins.append(margins)
        return len(self.margins) - 1


def first_variant(call: Call, totals: Totals) -> Variants | None:
    """Return the model of this evaluation as its only variant, if the call repeats its samples.

    The result is None if the margins may differ for another reason, as on a random model.
    """
    varies = totals.heading.random_model is not False or totals.is_stateful or totals.mixes_rows
    if varies or call.goal is None or not len(totals.samples):
        return None
    columns: Any = totals.samples.columns
    batch_size = min(len(call.threat.clean), call.model.batch_size or len(call.threat.clean))
    sought = row_numbers(min(batch_size, _SOUGHT_ROWS))
    keys = zip(ids_in(call.threat.select(sought)), call.goal.select(sought).names, strict=True)
    known_keys = zip(columns["id"][:_FIRST_SAMPLES], columns["label"], strict=False)
    recorded = dict(zip(known_keys, columns["clean_margin"], strict=False))
    margins = {row: recorded[key] for row, key in enumerate(keys) if recorded.get(key) is not None}
    if not margins:
        return None
    batch = row_numbers(batch_size)
    threat = call.threat.select(batch)
    known = np.array(list(margins.values()))
    return Variants(threat, call.goal.select(batch), list(margins), [known], totals.noise or 0.0)
