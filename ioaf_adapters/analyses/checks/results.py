"""What the checks and the metrics return. Both print, and show in a notebook."""

from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from ...reporting import Check, Report, Result
from ...reporting.data import Metric, Status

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
class Binarized(Result):
    """The rates are shares of the `tested` samples, each with its 95% interval, or None.

    `missed` are the samples whose planted example the attack did not find. `inverted` has the
    status and the figures of the run with the detector inverted.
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

    @classmethod
    def of(cls, check: Check, layers: list[str], report: Report) -> "Binarized":
        def part(prefix: str) -> dict[str, Any]:
            figures: Any = {
                it.removeprefix(prefix): check.figures[it]
                for it in check.figures
                if it.startswith(prefix)
            }
            found = {name: figures.get(name, 0) for name in ("tested", "skipped", "hardness")}
            for name in ("success", "random_success"):
                found[f"{name}_rate"] = rate = figures.get(f"{name}_rate")
                ends = [figures.get(f"{name}_{end}") for end in ("low", "high")]
                found[f"{name}_interval"] = None if rate is None else ends
            return found

        status = check.figures.get("inverted_status")
        inverted = {"status": status, **part("inverted_")} if status else None
        known: Any = {"missed": check.samples, "layers": layers, "inverted": inverted}
        return cls(check.status, check.reason, **part(""), **known, report=report)


@dataclass(frozen=True)
class Measured(Result):
    """`cross_section` has the mean loss along the gradient, as (multiple of eps, loss) points."""

    metrics: dict[str, Metric] = field(repr=False)
    cross_section: dict[str, list[list[float]]] = field(repr=False)

    def to_dict(self) -> dict[str, dict[str, Any]]:
        return {name: asdict(metric) for name, metric in self.metrics.items()}
