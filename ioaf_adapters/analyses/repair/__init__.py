"""Repairs an evaluation with the mitigations M1 to M6."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ...reporting import Result, Step
from .. import Bounds, Norm

if TYPE_CHECKING:
    from torch import Tensor

BUDGET = 10_000  # queries per sample


@dataclass(frozen=True, repr=False)
class Repaired(Result):
    """`remaining` has the indicators that still trigger on the repaired attack."""

    adversarials: "Tensor"
    robust_accuracy: float
    steps: list[Step]
    remaining: list[str]

    def __repr__(self) -> str:
        return f"<Repaired: {self.robust_accuracy:.1%} after {len(self.steps)} steps>"


def repair(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    eps: float,
    norm: Norm = "Linf",
    bounds: Bounds = (0, 1),
    reject: int | None = None,
    seed: int = 0,
    budget: int = BUDGET,
    batch_size: int = 256,
    progress: bool = True,
) -> Repaired:
    """Attack the model, mitigating what the indicators show, until they are clear.

    `x` (n, ...) and `y` (n,) are inputs and labels, or `x` is a DataLoader of both. `budget` is in
    model queries per sample. Every success is verified on the original model, which is not altered.
    """
    from ..arguments import problem_of  # these import torch
    from ..baseline import run_baseline
    from ..evaluations import offered_as_proof, with_repair
    from ..progress import bar
    from .protocol import Protocol

    if isinstance(budget, bool) or not isinstance(budget, int) or budget < 0:
        raise ValueError(f"budget must be a number of queries per sample, not {budget!r}")
    problem = problem_of(model, x, y, eps, norm, bounds, reject, seed, batch_size)
    with bar("repairing", progress) as show, problem.entered():
        show("plain PGD", 0)
        before = run_baseline(problem, "repair")
        protocol = Protocol(problem, before, budget, show).run()
        after = with_repair(before, protocol.steps, problem.verified())
    remaining, accuracy = [each.code for each in protocol.remaining], after.accuracy.repaired or 0.0
    report = offered_as_proof(after)
    return Repaired(problem.best.points, accuracy, after.repair, remaining, report=report)
