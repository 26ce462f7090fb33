"""`robustness_curve`, which finds each sample's nearest adversarial example.

This module is the public function. result.py has what it returns, and run.py conducts one call.
The search itself is `attacks.minimum_norm`.
"""

from collections.abc import Callable, Sequence
from typing import Any

from ...evaluation.task import Margin, Reject, Task
from .. import Bounds, Norm
from .result import RobustnessCurve


def robustness_curve(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    norm: Norm = "L2",
    bounds: Bounds = (0, 1),
    reject: Reject = None,
    targets: Any = None,
    mask: Any = None,
    integer: Any = None,
    args: Sequence[Any] = (),
    manipulation: Callable[[Any, Any], Any] | None = None,
    shape: int | Sequence[int] | None = None,
    margin: Margin | None = None,
    seed: int = 0,
    budget: int | None = None,
    seconds: float | None = None,
    batch_size: int = 256,
    progress: bool = True,
) -> RobustnessCurve:
    """Find each sample's smallest adversarial distance, and so the accuracy at every eps.

    Every distance is that of a point verified on the original model, so the true one can only be
    smaller. Ctrl-C returns what has been found.

    model: a function from inputs to scores, such as an `nn.Module`. It is not altered.
    x: the inputs, of shape (n, ...), or a DataLoader of inputs and labels.
    y: the labels, or what `margin` needs. Leave it out if `x` is a DataLoader.
    norm: "Linf", "L2", "L1" or "L0".
    bounds: the inputs' range (low, high). An edge may be a tensor or None, and None is no range.
    reject: the class that means "rejected", or a function from the model's output to a score for
        each row, which rejects above 0.
    targets: the class to reach, or one for each sample. None is an untargeted attack.
    mask: True where a feature may change. It broadcasts against `x`.
    integer: True, or a flag for each feature, where features move in whole steps.
    args: further inputs with a row for each sample. The model is called as `model(x, *args)`.
    manipulation: a function of `(x, delta)` that makes the model's input. A distance is then the
        norm of `delta`.
    shape: the shape of one sample's `delta`. By default it is that of the sample.
    margin: a function of `(output, y)` that says what a success is, for any output and any `y`. It
        gives a number for each sample, which is below zero where the attacker has won.
    seed: the seed of all random draws, the model's included.
    budget: the model's queries that may be spent for each sample. By default the search takes about
        850, and more if the model is random or hides its gradient.
    seconds: stop after about this long, with what has been found.
    batch_size: the most rows that the model gets at once. It is halved if memory runs out.
    progress: show the progress on stderr, if the search takes more than a few seconds.
    """
    from ...core.progress import bar  # These import torch.
    from ...core.time_limit import TimeLimit
    from ..arguments import problem_of, require_budget, require_seconds
    from ..checks.coverage import refuse_segmentation
    from ..evaluations import joined
    from .run import run

    if budget is not None:
        require_budget(budget)
    require_seconds(seconds)
    limit = TimeLimit(seconds)
    task = Task(
        eps=0,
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
    )
    problem = problem_of(model, x, y, task, seed=seed, batch_size=batch_size)
    refuse_segmentation(problem, "robustness_curve")
    with bar("measuring distances", shown=progress, seconds=seconds) as show:
        curve = run(problem, budget, limit, show)
    return joined(curve)
