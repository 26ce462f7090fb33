"""`search`, the search for an adaptive attack after Yao et al. (2021).

This module is its public function. algorithm.py runs the search within the limits in budget.py,
state.py stores its progress, and attack.py is the attack that it finds.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from ...evaluation.task import Margin, Reject, Task
from .. import Bounds, Norm

if TYPE_CHECKING:
    from .result import Searched


def search(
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
    seed: int = 0,
    budget: Literal["default", "paper"] | str | Mapping[str, float] = "default",
    steer: bool = True,
    storage: Any = None,
    batch_size: int = 256,
    progress: bool = True,
    seconds: float | None = None,
) -> "Searched":
    """Search for the sequence of attacks, and the surrogate, that break the most samples.

    model: a function from inputs to scores, such as an `nn.Module`. It is not altered.
    x: the inputs, of shape (n, ...), or a DataLoader of inputs and labels.
    y: the labels, or what `margin` needs. Leave it out if `x` is a DataLoader.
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
    ignore_index: this is for a segmentation, which only `repair` and `check_examples` take.
    seed: the seed of all random draws, the model's included.
    budget: "default", "paper", or a dict of changes to the default, such as `{"queries": 5000}`,
        which are the model's queries for each sample, in all. docs/search.md lists the keys.
    steer: start from what `repair` finds, and skip the attacks that the indicators rule out.
    storage: a file, or an Optuna storage or its URL. Through it a second call resumes the search,
        and several processes share one.
    batch_size: the most rows that the model gets at once. It is halved if memory runs out.
    progress: show on stderr how far the work is, once it has taken a few seconds.
    seconds: stop after this long, with what has been found. The result is then `cut_short`.
    """
    from ...core.progress import bar  # These import torch.
    from ...core.time_limit import TimeLimit
    from ..arguments import problem_of, require_seconds
    from ..checks.coverage import refuse_segmentation
    from ..evaluations import joined
    from .algorithm import find
    from .budget import budget_of

    require_seconds(seconds)
    time_limit = TimeLimit(seconds)
    limits = budget_of(budget)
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
    refuse_segmentation(problem, "search")
    with bar("searching", shown=progress, seconds=seconds) as show, problem.entered():
        result = find(problem, limits, steer, storage, show, time_limit)
    return joined(result)
