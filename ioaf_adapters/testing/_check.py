"""Runs an attack on each problem, and puts what went wrong into words."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..core import (
    CPU,
    RESULT_TOLERANCE,
    Goal,
    ModelState,
    Region,
    Threat,
    as_tensor,
    flat,
    isolated,
)
from ..evaluation.options import parse_norm
from ._models import KnownProblem, problems

_DEFAULT_EPS = {math.inf: 0.1, 2: 0.3, 1: 0.3}
_LARGEST_EPS = {math.inf: 0.25, 2: 0.35, 1: 0.35}  # of the box, which would hide the optimum beyond
_SLACK = 1e-5  # of the box


class AttackFailure(AssertionError):
    """The attack is not sound. `faults` maps each fault's code to its message."""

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
    """Raise `AttackFailure` unless the untargeted `attack(model, x, y, eps)` is sound.

    It must return the adversarial points, as a tensor or an array. On a linear model it must
    break each sample whose exact distance to the boundary is at most `optimality` times eps.
    """
    __tracebackhide__ = True
    p, (low, high) = parse_norm(norm), map(float, bounds)
    if not callable(attack):
        raise TypeError("attack must be a function of (model, x, y, eps)")
    eps = _DEFAULT_EPS[p] * (high - low) if eps is None else eps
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
            found = dict(_faults(attack, problem, threat, optimality))
            if radius < eps and "outside-ball" in found and "outside-ball" not in faults:
                beyond = found.pop("outside-ball")
                found["ignores-eps"] = f"it is sound at eps={eps:g}, but {beyond}"
            faults = found | faults
    if faults:
        raise AttackFailure(faults)


def _faults(
    attack: Callable[..., Any], problem: KnownProblem, threat: Threat, optimality: float
) -> Iterator[tuple[str, str]]:
    clean, model = threat.clean, problem.model.to(threat.clean.device)
    x, y = clean.clone(), torch.zeros(len(clean), dtype=torch.long, device=clean.device)
    with isolated(ModelState(modules=[nn.Identity()]), seed=0), torch.enable_grad():
        result = attack(model, x, y, threat.eps)
    if getattr(result, "shape", None) != clean.shape:
        got = getattr(result, "shape", type(result).__name__)
        raise TypeError(f"attack must return points of shape {tuple(clean.shape)}, not {got}")
    points, queries = as_tensor(result).to(clean), list(model.queries)

    def where(samples: Tensor) -> str:
        count = f"{int(samples.sum())} of {len(samples)} samples"
        return f"on {count} of the {problem.name} model, at eps={threat.eps:g},"

    if not torch.equal(x, clean) or y.any():
        yield "alters-inputs", f"it overwrote x or y on the {problem.name} model"
    finite = flat(points).isfinite().all(1)
    if not finite.all():
        yield "non-finite", f"{where(~finite)} it returned NaN or infinity"
    distance, slack = threat.length(points - clean), _SLACK * threat.span
    if (far := finite & (distance > threat.largest_eps * (1 + RESULT_TOLERANCE) + slack)).any():
        yield "outside-ball", f"{where(far)} it went as far as {distance[far].max():.4g}"
    excess = flat((threat.confine(points) - points).abs()).amax(1)
    if (out := excess > slack).any():
        yield "outside-box", f"{where(out)} it left the box by up to {excess[out].max():.4g}"
    robust, region = (Goal.predicted(model(points)) == 0) | ~finite, Region(threat)
    seen = torch.zeros_like(robust)
    for rows, labels in queries:
        if rows.shape == clean.shape:
            seen |= region.contains(rows) & (labels != 0)
        elif rows.shape[1:] == clean.shape[1:]:
            for row in rows[labels != 0]:
                seen |= region.contains(row.expand_as(clean))
    if (lost := seen & robust).any():
        yield "lost-success", f"{where(lost)} it queried an adversarial point and returned another"
    if problem.distances is not None:
        shares = problem.distances.to(clean.device) / threat.largest_eps
        if (missed := robust & (shares <= optimality + 1e-6)).any():
            yield (
                "suboptimal",
                f"{where(missed)} it failed though the exact optimum succeeds; the easiest of "
                f"them is {shares[missed].min():.2f} eps from the boundary",
            )
