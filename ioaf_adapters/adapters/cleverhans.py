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

_GRADIENT_ATTACKS = {"fast_gradient_method", "projected_gradient_descent", "sparse_l1_descent"}

_ADVICE = {
    "I1": "CleverHans always uses cross-entropy: have model_fn divide the logits by a temperature.",
    "I2": "In CleverHans, have model_fn return the mean of several passes.",
    "I4": "In CleverHans, raise nb_iter= and tune eps_iter=.",
    "I5": "In CleverHans, pass the defended model as model_fn=.",
    "I6": "In CleverHans, raise nb_iter= or eps_iter=, or rescale the logits in model_fn.",
}


def hooks(module: ModuleType) -> list[Hook]:
    name = module.__name__.rpartition(".")[2]  # each module is named after its attack
    return [Entry(module, name, _describe, lambda invocation: invocation.by_name()["x"])]


def _describe(invocation: Invocation) -> Watch:
    name, given = invocation.function.__name__, invocation.by_name()
    if name not in _GRADIENT_ATTACKS:
        raise NotCovered("it is not a fixed-budget gradient attack")
    model, clean = given["model_fn"], reading.inputs(given["x"])
    threat = Threat(
        clean,
        reading.order(given.get("norm", 1)),
        float(given["eps"]),
        reading.bound(given["clip_min"], clean, -math.inf),
        reading.bound(given["clip_max"], clean, math.inf),
    )
    targeted = bool(given["targeted"])
    if targeted and given["y"] is None:
        raise NotCovered("targeted=True without y= aims at the class that is already predicted")
    steps = given.get("nb_iter", 1)
    watch = Watch(
        Call(
            attack=name,
            settings=reading.plain(given),
            model=Model(lambda points: model(points.float()), model),  # as CleverHans casts them
            threat=threat,
            goal=None if given["y"] is None else Goal(reading.labels(given["y"]), targeted),
            labels_predicted=given["y"] is None,
            methods=(
                Method(stepping(steps), losses.CROSS_ENTROPY, _rerun(invocation.function, given)),
            ),
            advice=_ADVICE,
        )
    )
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
