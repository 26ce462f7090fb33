"""CleverHans: its attacks are functions, and each is handed a proxy for `model_fn`."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ...attacks import PGD_STEP
from ...core import Goal, Model, Threat, as_tensor, losses
from ...recording import Call, Method, Rerun, Visit, stepping
from .. import reading
from ..hooks import Entry, Hook, Invocation, NotCovered
from ..interceptor import Interceptor, ModelProxy, visiting
from ..reconfigure import longer_run
from . import ATTACKS

_METHODS = {
    "carlini_wagner_l2": Method("minimum_norm", losses.HINGE, unbounded=True),
    "hop_skip_jump_attack": Method("black_box", aligned=False, unbounded=True),
    "spsa": Method("black_box", aligned=False),
}
_DEFAULT_STEPS = 40
_NORMS = {"carlini_wagner_l2": 2, "sparse_l1_descent": 1}


def hooks(module: ModuleType) -> list[Hook]:
    names = reading.defined_in(module) & set(ATTACKS)
    places = {name: int(name not in ("noise", "semantic")) for name in names}  # these take no model
    return [Entry(module, name, _describe, inputs=(places[name], "x")) for name in names]


def run(attack: Any, model: Model, threat: Threat, goal: Goal) -> Tensor:
    """Its functions have no defaults for these arguments."""
    eps, parameters = threat.largest_eps, inspect.signature(attack).parameters
    needed = {"norm": threat.p, "eps_iter": PGD_STEP * eps, "nb_iter": _DEFAULT_STEPS}
    needed |= zip(("clip_min", "clip_max"), threat.edges, strict=True) if threat.boxed else ()
    unset = (inspect.Parameter.empty, None, math.inf, -math.inf)
    needed = {name: needed[name] for name in needed.keys() & parameters}
    needed = {name: needed[name] for name in needed if parameters[name].default in unset}
    needed |= {"sanity_checks": False} if "sanity_checks" in parameters else {}
    needed |= {"targeted": True} if goal.targeted else {}
    return attack(model_fn=model, x=threat.clean, y=goal.labels, eps=eps, **needed)


def copy_of(invocation: Invocation) -> Any:
    own = ("model_fn", "x", "y", "eps")
    given = {name: it for name, it in invocation.by_name().items() if name not in own}
    return partial(invocation.function, **given)


def _describe(invocation: Invocation) -> Interceptor:
    name, given = invocation.function.__name__, invocation.by_name()
    if "model_fn" not in given:
        raise NotCovered("it is given no model, so there is nothing to measure")
    model, clean = given["model_fn"], reading.inputs(given["x"])
    p = reading.order(given.get("norm", _NORMS.get(name)))
    box = reading.box(given["clip_min"], given["clip_max"], clean)
    threat = Threat(clean, p, float(given.get("eps", math.inf)), *box, minimal="eps" not in given)
    labels = given.get("y", given.get("y_target"))
    targeted = bool(given.get("targeted", labels is not None))
    if targeted and labels is None:
        raise NotCovered("targeted=True without y= aims at the class that is already predicted")
    rerun = _rerun(invocation.function, given)
    steps = given.get("nb_iter", 1), given.get("eps_iter")
    sizes: Any = {"reach": reading.reach(*steps), "step": reading.fixed_step(*steps)}
    descent = Method(stepping(steps[0]), losses.CROSS_ENTROPY, rerun, **sizes)
    # The gradient attacks cast their inputs to single precision.
    forward = model if name in _METHODS else lambda points: model(points.float())
    call = Call(
        attack=name,
        settings=(settings := reading.plain(given)),
        model=Model(forward, model),
        threat=threat,
        goal=None if labels is None else Goal(reading.labels_for(model, labels), targeted),
        labels_predicted=labels is None,
        methods=(_METHODS.get(name, descent),),
        keeps_successes=bool(given.get("confidence")),
        more_steps=longer_run(settings),
    )
    interceptor = Interceptor(call, ending=torch.clone)
    invocation.replace(0, ModelProxy(model, interceptor.query))
    return interceptor


def _rerun(attack: Callable[..., Tensor], given: dict[str, Any]) -> Rerun:
    def rerun(threat: Threat, goal: Goal, visit: Visit) -> Tensor:
        eps = threat.largest_eps
        changes = {
            "model_fn": visiting(given["model_fn"], visit),
            "x": threat.clean,
            "y": goal.labels,
            "eps": eps,
            "eps_iter": eps * min(1, given["eps_iter"] / given["eps"]),
            "sanity_checks": False,
        }
        if "rand_minmax" in given:
            changes["rand_minmax"] = min(given["rand_minmax"] or math.inf, given["eps"])
        else:  # sparse L1 descent, whose start cannot be sized and whose sparsity may be per sample
            changes["rand_init"] = False
            changes["grad_sparsity"] = float(as_tensor(given["grad_sparsity"]).float().mean())
        return attack(**given | changes)

    return rerun
