"""Reads SecML-Torch's own attacks, which are assembled from modules, for its adapter.

Such an attack has a loss, an initialiser and a manipulation. The manipulation holds constraints on
the perturbation and on the perturbed input, and those state the threat model. We cover exactly one
Lp ball, with at most one mask and one box.
"""

import math
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from ...core import Bound, Goal, Loss, Threat, losses, per_row
from ...recording import Call, Method, Visit, stepping
from .. import reading
from ..hooks import NotCovered
from ..interceptor import visiting

# We know how an attack searches only if a user has overridden none of these.
_LOOP_METHODS = ("_run", "_run_loop", "_loss_and_grad", "forward_loss")


def _is_a(item: object, class_name: str) -> bool:
    return reading.is_a(item, "secmlt", class_name)


def has_fixed_eps(attack: Any) -> bool:
    """Return whether this is a modular attack that searches a ball of a fixed radius."""
    return _is_a(attack, "ModularEvasionAttackFixedEps")


def described(attack: Any, call: Call) -> Call:
    """Return the call, completed with the attack's threat model, method and modules."""
    threat = _threat(attack, call.threat.clean)
    settings = {
        **call.settings,
        "initializer": type(attack.initializer).__name__,
        "loss_function": type(attack.loss_function).__name__,
    }
    method = _method(attack, call.model.source, threat)
    return replace(call, settings=settings, threat=threat, methods=(method,))


def _threat(attack: Any, clean: Tensor) -> Threat:
    manipulation = attack.manipulation_function
    if not reading.is_stock(manipulation, "_apply_manipulation", "secmlt"):
        raise NotCovered(f"its manipulation, {type(manipulation).__name__}, may be no Lp ball")
    balls = _of_class(manipulation.perturbation_constraints, "LpConstraint")
    masks = _of_class(manipulation.perturbation_constraints, "MaskConstraint")
    boxes = _of_class(manipulation.domain_constraints, "ClipConstraint")
    constraints = [*manipulation.perturbation_constraints, *manipulation.domain_constraints]
    are_known = len(balls) + len(masks) + len(boxes) == len(constraints)
    if not are_known or len(balls) != 1 or len(masks) > 1 or len(boxes) > 1:
        names = ", ".join(type(constraint).__name__ for constraint in constraints)
        raise NotCovered(f"its constraints ({names}) are not one Lp ball, box and mask")

    minimal = _is_a(attack, "ModularEvasionAttackMinDistance")  # It moves the radius as it goes.
    mask = None
    if masks:
        mask = masks[0].mask.reshape(clean.shape).to(clean.device)
    eps = math.inf if minimal else _eps(balls[0].radius, clean)
    threat = Threat(clean, reading.order(balls[0].p), eps, mask=mask, minimal=minimal)
    if not boxes:
        return threat
    low, high = reading.box(boxes[0].lb, boxes[0].ub, clean)
    return replace(threat, low=low, high=high)


def _of_class(constraints: list[Any], class_name: str) -> list[Any]:
    return [constraint for constraint in constraints if _is_a(constraint, class_name)]


def _eps(radius: Tensor, clean: Tensor) -> Bound:
    if radius.numel() == 1:
        # The library keeps even a single radius in a float32 tensor, where 0.1 is 0.100000001.
        return float(f"{float(radius):.7g}")
    return reading.bound(per_row(radius, clean), clean)


def _loss(criterion: Any) -> Loss | None:
    if reading.is_plain_cross_entropy(criterion):
        return losses.CROSS_ENTROPY
    if type(criterion).__name__ == "LogitDifferenceLoss":
        return losses.MARGIN
    return None


def _method(attack: Any, model: Any, threat: Threat) -> Method:
    if _is_a(attack, "EoTGradientMixin"):  # It takes finite differences, on noisy copies.
        return Method("black_box", aligned=False, unbounded=threat.minimal)
    loss = _loss(attack.loss_function)
    if loss is None or not all(reading.is_stock(attack, name, "secmlt") for name in _LOOP_METHODS):
        return Method("observed", aligned=False, unbounded=threat.minimal)
    if threat.minimal:
        return Method("minimum_norm", loss, unbounded=True)
    steps = attack.num_steps - 1  # It never scores the result of its last step, so that is lost.
    step_size = attack.step_size if _is_a(attack, "PGDNative") else None
    # A mask has the shape of the whole batch, and a rerun has only some of its samples.
    rerun = None
    if threat.mask is None:
        rerun = partial(_rerun, attack, model, threat.largest_eps)
    return Method(
        stepping(steps),
        loss,
        rerun,
        reach=reading.reach(steps, step_size),
        step=reading.fixed_step(steps, step_size),
    )


def resized(attack: Any, eps: float) -> Any:
    """Return a copy of any attack with no trackers. If it has a fixed ball, that has radius eps."""
    copy = reading.shallow_copy(attack, _trackers=None)
    if hasattr(attack, "kwargs"):  # An attack through Adversarial Library writes to these.
        copy.kwargs = dict(attack.kwargs)
    if hasattr(attack, "manipulation_function"):
        manipulation = deepcopy(attack.manipulation_function)
        copy.manipulation_function = manipulation
        if has_fixed_eps(attack):
            for ball in _of_class(manipulation.perturbation_constraints, "LpConstraint"):
                ball.radius = eps
    return copy


def _rerun(attack: Any, model: Any, eps: float, threat: Threat, goal: Goal, visit: Visit) -> Tensor:
    """Run a copy of the attack in the threat's larger ball. `eps` is the attack's own radius."""
    copy = resized(attack, threat.largest_eps)
    copy.step_size = attack.step_size * threat.largest_eps / eps
    tapped = reading.shallow_copy(model, decision_function=visiting(model, visit))
    return copy._run(tapped, threat.clean, goal.labels)[0]
