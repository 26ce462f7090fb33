"""Repairs an evaluation with the mitigations M1 to M6."""

import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ...reporting import Result, Step
from .. import Bounds, Norm

if TYPE_CHECKING:
    from torch import Tensor

BUDGET = 10_000  # queries per sample


@dataclass(frozen=True, repr=False)
class Repaired(Result):
    """`remaining` has the indicators that still trigger on the repaired attack.

    `obstacles` are what stops or bends the model's gradient, each as "round at defence.py:12".
    """

    adversarials: "Tensor"
    robust_accuracy: float
    steps: list[Step]
    remaining: list[str]
    obstacles: list[str] = field(default_factory=list)
    interrupted: bool = False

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
    storage: str | os.PathLike[str] | None = None,
) -> Repaired:
    """Attack the model, mitigating what the indicators show, until nothing more breaks.

    `x` (n, ...) and `y` (n,) are inputs and labels, or `x` is a DataLoader of both. `budget` is in
    model queries per sample. Every success is verified on the original model, which is not altered.
    Ctrl-C returns what has been found. With a file for `storage`, a second call resumes the first.
    """
    from ..arguments import problem_of  # these import torch
    from ..evaluations import offered_as_proof
    from ..progress import bar
    from .run import run

    if isinstance(budget, bool) or not isinstance(budget, int) or budget < 0:
        raise ValueError(f"budget must be a number of queries per sample, not {budget!r}")
    if not isinstance(storage, str | os.PathLike | None):
        raise TypeError(f"storage must be the path of a file, not {storage!r:.60}")
    problem = problem_of(model, x, y, eps, norm, bounds, reject, seed, batch_size)
    with bar("repairing", progress) as show:
        found = run(problem, budget, storage, show)
    after, details = found.evaluation, (found.remaining, found.obstacles, found.interrupted)
    accuracy, report = after.accuracy.repaired or 0.0, offered_as_proof(after)
    return Repaired(found.points, accuracy, after.repair, *details, report=report)
