"""What each attack of ART is, beyond what its attributes tell."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from ...core import Goal, Threat, as_tensor, losses
from ...recording import Family, Method, Rerun, Visit, stepping
from .. import reading
from ..hooks import NotCovered
from .estimator import as_art_labels, loss_of
from .schedules import FixedSteps, Schedule, UnbrokenBatches


@dataclass(frozen=True)
class Kind:
    """`p` is None where the attack has a `norm`. `eps` names the attribute with the bound."""

    family: Family | None = None  # by default it follows from the number of steps
    p: float | None = None
    eps: str | None = "eps"
    minimal: bool = False
    schedule: type[Schedule] = Schedule
    loss: losses.Loss | None = None
    aims_at_labels: bool = False  # labels, if given, are targets, though it is not `targeted`


_MINIMAL = Kind("minimum_norm", 2, None, True, loss=losses.MARGIN)
_DECISION_BASED = Kind("black_box", 2, None, True)
_ADAPTIVE = Kind(schedule=UnbrokenBatches)
KINDS = {
    "FastGradientMethod": Kind(schedule=FixedSteps),  # the PGD classes derive from it
    "AutoProjectedGradientDescent": _ADAPTIVE,
    "AutoConjugateGradient": _ADAPTIVE,
    "RescalingAutoConjugateGradient": _ADAPTIVE,
    "AutoAttack": Kind("black_box"),  # itself it only predicts; its members do the rest
    "CarliniL2Method": _MINIMAL,
    "CarliniLInfMethod": replace(_MINIMAL, p=math.inf),
    "CarliniL0Method": replace(_MINIMAL, p=0),
    "ElasticNet": replace(_MINIMAL, p=1),
    "DeepFool": _MINIMAL,
    "NewtonFool": replace(_MINIMAL, loss=replace(losses.MARGIN, wants_logits=False)),
    "SaliencyMapMethod": replace(_MINIMAL, p=0, eps="gamma", aims_at_labels=True),
    "SquareAttack": Kind("black_box"),
    "VirtualAdversarialMethod": Kind("black_box", 2),
    "PixelAttack": Kind("black_box", 0, "th"),
    "ThresholdAttack": Kind("black_box", math.inf, "th"),
    **dict.fromkeys(("BoundaryAttack", "SignOPTAttack", "SimBA", "ZooAttack"), _DECISION_BASED),
    **dict.fromkeys(("HopSkipJump", "GeoDA"), replace(_DECISION_BASED, p=None)),
    "BrendelBethgeAttack": replace(_MINIMAL, p=None),
}
_PASSING = {
    name: reason
    for reason, names in {
        "it is a patch or physical attack, with no Lp bound": "AdversarialPatch "
        "AdversarialPatchNumpy AdversarialPatchPyTorch AdversarialTexturePyTorch DPatch "
        "RobustDPatch GRAPHITEBlackbox GRAPHITEWhiteboxPyTorch LaserAttack",
        "its threat model is no Lp ball": "SpatialTransformation Wasserstein ShadowAttack "
        "CompositeAdversarialAttackPyTorch LowProFool OverTheAirFlickeringPyTorch "
        "FrameSaliencyAttack",
        "one perturbation serves all samples, so none has a best point of its own": (
            "UniversalPerturbation TargetedUniversalPerturbation"
        ),
        "it imitates another input's features, and has no labels": "FeatureAdversariesNumpy "
        "FeatureAdversariesPyTorch",
        "it does not attack a PyTorch classifier": "AdversarialPatchTensorFlowV2 "
        "AdversarialPatchTensorFlow FeatureAdversariesTensorFlowV2 MalwareGDTensorFlow "
        "ProjectedGradientDescentTensorFlowV2 ImperceptibleASR ImperceptibleASRPyTorch "
        "CarliniWagnerASR DecisionTreeAttack HighConfidenceLowUncertainty OverloadPyTorch SNAL "
        "ShapeShifter",
    }.items()
    for name in names.split()
}


def worker(attack: Any) -> Any:
    """PGD, BIM and MIM hand the work to another object, whose settings are the ones that count."""
    stock = reading.is_stock(attack, "generate", "art")
    return vars(attack).get("_attack", attack) if stock else attack


def why_passed(attack_class: type) -> str | None:
    return reading.known_as(attack_class, "art", _PASSING)


def kind_of(attack: Any) -> Kind:
    if reason := why_passed(type(attack)):
        raise NotCovered(reason)
    if getattr(attack, "random_eps", False):
        raise NotCovered("random_eps=True draws a new eps for each call")
    known = reading.known_as(attack, "art", KINDS)
    if known and reading.is_stock(attack, "generate", "art"):
        if getattr(attack, "minimal", False):
            return Kind("single_step", minimal=True)
        return replace(known, eps=None, minimal=True) if getattr(attack, "th", 0) is None else known
    if known and known.eps != "eps":
        return replace(known, family="observed")
    if not hasattr(attack, "eps"):
        raise NotCovered("it has no eps attribute, so its threat model is not known")
    return Kind("observed")


def method_of(attack: Any) -> Method:
    kind = kind_of(attack)
    if kind.family is None:
        steps = getattr(attack, "max_iter", 1)
        reach = reading.reach(steps, attack.eps_step)
        step = reading.fixed_step(steps, attack.eps_step) * (kind.schedule is FixedSteps)
        return Method(stepping(steps), loss_of(attack), _rerun(attack), reach=reach, step=step)
    loss = kind.loss or (None if kind.family == "black_box" else loss_of(attack))
    if kind.loss and (own := loss_of(attack)).gradient:
        loss = replace(kind.loss, gradient=own.gradient)
    return Method(kind.family, loss, aligned=False, unbounded=kind.eps is None)


def _rerun(attack: Any) -> Rerun:
    """APGD draws its random start before the first gradient, so its bound is lifted only then."""

    def rerun(threat: Threat, goal: Goal, visit: Visit) -> Tensor:
        def query(name: str, x: Any, *args: Any, **kwargs: Any) -> Any:
            if name == "loss_gradient":
                copy.eps = threat.eps
            visit(as_tensor(x), name == "loss_gradient")
            return getattr(attack.estimator, name)(x, *args, **kwargs)

        methods = {it: partial(query, it) for it in ("loss_gradient", "compute_loss", "predict")}
        eps = float(np.max(attack.eps))
        copy = reading.shallow_copy(
            attack,
            _estimator=reading.shallow_copy(attack.estimator, **methods),
            _summary_writer=None,
            _targeted=goal.targeted,
            eps=threat.eps if hasattr(attack, "num_random_init") else eps,
            eps_step=float(np.max(attack.eps_step)) * threat.largest_eps / eps,
            num_random_init=0,
            nb_random_init=1,
            batch_size=len(threat.clean),
            verbose=False,
        )
        mask = {} if threat.mask is None else {"mask": threat.mask.float().numpy()}
        labels = as_art_labels(attack.estimator, goal.labels)
        return as_tensor(copy.generate(threat.clean.numpy(), labels, **mask))

    return rerun
