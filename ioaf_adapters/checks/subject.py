"""The attack under test, from whichever library, as something that runs at any eps."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..engine import baseline, geometry, variants
from ..engine.arena import Arena, Task
from ..engine.borrowed import library
from ..tracing.model import as_tensor
from ..tracing.threat import Region, per_row

DEFAULT_STEPS = 100


def _is_from(attack: Any, package: str) -> bool:
    return any(cls.__module__.partition(".")[0] == package for cls in type(attack).__mro__)


class Subject:
    def __init__(self, attack: Any, eps: float) -> None:
        methods = ("__call__", "generate", "run_standard_evaluation", "perturb")
        if attack is not None and (
            isinstance(attack, type) or not any(hasattr(attack, it) for it in methods)
        ):
            raise TypeError(
                "attack must be an attack object of a supported library, or a function of "
                f"(model, x, y, eps), not {attack!r:.60}"
            )
        self.attack, self._eps = attack, eps
        named = getattr(attack, "func", attack)
        self.name = "PGD" if attack is None else getattr(named, "__name__", type(named).__name__)
        self.steps = DEFAULT_STEPS if attack is None else variants.steps_of(attack)

    def on(
        self, arena: Arena, steps: int | None = None, own_start: bool = True
    ) -> Callable[[Task], Tensor]:
        """With `steps`, or without `own_start`, the default PGD stands in where need be."""
        attack = self.attack
        if attack is not None and steps:
            attack = variants.with_steps(attack, steps) if self.steps else None

        def run(task: Task) -> Tensor:
            if attack is None or not own_start:
                return baseline.best_of_pgd(arena, task, steps or DEFAULT_STEPS)
            eps, seed = task.threat.largest_eps, int(torch.randint(2**31, ()))
            with torch.enable_grad():
                result = _call(variants.with_eps(attack, eps, self._eps, seed), arena, task)
            result = result[0] if isinstance(result, tuple) else result
            if getattr(result, "shape", None) != task.threat.clean.shape:
                raise TypeError("attack must return the adversarial points, in the shape of x")
            points = as_tensor(result).to(task.threat.clean)
            # What lies outside the threat model is left to be refused; rounding is forgiven.
            nearly = Region(task.threat, 1e-3).contains(points)
            return geometry.project(task.threat, points).where(per_row(nearly, points), points)

        return run


def _call(attack: Any, arena: Arena, task: Task) -> Any:
    threat, labels = task.threat, task.goal.labels
    x, eps = threat.clean.clone(), threat.largest_eps
    low, high = float(torch.as_tensor(threat.low).min()), float(torch.as_tensor(threat.high).max())
    if _is_from(attack, "foolbox"):
        model = torch.nn.Module().eval()
        vars(model)["forward"] = arena.forward
        wrapped = library("foolbox").PyTorchModel(model, (low, high), device=x.device)
        return attack(wrapped, x, labels, epsilons=eps)[1]
    if _is_from(attack, "torchattacks"):
        return attack(x, labels)
    if hasattr(attack, "generate"):
        return attack.generate(x.cpu().numpy(), labels.cpu().numpy())
    for method in ("run_standard_evaluation", "perturb"):
        if hasattr(attack, method):
            return getattr(attack, method)(x, labels)
    parameters = inspect.signature(attack).parameters
    if "model_fn" not in parameters:
        return attack(arena.source, x, labels, eps)
    # CleverHans, whose functions have no defaults for these.
    needed = {"norm": threat.p, "eps_iter": eps / 4, "nb_iter": 40}
    needed |= {"clip_min": low, "clip_max": high} if threat.boxed else {}
    unset = (inspect.Parameter.empty, None, math.inf, -math.inf)
    needed = {
        key: it
        for key, it in needed.items()
        if key in parameters and parameters[key].default in unset
    }
    needed |= {"sanity_checks": False} if "sanity_checks" in parameters else {}
    return attack(model_fn=arena.forward, x=x, y=labels, eps=eps, **needed)
