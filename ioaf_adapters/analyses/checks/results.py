"""What the checks and the metrics return. Both print, and show in a notebook."""

from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from ...reporting import Check, Result
from ...reporting.data import Metric

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Checked(Result):
    """`robust_accuracy` is the per-sample worst case over all that was tried."""

    checks: dict[str, Check] = field(repr=False)
    robust_accuracy: float
    adversarials: "Tensor" = field(repr=False)
    perturbations: "Tensor | None" = field(default=None, repr=False)

    def to_dict(self) -> dict[str, dict[str, Any]]:
        return {name: asdict(check) for name, check in self.checks.items()}


@dataclass(frozen=True)
class Measured(Result):
    """`cross_section` has the mean loss along the gradient, as (multiple of eps, loss) points."""

    metrics: dict[str, Metric] = field(repr=False)
    cross_section: dict[str, list[list[float]]] = field(repr=False)

    def to_dict(self) -> dict[str, dict[str, Any]]:
        return {name: asdict(metric) for name, metric in self.metrics.items()}
