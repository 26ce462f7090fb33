"""The adapter for ART: it lists the hooks, and reads a call of `generate` into a `Call`.

`kinds.py` knows each of ART's attacks, `estimator.py` and `bridged.py` its models, and `taps.py`
what happens while the attack runs. `run`, `targets` and `copy_of` let the checks run such an attack
by themselves.
"""

import importlib
import math
from types import ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from ...core import Bound, Goal, Model, Threat, as_tensor, losses
from ...recording import Call, Method
from ...recording.call import stepping
from ...reporting import Scalar
from .. import reading
from ..hooks import Attribute, Entry, Hook, Invocation, NotCovered, Tap
from ..integration import parent
from ..norms import guesses
from ..reconfigure import longer_run
from . import other_estimators, taps
from .estimator import channel_axes, idle_defences, model_of, predicts_otherwise
from .kinds import KINDS, ArtKind, generate, kind_of, method_of, worker
from .taps import ArtInterceptor

_DEFAULT_BATCH_SIZE = 128  # This is the default of an estimator's `predict`.


def hooks(module: ModuleType) -> list[Hook]:
    """Return what to hook, given ART's package `attacks` or its module for JAX."""
    if hasattr(module, "JaxClassifier"):
        return [
            Tap(module.JaxClassifier, "predict", taps.predict),
            Tap(module.JaxClassifier, "loss_gradient", taps.gradient_without_scores),
        ]
    estimators = f"{parent(module)}.estimators.classification"
    pytorch = importlib.import_module(f"{estimators}.pytorch").PyTorchClassifier
    any_pytorch = importlib.import_module(f"{parent(module)}.estimators.pytorch").PyTorchEstimator
    scikit = importlib.import_module(f"{estimators}.scikitlearn").ScikitlearnClassifier
    tensorflow = importlib.import_module(f"{estimators}.tensorflow").TensorFlowV2Classifier
    return [
        Entry(module.EvasionAttack, "generate", describe, inputs=(1, "x"), nested=taps.member),
        Tap(pytorch, "predict", taps.predict),
        Tap(scikit, "predict", taps.predict),
        Tap(any_pytorch, "loss_gradient", taps.gradient),
        Tap(pytorch, "class_gradient", taps.gradient),
        Tap(scikit, "loss_gradient", taps.gradient_without_scores),
        Tap(scikit, "class_gradient", taps.gradient_without_scores),
        Tap(pytorch, "compute_loss", taps.compute_loss),
        Attribute(pytorch, "_model", taps.network),
        Tap(tensorflow, "predict", taps.predict),
        Tap(tensorflow, "loss_gradient", taps.gradient),
        Tap(tensorflow, "class_gradient", taps.gradient),
        Tap(tensorflow, "compute_loss", taps.compute_loss),
        Attribute(tensorflow, "_model", taps.network),
    ]


def run(attack: Any, _: Model, threat: Threat, goal: Goal) -> np.ndarray:
    """Run the attack on the estimator that it holds, in targeted mode if the goal asks for it."""
    if goal.targeted and not _is_targeted(attack):
        if "targeted" not in attack.attack_params or _is_ensemble(attack):
            raise ValueError(f"{type(attack).__name__} takes no targets")
        attack = _copy_with_worker(attack, _targeted=True)
    return generate(attack, threat, goal)


def copy_of(invocation: Invocation) -> Any:
    """Return a copy of the called attack that writes no summaries and shows no progress."""
    return _copy_with_worker(invocation.args[0], _summary_writer=None, verbose=False)


def targets(attack: Any, _: Tensor, labels: Tensor) -> Tensor | None:
    """Return the classes that the attack aims at, which in ART are the labels that it is given."""
    return labels if _is_targeted(attack) else None


def _copy_with_worker(attack: Any, **changes: Any) -> Any:
    """Return a copy with these changes, which are also made to a copy of its worker."""
    if worker(attack) is not attack:
        changes["_attack"] = reading.shallow_copy(worker(attack), **changes)
    return reading.shallow_copy(attack, **changes)


def _is_ensemble(attack: Any) -> bool:
    return isinstance(attack, reading.module("art", "attacks.evasion").AutoAttack)


def _is_targeted(attack: Any) -> bool:
    kind = reading.known_as(attack, "art", KINDS)
    is_aimed = (kind and kind.aims_at_labels) or getattr(worker(attack), "targeted", False)
    # In AutoAttack, `targeted` adds runs towards each class, and leaves the goal as it is.
    return bool(is_aimed) and not _is_ensemble(attack)


