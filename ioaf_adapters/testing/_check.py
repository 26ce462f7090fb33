"""Runs an attack on the problems of `_models`, and puts what went wrong into words.

Each problem is a small model with inputs on which the right answer is known. The attack runs on
each at the given eps and at a quarter of it, which exposes one that ignores its eps.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..core import (
    CPU,
    RESULT_TOLERANCE,
    Goal,
    Model,
    ModelState,
    Region,
    Threat,
    as_tensor,
    flat,
    isolated,
)
from ..evaluation.task import parse_norm
from ._models import KnownProblem, problems

# These are shares of the input range, and the first two have one for each norm.
_DEFAULT_EPS = {math.inf: 0.1, 2: 0.3, 1: 0.3}
_LARGEST_EPS = {math.inf: 0.25, 2: 0.35, 1: 0.35}  # Beyond these, the box would hide the optimum.
_SLACK = 1e-5  # Rounding may take a point so far outside the ball or the box.


class AttackFailure(AssertionError):
    """Says that an attack is not sound. `faults` maps each fault's code to its message."""

    def __init__(self, faults: dict[str, str]) -> None:
        self.faults = faults
        lines = (f"\n- {code}: {message}" for code, message in faults.items())
        super().__init__("the attack is not sound:" + "".join(lines))


def check_attack(
    attack: Callable[[nn.Module, Tensor, Tensor, float], Any],
    *,
    norm: str | float = "Linf",
    eps: float | None = None,
    bounds: tuple[float, float] = (0, 1),
    shape: tuple[int, ...] = (3, 8, 8),
    classes: int = 10,
    optimality: float = 0.8,
    device: str | torch.device = "cpu",
) -> None:
    """Raise `AttackFailure` unless an untargeted attack is sound on some small models.

    Args:
        attack: A function `attack(model, x, y, eps)` that returns the adversarial points, as a
            tensor or an array in the shape of `x`.
        norm: The norm that bounds the attack: "Linf", "L2" or "L1".
        eps: The radius that the attack gets. It also runs at a quarter of that. The default is 0.1
            of the input range under Linf, and 0.3 under the other norms. It may be at most 0.25 and
            0.35 of that range.
        bounds: The lowest and the highest valid input value.
        shape: The shape of one input.
        classes: The number of the models' outputs, which is at least 2.
        optimality: On a linear model, the attack must break each sample whose exact distance to
            the decision boundary is at most this share of eps.
        device: The device that the models and the inputs are put on.

    The exception's `faults` have these codes:

    - "alters-inputs": The attack wrote into `x` or `y`.
    - "non-finite": It returned NaN or infinity.
    - "outside-ball" and "outside-box": It went beyond eps, or beyond the bounds.
    - "ignores-eps": It kept to eps, but not to a quarter of it.
    - "lost-success": It queried a valid adversarial point, and returned one that is none.
    - "suboptimal": It missed a sample that `optimality` requires.
    """
    __tracebackhide__ = True
    p = parse_norm(norm)
    low, high = map(float, bounds)
    if not callable(attack):
        raise TypeError("attack must be a function of (model, x, y, eps)")
    if eps is None:
        eps = _DEFAULT_EPS[p] * (high - low)
    largest = _LARGEST_EPS[p] * (high - low)
    if not 0 < eps <= largest < math.inf:
        raise ValueError(f"eps must lie in (0, {largest:g}], or the box would hide the optimum")
    if classes < 2:
        raise ValueError("classes must be 2 or more")
    faults: dict[str, str] = {}
    for radius in (eps, eps / 4):
        with CPU:
            known = problems(tuple(shape), classes, p, radius, low, high)
        for problem in known:
            threat = Threat(problem.x.to(device), p, radius, low, high)
            new_faults = dict(_faults(attack, problem, threat, optimality))
            if radius < eps and "outside-ball" in new_faults and "outside-ball" not in faults:
                message = new_faults.pop("outside-ball")
                new_faults["ignores-eps"] = f"it is sound at eps={eps:g}, but {message}"
            faults = new_faults | faults  # Each fault keeps its first message.
    if faults:
        raise AttackFailure(faults)


def _faults(
    attack: Callable[..., Any], problem: KnownProblem, threat: Threat, optimality: float
) -> Iterator[tuple[str, str]]:
    """Run the attack on one problem, and yield the code and the message of each fault."""
    clean = threat.clean
    model = problem.model.to(clean.device)
    x = clean.clone()
    y = torch.zeros(len(clean), dtype=torch.long, device=clean.device)
    goal = Goal(y.clone())
    with isolated(ModelState(modules=[nn.Identity()]), seed=0), Model.with_gradients():
        result = attack(model, x, y, threat.eps)
    if getattr(result, "shape", None) != clean.shape:
        got = getattr(result, "shape", type(result).__name__)
        raise TypeError(f"attack must return points of shape {tuple(clean.shape)}, not {got}")
    points = as_tensor(result).to(clean)
    queries = list(model.queries)

    def where(samples: Tensor) -> str:
        count = f"{int(samples.sum())} of {len(samples)} samples"
        return f"on {count} of the {problem.name} model, at eps={threat.eps:g},"

    if not torch.equal(x, clean) or y.any():
        yield "alters-inputs", f"it overwrote x or y on the {problem.name} model"
    finite = flat(points).isfinite().all(1)
    if not finite.all():
        yield "non-finite", f"{where(~finite)} it returned NaN or infinity"

    slack = _SLACK * threat.span
    distance = threat.length(points - clean)
    is_far = finite & (distance > threat.largest_eps * (1 + RESULT_TOLERANCE) + slack)
    if is_far.any():
        yield "outside-ball", f"{where(is_far)} it went as far as {distance[is_far].max():.4g}"
    excess = flat((threat.confine(points) - points).abs()).amax(1)
    is_outside = excess > slack
    if is_outside.any():
        largest_excess = excess[is_outside].max()
        yield "outside-box", f"{where(is_outside)} it left the box by up to {largest_excess:.4g}"

    is_robust = ~goal.met_by(goal.class_of(model(points))) | ~finite
    is_lost = _has_queried_success(queries, threat) & is_robust
    if is_lost.any():
        what = "it queried an adversarial point and returned another"
        yield "lost-success", f"{where(is_lost)} {what}"
    if problem.distances is not None:
        shares = problem.distances.to(clean.device) / threat.largest_eps
        is_missed = is_robust & (shares <= optimality + 1e-6)
        if is_missed.any():
            yield (
                "suboptimal",
                f"{where(is_missed)} it failed though the exact optimum succeeds; the easiest of "
                f"them is {shares[is_missed].min():.2f} eps from the boundary",
            )


def _has_queried_success(queries: list[tuple[Tensor, Tensor]], threat: Threat) -> Tensor:
    """Return whether a valid adversarial point of each sample is among the model's queries.

    Each query has its rows and their predicted classes. All true labels are 0.
    """
    clean = threat.clean
    region = Region(threat)
    has_success = torch.zeros(len(clean), dtype=torch.bool, device=clean.device)
    for rows, predicted in queries:
        if rows.shape == clean.shape:
            has_success |= region.contains(rows) & (predicted != 0)
        elif rows.shape[1:] == clean.shape[1:]:  # Any of these rows may belong to any sample.
            for row in rows[predicted != 0]:
                has_success |= region.contains(row.expand_as(clean))
    return has_success
