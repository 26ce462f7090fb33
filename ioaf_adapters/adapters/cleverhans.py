"""CleverHans: its attacks are functions, and each is handed a stand-in for `model_fn`."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..tracing import losses
from ..tracing.call import Call, Method, Rerun, Visit, stepping
from ..tracing.goal import Goal
from ..tracing.model import Model
from ..tracing.threat import Threat
from . import reading
from .hooks import Entry, Hook, Invocation, NotCovered
from .watch import StandIn, Watch, visiting

_METHODS = {
    "carlini_wagner_l2": Method("minimum_norm", losses.HINGE, unbounded=True),
    "hop_skip_jump_attack": Method("black_box", aligned=False, unbounded=True),
    "spsa": Method("black_box", aligned=False),
}
_ATTACKS = {
    *_METHODS,
    *("fast_gradient_method", "projected_gradient_descent", "sparse_l1_descent"),
    *("noise", "semantic"),
}
_NORMS = {"carlini_wagner_l2": 2, "sparse_l1_descent": 1}

_ADVICE = {
    "I1": "CleverHans always uses cross-entropy: have model_fn divide the logits by a temperature.",
    "I2": "In CleverHans, have model_fn return the mean of several passes.",
    "I4": "In CleverHans, raise nb_iter= and tune eps_iter=.",
    "I5": "In CleverHans, pass the defended model as model_fn=.",
    "I6": "In CleverHans, raise nb_iter= or eps_iter=, or rescale the logits in model_fn.",
}
_MINIMAL_ADVICE = _ADVICE | {
    "I1": "In CleverHans, have model_fn return logits that depend smoothly on the input.",
    "I6": "In CleverHans, allow more iterations or search steps.",
}


def hooks(module: ModuleType) -> list[Hook]:
    names = reading.defined_in(module) & _ATTACKS
    return [Entry(module, name, _describe, _inputs) for name in names]


def _inputs(invocation: Invocation) -> Any:
    return invocation.by_name()["x"]


def _describe(invocation: Invocation) -> Watch:
    name, given = invocation.function.__name__, invocation.by_name()
    if "model_fn" not in given:
        raise NotCovered("it is given no model, so there is nothing to measure")
    model, clean = given["model_fn"], reading.inputs(given["x"])
    threat = Threat(
        clean,
        reading.order(given.get("norm", _NORMS.get(name))),
        float(given.get("eps", math.inf)),
        reading.bound(given["clip_min"], clean, -math.inf),
        reading.bound(given["clip_max"], clean, math.inf),
        minimal="eps" not in given,
    )
    labels = given.get("y", given.get("y_target"))
    targeted = bool(given.get("targeted", labels is not None))
    if targeted and labels is None:
        raise NotCovered("targeted=True without y= aims at the class that is already predicted")
    rerun = _rerun(invocation.function, given)
    reach = reading.reach(given.get("nb_iter"), given.get("eps_iter"))
    descent = Method(stepping(given.get("nb_iter", 1)), losses.CROSS_ENTROPY, rerun, reach=reach)
    # The gradient attacks cast their inputs to single precision.
    forward = model if name in _METHODS else lambda points: model(points.float())
    watch = Watch(
        Call(
            attack=name,
            settings=reading.plain(given),
            model=Model(forward, model),
            threat=threat,
            goal=None if labels is None else Goal(reading.labels(labels), targeted),
            labels_predicted=labels is None,
            methods=(_METHODS.get(name, descent),),
            keeps_successes=bool(given.get("confidence")),
            advice=_MINIMAL_ADVICE if threat.minimal else _ADVICE,
        )
    )
    watch.ending = torch.clone
    invocation.replace(0, StandIn(model, watch.query))
    return watch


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
            changes["grad_sparsity"] = float(torch.as_tensor(given["grad_sparsity"]).float().mean())
        return attack(**given | changes)

    return rerun
