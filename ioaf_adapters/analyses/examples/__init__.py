"""Gives a verdict on adversarial examples from any source, under a threat model that is stated."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ...evaluation.task import Margin, Reject, Task
from ...reporting import Report, Result, Verdict
from .. import Bounds, Norm

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, repr=False)
class CheckedExamples(Result):
    """The `verdict` is on `reported_accuracy`, which is the accuracy on the given examples.

    `adversarials` has the shape of x, and holds the best valid point that is known for each sample.
    `robust_accuracy` is the accuracy on those points, or None if the verdict is "invalid". It is an
    upper bound, since the counter-attack may try only some of the samples.
    """

    verdict: Verdict
    reported_accuracy: float
    robust_accuracy: float | None
    adversarials: "Tensor"

    def __repr__(self) -> str:
        return f"<CheckedExamples: {self.reported_accuracy:.1%}, {self.verdict}>"


def check_examples(
    model: Any,
    x: Any,
    y: Any,
    adversarials: Any,
    *,
    eps: Any,
    norm: Norm = "Linf",
    bounds: Bounds = (0, 1),
    reject: Reject = None,
    targets: Any = None,
    mask: Any = None,
    integer: Any = None,
    args: Sequence[Any] = (),
    manipulation: None = None,
    shape: None = None,
    margin: Margin | None = None,
    ignore_index: int | None = None,
    seed: int = 0,
    batch_size: int = 256,
    progress: bool = True,
    pictures: bool = False,
) -> CheckedExamples:
    """Tell whether the model's accuracy on these adversarial examples can be believed.

    model: a function from inputs to scores, such as an `nn.Module`. It is not altered.
    x: the inputs, of shape (n, ...), or a DataLoader of inputs and labels.
    y: the labels, masks or what `margin` needs. It is None if `x` is a DataLoader.
    adversarials: a tensor or an array in the shape of `x`, with one perturbed input per sample.
    eps: the radius of the ball. A tensor gives one by sample, channel or feature.
    norm: "Linf", "L2", "L1" or "L0".
    bounds: the inputs' range (low, high). An edge may be a tensor or None, and None is no range.
    reject: the class that means "rejected", or a function from the model's output to a score for
        each row, which rejects above 0.
    targets: the class to reach, or one for each sample. None is an untargeted attack.
    mask: True where a feature may change. It broadcasts against `x`.
    integer: True, or a flag for each feature, where features move in whole steps.
    args: further inputs with a row for each sample. The model is called as `model(x, *args)`.
    manipulation, shape: these are refused, since a manipulated input does not show its `delta`.
    margin: a function of `(output, y)` that says what a success is, for any output and any `y`. It
        gives a number for each sample, which is below zero where the attacker has won.
    ignore_index: in a segmentation, the label of the pixels that do not count.
    seed: the seed of all random draws, the model's included.
    batch_size: the most rows that the model gets at once. It is halved if memory runs out.
    progress: show on stderr how far the work is, once it has taken a few seconds.
    pictures: keep pictures of a few inputs in the result's report.
    """
    from ...core.progress import bar  # These import torch.
    from ..arguments import examples_of, problem_of
    from ..evaluations import joined, wants_pictures
    from .points import points_of
    from .run import best_known_accuracy, run

    if manipulation is not None:
        raise ValueError(
            "check_examples takes no manipulation, since the manipulated inputs do not show "
            "whether their perturbations kept to eps. Attack that task with ioaf.repair."
        )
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
    given = points_of(adversarials, problem.threat)
    with bar("checking examples", shown=progress) as show:
        evaluation, best_points = run(problem, given, show, pictures=wants_pictures(pictures))
    assert evaluation.accuracy.reported is not None
    result = CheckedExamples(
        verdict=evaluation.verdict,
        reported_accuracy=evaluation.accuracy.reported,
        robust_accuracy=best_known_accuracy(evaluation),
        report=Report([evaluation]),
        **examples_of(problem, best_points),
    )
    return joined(result)
