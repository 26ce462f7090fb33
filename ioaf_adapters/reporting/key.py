"""This module says when two calls of an attack belong to the same evaluation.

A watched process uses `EvaluationKey` to add each batch to the right totals, and `combine` uses it
to join the reports that several processes wrote.
"""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

from .data import Evaluation, Scalar


@dataclass(frozen=True)
class EvaluationKey:
    """Calls with equal keys are one evaluation. Most fields are those of an `Evaluation`.

    A running process knows more than a report holds. It gives a more exact `site` and `model`, and
    it alone fills in the last three fields.

    Attributes:
        measured: Whether the evaluation has records of its samples.
        name: The name that the user gave.
        options: Our options for the call.
        sweep_stage: Which threat model and settings of a hand-written sweep the call had.
        skipped_as: The code of the finding that says why the call was not measured.
    """

    library: str
    attack: str
    site: Hashable
    model: Hashable
    norm: str | None
    eps: float | None
    targeted: bool
    margin: str | None
    ignore_index: int | None
    on_target: bool
    settings: frozenset[tuple[str, Scalar]]
    thresholds: frozenset[tuple[str, Scalar]]
    measured: bool
    name: str | None
    epoch: int | None
    options: Hashable = None
    sweep_stage: Hashable = None
    skipped_as: str | None = None

    @classmethod
    def of(cls, evaluation: Evaluation, **exact_fields: Any) -> "EvaluationKey":
        """Return the evaluation's key, with `exact_fields` in place of what it records."""
        # What was inferred may differ from batch to batch, so it tells no evaluations apart.
        eps = None if "eps" in evaluation.inferred else evaluation.eps
        key = cls(
            library=evaluation.library,
            attack=evaluation.attack,
            site=evaluation.site,
            model=evaluation.model,
            norm=evaluation.norm,
            eps=eps,
            targeted=evaluation.targeted and "labels" not in evaluation.inferred,
            margin=evaluation.margin,
            ignore_index=evaluation.ignore_index,
            on_target=evaluation.on_target,
            settings=frozenset(evaluation.settings.items()),
            thresholds=frozenset(evaluation.thresholds.items()),
            measured=bool(evaluation.records),
            name=evaluation.given_name,
            epoch=evaluation.epoch,
        )
        return replace(key, **exact_fields)