def describe(invocation: Invocation) -> ArtInterceptor:
    """Read a call of `generate`."""
    called = invocation.args[0]
    attack = worker(called)
    kind = kind_of(attack)
    estimator = attack.estimator
    why_unjudged = other_estimators.why_unjudged(estimator)
    if why_unjudged:
        return _describe_on_other_estimator(invocation, why_unjudged)
    model = model_of(estimator, getattr(attack, "batch_size", _DEFAULT_BATCH_SIZE))
    reading.refuse_tracing(model.backend)
    dtype = reading.module("art", "config").ART_NUMPY_DTYPE
    clean = as_tensor(np.asarray(invocation.argument(1, "x"), dtype=dtype))
    members = _members(attack)
    settings = _settings(attack, members)
    threat = _threat(attack, kind, clean, invocation.kwargs.get("mask"))
    labels = invocation.argument(2, "y")
    goal = None
    if labels is not None:
        goal = Goal(reading.labels_for(estimator.model, labels), targeted=_is_targeted(attack))
    call = Call(
        attack=type(called).__name__,
        settings=settings,
        model=model,
        threat=threat,
        goal=goal,
        given_labels=labels,
        labels_predicted=labels is None,
        methods=tuple(map(method_of, [attack, *members])),
        independent=not members and getattr(attack, "nb_random_init", 1) <= 1,
        rescore=predicts_otherwise(estimator),
        keeps_successes=bool(getattr(attack, "confidence", 0)),
        takes_one_output=True,
        has_traced_scores=reading.is_a(estimator, "art", "TensorFlowV2Classifier"),
        idle_defences=idle_defences(estimator),
        channel_axes=channel_axes(estimator, is_read=any(map(_reads_channels, [attack, *members]))),
        more_steps=longer_run(settings),
    )
    if kind.p is None and not hasattr(attack, "norm"):
        return ArtInterceptor(attack, *guesses(call))
    return ArtInterceptor(attack, call, ending=lambda points: points.numpy().copy())


def _describe_on_other_estimator(invocation: Invocation, why_unjudged: str) -> ArtInterceptor:
    """Read a call on a regressor, a detector or a speech recogniser."""
    called = invocation.args[0]
    attack = worker(called)
    estimator = attack.estimator
    inputs = np.asarray(invocation.argument(1, "x"))
    follows_gradient = isinstance(
        attack, reading.module("art", "attacks.evasion").FastGradientMethod
    )
    if not follows_gradient or inputs.dtype == object:
        raise NotCovered(
            f"its estimator, {type(estimator).__name__}, is no classifier. There we follow only "
            "FGM, BIM and PGD, on inputs of one size"
        )
    clean = as_tensor(inputs.astype(reading.module("art", "config").ART_NUMPY_DTYPE))
    steps = getattr(attack, "max_iter", 1)
    reach = reading.reach(steps, attack.eps_step) if steps > 1 else math.inf
    settings = _settings(attack, members=[])
    call = Call(
        attack=type(called).__name__,
        settings=settings,
        model=other_estimators.model_of(estimator, attack.batch_size),
        threat=_threat(attack, kind_of(attack), clean, invocation.kwargs.get("mask")),
        goal=None,
        given_labels=invocation.argument(2, "y"),
        why_unjudged=why_unjudged,
        methods=(Method(stepping(steps), losses.UNKNOWN, aligned=False, reach=reach),),
        more_steps=longer_run(settings),
    )
    return other_estimators.OtherEstimatorInterceptor(attack, call)


def _reads_channels(attack: Any) -> bool:
    kind = reading.known_as(attack, "art", KINDS)
    return kind is not None and kind.reads_channels


def _members(attack: Any) -> list[Any]:
    """Return the attacks that an ensemble runs. Any other attack has none."""
    if not _is_ensemble(attack):
        return []
    # Releases differ in which of these two settings they have.
    if vars(attack).get("parallel_pool_size") or vars(attack).get("parallel"):
        raise NotCovered("its members run in other processes")
    return [worker(member) for member in attack.attacks]


def _settings(attack: Any, members: list[Any]) -> dict[str, Scalar]:
    settings = reading.settings_of(attack)
    for number, member in enumerate(members):
        for name, value in reading.settings_of(member).items():
            if name != "targeted":  # The ensemble sets that as it goes.
                settings[f"{number}.{type(member).__name__}.{name}"] = value
    return settings


def _threat(attack: Any, kind: ArtKind, clean: Tensor, mask: Any) -> Threat:
    norm = kind.p
    if norm is None:
        norm = getattr(attack, "norm", math.inf)
    p = reading.order(norm)
    if mask is not None:
        mask = (as_tensor(mask) != 0).expand_as(clean)
    clip_values = attack.estimator.clip_values
    if clip_values is None:
        clip_values = (None, None)
    low, high = reading.box(clip_values[0], clip_values[1], clean)
    return Threat(clean, p, _eps(attack, kind, clean), low, high, mask=mask, minimal=kind.minimal)


def _eps(attack: Any, kind: ArtKind, clean: Tensor) -> Bound:
    """Return the attack's bound in the units of its norm."""
    if kind.eps is None:
        return math.inf
    if kind.eps == "gamma":  # This is a share of the features, which JSMA changes two at a time.
        return float(math.ceil(attack.gamma * clean[0].numel()) + 2)
    if kind.eps == "th" and kind.p == 0:  # This counts pixels, each with all of its channels.
        channel_axis = 1 if attack.estimator.channels_first else -1
        return float(attack.th * clean.shape[channel_axis])
    if kind.eps == "th":  # This counts the levels of an 8-bit image.
        low, high = attack.estimator.clip_values
        return float(attack.th * np.max(high - low) / 255)
    return reading.bound(attack.eps, clean)
