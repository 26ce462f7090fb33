"""What we know about each of ART's attacks, beyond what its attributes tell.

`KINDS` lists the attacks that we cover, and `_NOT_COVERED` those that run untouched. A subclass
takes the row of its nearest ancestor. If it has its own `generate`, it is "observed": we then learn
its family and loss from its queries. The adapter and its taps read attacks through this module.
"""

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
from .bridged import has_binary_loss
from .estimator import loss_of
from .formats import as_art_labels
from .schedules import FixedSteps, Schedule, UnbrokenBatches


@dataclass(frozen=True)
class ArtKind:
    """What we know about a class of attack.

    Attributes:
        family: How it searches. If None, this follows from its number of steps.
        p: Its norm. If None, its attribute `norm` tells.
        eps: The attribute that holds its bound, or None if it has no bound.
        minimal: Whether it looks for the closest adversarial example.
        schedule: The order in which it goes through batches and restarts.
        loss: Its loss. If None, a gradient attack uses the estimator's.
        aims_at_labels: Whether it takes given labels for targets, though it is not `targeted`.
        reads_channels: Whether its search depends on the estimator's `channels_first`.
    """

    family: Family | None = None
    p: float | None = None
    eps: str | None = "eps"
    minimal: bool = False
    schedule: type[Schedule] = Schedule
    loss: losses.Loss | None = None
    aims_at_labels: bool = False
    reads_channels: bool = False


_MINIMAL = ArtKind("minimum_norm", p=2, eps=None, minimal=True, loss=losses.MARGIN)
_MINIMAL_BLACK_BOX = ArtKind("black_box", p=2, eps=None, minimal=True)
_ADAPTIVE_STEPS = ArtKind(schedule=UnbrokenBatches)
KINDS = {
    "FastGradientMethod": ArtKind(schedule=FixedSteps),  # The PGD classes derive from it.
    "AutoProjectedGradientDescent": _ADAPTIVE_STEPS,
    "AutoConjugateGradient": _ADAPTIVE_STEPS,
    "RescalingAutoConjugateGradient": _ADAPTIVE_STEPS,
    "AutoAttack": ArtKind("black_box"),  # It only predicts, and its members do the rest.
    "CarliniL2Method": _MINIMAL,
    "CarliniLInfMethod": replace(_MINIMAL, p=math.inf),
    "CarliniL0Method": replace(_MINIMAL, p=0),
    "ElasticNet": replace(_MINIMAL, p=1),
    "DeepFool": _MINIMAL,
    "NewtonFool": replace(_MINIMAL, loss=replace(losses.MARGIN, wants_logits=False)),
    "SaliencyMapMethod": replace(_MINIMAL, p=0, eps="gamma", aims_at_labels=True),
    "BrendelBethgeAttack": replace(_MINIMAL, p=None),
    "SquareAttack": ArtKind("black_box", reads_channels=True),
    "VirtualAdversarialMethod": ArtKind("black_box", p=2),
    "PixelAttack": ArtKind("black_box", p=0, eps="th", reads_channels=True),
    "ThresholdAttack": ArtKind("black_box", p=math.inf, eps="th"),
    "BoundaryAttack": _MINIMAL_BLACK_BOX,
    "SignOPTAttack": _MINIMAL_BLACK_BOX,
    "SimBA": _MINIMAL_BLACK_BOX,
    "ZooAttack": _MINIMAL_BLACK_BOX,
    "HopSkipJump": replace(_MINIMAL_BLACK_BOX, p=None),
    "GeoDA": replace(_MINIMAL_BLACK_BOX, p=None, reads_channels=True),
}

_ATTACKS_BY_REASON = {
    "it is a patch or physical attack, with no Lp bound": (
        "AdversarialPatch AdversarialPatchNumpy AdversarialPatchPyTorch AdversarialTexturePyTorch "
        "DPatch RobustDPatch GRAPHITEBlackbox GRAPHITEWhiteboxPyTorch LaserAttack "
        "AdversarialPatchTensorFlowV2 AdversarialPatchTensorFlow"
    ),
    "its threat model is no Lp ball": (
        "SpatialTransformation Wasserstein ShadowAttack CompositeAdversarialAttackPyTorch "
        "LowProFool OverTheAirFlickeringPyTorch FrameSaliencyAttack"
    ),
    "one perturbation serves all samples, so none has a best point of its own": (
        "UniversalPerturbation TargetedUniversalPerturbation"
    ),
    "it imitates another input's features, and has no labels": (
        "FeatureAdversariesNumpy FeatureAdversariesPyTorch FeatureAdversariesTensorFlowV2"
    ),
    "it is made for a kind of model that we do not cover": (
        "MalwareGDTensorFlow ImperceptibleASR ImperceptibleASRPyTorch CarliniWagnerASR "
        "DecisionTreeAttack HighConfidenceLowUncertainty OverloadPyTorch SNAL ShapeShifter"
    ),
}
_NOT_COVERED = {
    name: reason for reason, names in _ATTACKS_BY_REASON.items() for name in names.split()
}


