"""`repair`, which attacks a model and mitigates each failure that the indicators show.

The mitigations are M1 to M6 of Pintor et al. This module is the public function and its result.
run.py conducts one call, and protocol.py decides which attacks it runs.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ...evaluation.task import Margin, Reject, Task
from ...reporting import Report, Result, Step
from .. import Bounds, Norm

if TYPE_CHECKING:
    from torch import Tensor

BUDGET = 10_000  # A repair may take so many queries for each sample, by default.


@dataclass(frozen=True, repr=False)
class Repaired(Result):
    """The result of `repair`.

    adversarials: the best point of each sample, as the model takes it, in the shape of x.
    robust_accuracy: the model's accuracy on those points.
    steps: the mitigations that were tried, each with what it gained and what it cost.
    remaining: the indicators that still trigger on the repaired attack.
    obstacles: what stops or bends the model's gradient, each as "round at defence.py:12".
    interrupted: whether Ctrl-C ended the repair early.
    cut_short: whether `seconds` ended it early.
    queries: the rows that this call sent through the model.
    passes: the batches that those were in.
    perturbations: under a manipulation h, the delta of each sample. `adversarials` is h(x, delta).
    miou: in a segmentation, the lowest mIoU that was found. `robust_accuracy` is over pixels.
    miou_adversarials: the points that give this mIoU, in the shape of x.
    """

    adversarials: "Tensor"
    robust_accuracy: float
    steps: list[Step]
    remaining: list[str]
    obstacles: list[str] = field(default_factory=list)
    interrupted: bool = False
    perturbations: "Tensor | None" = None
    cut_short: bool = False
    queries: int = 0
    passes: int = 0
    miou: float | None = None
    miou_adversarials: "Tensor | None" = None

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
    margin: Margin | None = None,
    ignore_index: int | None = None,
    certified: Any = None,
    seed: int = 0,
    budget: int = BUDGET,
    seconds: float | None = None,
    batch_size: int = 256,
    progress: bool = True,
    storage: str | os.PathLike[str] | None = None,
    pictures: bool = False,
) -> Repaired:
    """Attack the model, mitigating what the indicators show, until nothing more breaks.

    Every success is verified on the original model. Ctrl-C returns what has been found.

    model: a function from inputs to scores, such as an `nn.Module`. It is not altered.
    x: the inputs, of shape (n, ...), or a DataLoader of inputs and labels.
    y: the labels, masks or what `margin` needs. Leave it out if `x` is a DataLoader.
    eps: the radius of the ball. A tensor gives one by sample, channel or feature.
    norm: "Linf", "L2", "L1" or "L0".
    bounds: the inputs' range (low, high). An edge may be a tensor or None, and None is no range.
    reject: the class that means "rejected", or a function from the model's output to a score for
        each row, which rejects above 0.
    targets: the class to reach, or one for each sample. None is an untargeted attack.
    mask: True where a feature may change. It broadcasts against `x`.
    integer: True, or a flag for each feature, where features move in whole steps.
    args: further inputs with a row for each sample. The model is called as `model(x, *args)`.
    manipulation: a function of `(x, delta)` that makes the model's input. `eps` bounds `delta`.
    shape: the shape of one sample's `delta`. By default it is that of the sample.
    margin: a function of `(output, y)` that says what a success is, for any output and any `y`. It
        gives a number for each sample, which is below zero where the attacker has won.
    ignore_index: in a segmentation, the label of the pixels that do not count.
    certified: True for each sample that a verifier has certified for this task. Those get only a
        short attack, and the report brackets the true accuracy from both sides.
    seed: the seed of all random draws, the model's included.
    budget: the model's queries that may be spent for each sample.
    seconds: stop after about this long, with what has been found.
    batch_size: the most rows that the model gets at once. It is halved if memory runs out.
    progress: show the progress on stderr, if the repair takes more than a few seconds.
    storage: a file in which the progress is kept, so that a second call resumes the first.
    pictures: keep pictures of a few inputs in the result's report.
    """
    from ...core.progress import bar  # These import torch.
    from ...core.time_limit import TimeLimit
    from ..arguments import examples_of, problem_of, require_budget, require_seconds
    from ..evaluations import joined, wants_pictures
    from .certified import flags_of
    from .run import run

    require_budget(budget)
    if not isinstance(storage, str | os.PathLike | None):
        raise TypeError(f"storage must be the path of a file, not {storage!r:.60}")
    require_seconds(seconds)
    limit = TimeLimit(seconds)
    task = Task(
        eps=eps,
        norm=norm,
        bounds=bounds,
        reject=reject,
        targets=targets,
        mask=mask,
        integer=integer,
        args=args,
        manipulation=manipulation,
        shape=shape,
        margin=margin,
        ignore_index=ignore_index,
    )
    problem = problem_of(model, x, y, task, seed=seed, batch_size=batch_size)
    flags = flags_of(certified, problem, x)
    with bar("repairing", shown=progress, seconds=seconds) as show:
        outcome = run(
            problem, flags, budget, limit, storage, show, pictures=wants_pictures(pictures)
        )
    for_miou: dict[str, Any] = {}
    if outcome.miou_points is not None:
        miou = outcome.evaluation.miou
        for_miou["miou"] = miou and miou.repaired
        for_miou["miou_adversarials"] = examples_of(problem, outcome.miou_points)["adversarials"]
    result = Repaired(
        robust_accuracy=outcome.evaluation.accuracy.repaired or 0.0,
        steps=outcome.evaluation.repair,
        remaining=outcome.remaining,
        obstacles=outcome.obstacles,
        interrupted=outcome.interrupted,
        cut_short=outcome.cut_short,
        queries=outcome.cost.queries,
        passes=outcome.cost.passes,
        report=Report([outcome.evaluation]),
        **examples_of(problem, outcome.points),
        **for_miou,
    )
    return joined(result)
