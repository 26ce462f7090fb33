"""When two calls, or the parts that two processes wrote, are the same evaluation."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

from .data import Evaluation, Scalar


@dataclass(frozen=True)
class EvaluationKey:
    """A process knows the `site` and the `model` more exactly than a report, and the last three."""

    library: str
    attack: str
    site: Hashable
    model: Hashable
    norm: str | None
    eps: float | None
    targeted: bool
    on_target: bool
    settings: frozenset[tuple[str, Scalar]]
    thresholds: frozenset[tuple[str, Scalar]]
    measured: bool
    name: str | None
    epoch: int | None
    options: Hashable = None
    sweep_stage: Hashable = None
    skipped_as: str | None = None  # the code of the finding that says why it was not measured

    @classmethod
    def of(cls, each: Evaluation, **exactly: Any) -> "EvaluationKey":
        """What was inferred may differ from batch to batch, so it tells no evaluations apart."""
        eps = None if "eps" in each.inferred else each.eps
        threat = each.norm, eps, each.targeted and "labels" not in each.inferred, each.on_target
        values = frozenset(each.settings.items()), frozenset(each.thresholds.items())
        what = each.library, each.attack, each.site, each.model
        key = cls(*what, *threat, *values, bool(each.records), each.given_name, each.epoch)
        return replace(key, **exactly)


def have_other_settings(one: Evaluation, other: Evaluation) -> bool:
    """Return whether their models are known to be set differently. An older file does not say."""
    if one.library != other.library or not one.model_settings or not other.model_settings:
        return False
    return one.model_settings != other.model_settings