def worker(attack: Any) -> Any:
    """Return the object that does the attack's work, whose settings are the ones that count.

    PGD, BIM and MIM hand the work to another object. Every other attack is its own worker.
    """
    if reading.is_stock(attack, "generate", "art"):
        return vars(attack).get("_attack", attack)
    return attack


def why_not_covered(attack_class: type) -> str | None:
    """Return why attacks of this class run untouched, or None if we cover them."""
    return reading.known_as(attack_class, "art", _NOT_COVERED)


def kind_of(attack: Any) -> ArtKind:
    """Return what we know about the attack with its present settings, or raise `NotCovered`."""
    reason = why_not_covered(type(attack))
    if reason:
        raise NotCovered(reason)
    if getattr(attack, "random_eps", False):
        raise NotCovered("random_eps=True draws a new eps for each call")
    known = reading.known_as(attack, "art", KINDS)
    if known and reading.is_stock(attack, "generate", "art"):
        if getattr(attack, "minimal", False):  # FGM then lengthens one step until it succeeds.
            return ArtKind("single_step", minimal=True)
        if getattr(attack, "th", 0) is None:  # The attack then searches for the lowest threshold.
            return replace(known, eps=None, minimal=True)
        return known
    if known and known.eps != "eps":
        return replace(known, family="observed")
    if not hasattr(attack, "eps"):
        raise NotCovered("it has no eps attribute, so its threat model is not known")
    return ArtKind("observed")


def method_of(attack: Any) -> Method:
    """Return how the attack searches."""
    kind = kind_of(attack)
    if kind.family is not None:
        return Method(kind.family, _loss(attack, kind), aligned=False, unbounded=kind.eps is None)
    steps = getattr(attack, "max_iter", 1)
    reach = reading.reach(steps, attack.eps_step)
    step = 0.0
    if kind.schedule is FixedSteps:  # The other attacks shrink their steps.
        step = reading.fixed_step(steps, attack.eps_step)
    # A rerun needs labels, and ART's attacks make them one-hot, which does not fit a single output.
    rerun = None if has_binary_loss(attack.estimator) else _rerun(attack)
    return Method(stepping(steps), loss_of(attack), rerun, reach=reach, step=step)


def _loss(attack: Any, kind: ArtKind) -> losses.Loss | None:
    if kind.loss is None:
        if kind.family == "black_box":
            return None
        return loss_of(attack)
    # Some estimators, such as scikit-learn's, give no gradient but that of their own loss.
    estimator_gradient = loss_of(attack).gradient
    if estimator_gradient:
        return replace(kind.loss, gradient=estimator_gradient)
    return kind.loss


def generate(attack: Any, threat: Threat, goal: Goal) -> np.ndarray:
    """Run the attack on the threat's clean inputs, with its mask and the goal's labels."""
    options = {}
    if threat.mask is not None:
        options["mask"] = threat.mask.float().cpu().numpy()
    labels = as_art_labels(attack.estimator, goal.labels)
    return attack.generate(threat.clean.cpu().numpy(), labels, **options)


def _rerun(attack: Any) -> Rerun:
    """Return a function that runs a copy of the attack in a larger ball.

    The random start must not grow with the ball. PGD and FGM can do without one. APGD always draws
    one, so its copy keeps the old eps until it takes its first gradient.
    """

    def rerun(threat: Threat, goal: Goal, visit: Visit) -> Tensor:
        def query(name: str, x: Any, *args: Any, **kwargs: Any) -> Any:
            is_iterate = name == "loss_gradient"
            if is_iterate:
                copy.eps = threat.eps
            visit(as_tensor(x), is_iterate)
            return getattr(attack.estimator, name)(x, *args, **kwargs)

        tapped = ("loss_gradient", "compute_loss", "predict")
        methods = {name: partial(query, name) for name in tapped}
        old_eps = float(np.max(attack.eps))
        first_eps = threat.eps if hasattr(attack, "num_random_init") else old_eps
        copy = reading.shallow_copy(
            attack,
            _estimator=reading.shallow_copy(attack.estimator, **methods),
            _summary_writer=None,
            _targeted=goal.targeted,
            eps=first_eps,
            eps_step=float(np.max(attack.eps_step)) * threat.largest_eps / old_eps,
            num_random_init=0,  # PGD and FGM count their random starts in this.
            nb_random_init=1,  # APGD counts them in this.
            batch_size=len(threat.clean),
            verbose=False,
        )
        return as_tensor(generate(copy, threat, goal))

    return rerun
