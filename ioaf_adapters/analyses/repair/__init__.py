"""Repairs an evaluation with the mitigations M1 to M6."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ...reporting import Report, Result, Step
from .. import Bounds, Norm, Reject

if TYPE_CHECKING:
    from torch import Tensor

BUDGET = 10_000  # queries per sample


@dataclass(frozen=True, repr=False)
class Repaired(Result):
    """`remaining` has the indicators that still trigger on the repaired attack.

    `obstacles` are what stops or bends the model's gradient, each as "round at defence.py:12".
    Under a manipulation h, `adversarials` is h(x, `perturbations`).
    """

    adversarials: "Tensor"
    robust_accuracy: float
    steps: list[Step]
    remaining: list[str]
    obstacles: list[str] = field(default_factory=list)
    interrupted: bool = False
    perturbations: "Tensor | None" = None

    def __repr__(self) -> str:
        return f"<Repaired: {self.robust_accuracy:.1%} after {len(self.steps)} steps>"


def repair(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    eps: Any,
    norm: Norm = "Linf",
    bounds: Bounds = (0, 1),
    reject: Reject = None,
    targets: Any = None,
    mask: Any = None,
    integer: Any = None,
    args: Sequence[Any] = (),
    manipulation: Callable[[Any, Any], Any] | None = None,
    shape: int | Sequence[int] | None = None,
    seed: int = 0,
    budget: int = BUDGET,
    batch_size: int = 256,
    progress: bool = True,
    storage: str | os.PathLike[str] | None = None,
    pictures: bool = False,
) -> Repaired:
    """Attack the model, mitigating what the indicators show, until nothing more breaks.

    `x` (n, ...) and `y` (n,) are inputs and labels, or `x` is a DataLoader of both. `budget` is in
    model queries per sample. Every success is verified on the original model, which is not altered.
    Ctrl-C returns what has been found. With a file for `storage`, a second call resumes the first.
    With `pictures`, the result's report keeps pictures of a few inputs.
    docs/tasks.md explains the arguments from `eps` to `shape`.
    """
    from ..arguments import examples_of, problem_of  # these import torch
    from ..evaluations import joined, wants_pictures
    from ..progress import bar
    from .run import run

    if isinstance(budget, bool) or not isinstance(budget, int) or budget < 0:
        raise ValueError(f"budget must be a number of queries per sample, not {budget!r}")
    if not isinstance(storage, str | os.PathLike | None):
        raise TypeError(f"storage must be the path of a file, not {storage!r:.60}")
    problem = problem_of(locals())
    with bar("repairing", progress) as show:
        outcome = run(problem, budget, storage, show, pictures=wants_pictures(pictures))
    result = Repaired(
        robust_accuracy=outcome.evaluation.accuracy.repaired or 0.0,
        steps=outcome.evaluation.repair,
        remaining=outcome.remaining,
        obstacles=outcome.obstacles,
        interrupted=outcome.interrupted,
        report=Report([outcome.evaluation]),
        **examples_of(problem, outcome.points),
    )
    return joined(result)
