"""The results of `sanity_checks`, `binarization_test` and `masking_metrics`.

Like every `Result`, each has a `report`, prints as text, and shows in a notebook.
"""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from ...reporting import Check, Report, Result
from ...reporting.data import Metric, Status

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Checked(Result):
    """The result of `sanity_checks`.

    checks: the outcome of each check, by its name.
    robust_accuracy: the accuracy in each sample's worst case over all the attacks that were tried.
    adversarials: those worst cases, as the model takes them, in the shape of x.
    perturbations: under a manipulation, the delta of each sample.
    queries, passes: the rows that were sent to the model in all, and the batches that held them.
    cut_short: whether `seconds` ran out, so that some checks are "not_measured".
    """

    checks: dict[str, Check] = field(repr=False)
    robust_accuracy: float
    adversarials: "Tensor" = field(repr=False)
    perturbations: "Tensor | None" = field(default=None, repr=False)
    queries: int = 0
    passes: int = 0
    cut_short: bool = False

    def to_dict(self) -> dict[str, dict[str, Any]]:
        """Return each check as plain data, by its name."""
        return {name: asdict(check) for name, check in self.checks.items()}


@dataclass(frozen=True)
class Binarized(Result):
    """The result of `binarization_test`. A rate and its interval are None if not measured.

    status, reason: "clear" (passed), "triggered" (failed) or "not_measured", and why. Under a
        stated margin the status is "not_applicable".
    success_rate: the share of the tested samples in which the attack found an example.
    random_success_rate: the share in which random search found one.
    success_interval, random_success_interval: the 95% intervals of those rates.
    tested: the number of samples in which an example was planted.
    skipped: the number of samples in which none could be.
    hardness: 1, or 2 if random search found too many of the first examples.
    missed: the samples in which the attack found no example.
    layers: the names of the last layers whose scores were replaced.
    inverted: the status and the same figures of the run with the detector inverted, if any.
    queries, passes: the rows that the test sent to the model, and the batches that held them.
    cut_short: whether `seconds` ran out, so that the status is "not_measured".
    """

    status: Status
    reason: str
    success_rate: float | None
    success_interval: list[float] | None
    random_success_rate: float | None
    random_success_interval: list[float] | None
    tested: int
    skipped: int
    hardness: int
    missed: list[int] = field(repr=False)
    layers: list[str]
    inverted: dict[str, Any] | None = field(repr=False)
    queries: int = 0
    passes: int = 0
    cut_short: bool = False

    @classmethod
    def of(cls, check: Check, layers: list[str], report: Report, *, cut_short: bool) -> "Binarized":
        """Return the result that holds the figures of this binarization check."""
        inverted = None
        inverted_status = check.figures.get("inverted_status")
        if inverted_status:
            inverted = {"status": inverted_status, **_fields_of_run(check.figures, "inverted_")}
        return cls(
            status=check.status,
            reason=check.reason,
            missed=check.samples,
            layers=layers,
            inverted=inverted,
            queries=check.queries,
            passes=check.passes or 0,
            cut_short=cut_short,
            report=report,
            **_fields_of_run(check.figures, ""),
        )


def finite_or_none(values: "Tensor") -> list[Any]:
    """Return each sample's value for a result, with None for NaN or infinity, which JSON lacks."""
    return [value if math.isfinite(value) else None for value in as_numbers(values)]


def as_numbers(values: Any) -> list[Any]:
    """Return an array of any framework as a list. Only TensorFlow's have no `tolist`."""
    return (values if hasattr(values, "tolist") else values.numpy()).tolist()


def _fields_of_run(figures: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Return the counts, rates and intervals of the run whose figures begin with this prefix."""
    run = {name: figures.get(prefix + name, 0) for name in ("tested", "skipped", "hardness")}
    for name in ("success", "random_success"):
        rate = figures.get(f"{prefix}{name}_rate")
        interval = None
        if rate is not None:
            interval = [figures[f"{prefix}{name}_low"], figures[f"{prefix}{name}_high"]]
        run[f"{name}_rate"] = rate
        run[f"{name}_interval"] = interval
    return run


@dataclass(frozen=True)
class Measured(Result):
    """The result of `masking_metrics`.

    metrics: each of the five metrics, by its name.
    cross_section: for the "model" and any "reference", the mean loss along the gradient, as points
        of (multiple of eps, loss).
    queries, passes: the rows that were sent to both models, and the batches that held them.
    cut_short: whether `seconds` ran out, so that some samples or the reference are missing.
    """

    metrics: dict[str, Metric] = field(repr=False)
    cross_section: dict[str, list[list[float]]] = field(repr=False)
    queries: int = 0
    passes: int = 0
    cut_short: bool = False

    def to_dict(self) -> dict[str, dict[str, Any]]:
        """Return each metric as plain data, by its name."""
        return {name: asdict(metric) for name, metric in self.metrics.items()}
