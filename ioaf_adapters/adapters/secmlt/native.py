"""SecML-Torch's own, modular attacks, whose constraints state the threat model."""

import math
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from ...core import Bound, Goal, Loss, Threat, losses, per_row
from ...recording import Call, Method, Visit, stepping
from .. import reading
from ..hooks import NotCovered
from ..interceptor import visiting

_LOOP = ("_run", "_run_loop", "_loss_and_grad", "forward_loss")


def _is_a(item: object, name: str) -> bool:
    return bool(reading.known_as(item, "secmlt", {name: True}))


def has_fixed_eps(attack: Any) -> bool:
    return _is_a(attack, "ModularEvasionAttackFixedEps")


def described(attack: Any, call: Call) -> Call:
    threat = _threat(attack, call.threat.clean)
    settings = {**call.settings, "initializer": type(attack.initializer).__name__}
    settings["loss_function"] = type(attack.loss_function).__name__
    method = _method(attack, call.model.source, threat)
    return replace(call, settings=settings, threat=threat, methods=(method,))


def _threat(attack: Any, clean: Tensor) -> Threat:
    manipulation = attack.manipulation_function
    if not reading.is_stock(manipulation, "_apply_manipulation", "secmlt"):
        raise NotCovered(f"its manipulation, {type(manipulation).__name__}, may be no Lp ball")
    changes, domain = manipulation.perturbation_constraints, manipulation.domain_constraints
    balls = [each for each in changes if _is_a(each, "LpConstraint")]
    masks = [each.mask for each in changes if _is_a(each, "MaskConstraint")]
    boxes = [(each.lb, each.ub) for each in domain if _is_a(each, "ClipConstraint")]
    is_known = len(balls) + len(masks) + len(boxes) == len(changes) + len(domain)
    if not is_known or len(balls) != 1 or len(masks) > 1 or len(boxes) > 1:
        names = ", ".join(type(each).__name__ for each in (*changes, *domain))
        raise NotCovered(f"its constraints ({names}) are not one Lp ball, box and mask")
    minimal = _is_a(attack, "ModularEvasionAttackMinDistance")  # which moves the radius as it goes
    low, high = boxes[0] if boxes else (None, None)
    mask = masks[0].reshape(clean.shape).to(clean.device) if masks else None
    eps = math.inf if minimal else _eps(balls[0].radius, clean)
    return Threat(
        clean, reading.order(balls[0].p), eps, *reading.box(low, high, clean), mask, minimal
    )


def _eps(radius: Tensor, clean: Tensor) -> Bound:
    """It keeps even a single radius in a float32 tensor, where 0.1 is 0.100000001."""
    if radius.numel() == 1:
        return float(f"{float(radius):.7g}")
    return reading.bound(per_row(radius, clean), clean)


def _loss(function: Any) -> Loss | None:
    is_plain = type(function) is nn.CrossEntropyLoss and function.weight is None
    if is_plain and not function.label_smoothing:
        return losses.CROSS_ENTROPY
    return losses.MARGIN if type(function).__name__ == "LogitDifferenceLoss" else None


def _method(attack: Any, model: Any, threat: Threat) -> Method:
    if _is_a(attack, "EoTGradientMixin"):  # finite differences, on noisy copies
        return Method("black_box", aligned=False, unbounded=threat.minimal)
    loss = _loss(attack.loss_function)
    if loss is None or not all(reading.is_stock(attack, name, "secmlt") for name in _LOOP):
        return Method("observed", aligned=False, unbounded=threat.minimal)
    if threat.minimal:
        return Method("minimum_norm", loss, unbounded=True)
    # It never scores the result of its last step, so that step is lost.
    steps = attack.num_steps - 1
    size = attack.step_size if _is_a(attack, "PGDNative") else None
    reach, step = reading.reach(steps, size), reading.fixed_step(steps, size)
    rerun = partial(_rerun, attack, model, threat.largest_eps) if threat.mask is None else None
    return Method(stepping(steps), loss, rerun, reach=reach, step=step)


def resized(attack: Any, eps: float) -> Any:
    """A copy with no trackers, whose ball has this radius if it has a fixed one."""
    copy = reading.shallow_copy(attack, _trackers=None)
    if hasattr(attack, "kwargs"):
        copy.kwargs = dict(attack.kwargs)
    if hasattr(attack, "manipulation_function"):
        copy.manipulation_function = deepcopy(attack.manipulation_function)
        for each in copy.manipulation_function.perturbation_constraints:
            if has_fixed_eps(attack) and _is_a(each, "LpConstraint"):
                each.radius = eps
    return copy


def _rerun(attack: Any, model: Any, eps: float, threat: Threat, goal: Goal, visit: Visit) -> Tensor:
    copy = resized(attack, threat.largest_eps)
    copy.step_size = attack.step_size * threat.largest_eps / eps
    tapped = reading.shallow_copy(model, decision_function=visiting(model, visit))
    return copy._run(tapped, threat.clean, goal.labels)[0]
