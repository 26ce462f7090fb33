"""Gives a verdict on adversarial examples from any source, under a threat model that is stated."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ...reporting import Report, Result, Verdict
from .. import Bounds, Norm, Reject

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
    seed: int = 0,
    batch_size: int = 256,
    progress: bool = True,
    pictures: bool = False,
) -> CheckedExamples:
    """Tell whether the model's accuracy on these adversarial examples can be believed.

    `model` is any function from inputs to class scores, and is not altered. `x` (n, ...) and `y`
    (n,) are the clean inputs and their labels. `adversarials` is a tensor or an array in the shape
    of `x`, with one perturbed input for each sample. docs/tasks.md explains the arguments from
    `eps` to `args`. A `manipulation` is refused, since its results do not show their perturbation.
    With `pictures`, the result's report keeps pictures of a few inputs.
    """
    from ..arguments import examples_of, problem_of  # these import torch
    from ..evaluations import joined, wants_pictures
    from ..progress import bar
    from .points import points_of
    from .run import best_known_accuracy, run

    if manipulation is not None:
        raise ValueError(
            "check_examples takes no manipulation, since the manipulated inputs do not show "
            "whether their perturbations kept to eps. Attack that task with ioaf.repair."
        )
    problem = problem_of(locals())
    given = points_of(adversarials, problem.threat)
    with bar("checking examples", progress) as show:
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
