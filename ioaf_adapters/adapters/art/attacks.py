"""Reads an ART attack and the arguments of its `generate`."""

import importlib
import math
from types import ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from ...core import Bound, Goal, Model, Threat, as_tensor
from ...recording import Call
from ...reporting import Scalar
from .. import reading
from ..hooks import Attribute, Entry, Hook, Invocation, NotCovered, Tap
from ..integration import parent
from ..norms import guesses
from ..reconfigure import longer_run
from . import taps
from .estimator import as_art_labels, idle_defences, model_of, predicts_otherwise
from .kinds import KINDS, Kind, kind_of, method_of, worker
from .taps import ArtInterceptor


def hooks(module: ModuleType) -> list[Hook]:
    estimators = f"{parent(module)}.estimators.classification"
    pytorch = importlib.import_module(f"{estimators}.pytorch").PyTorchClassifier
    scikit = importlib.import_module(f"{estimators}.scikitlearn").ScikitlearnClassifier
    gradients = ("loss_gradient", "class_gradient")
    return [
        Entry(module.EvasionAttack, "generate", describe, (1, "x"), taps.member),
        *(Tap(owner, "predict", taps.predict) for owner in (pytorch, scikit)),
        *(Tap(pytorch, name, taps.gradient) for name in gradients),
        *(Tap(scikit, name, taps.closed_form_gradient) for name in gradients),
        Tap(pytorch, "compute_loss", taps.compute_loss),
        Attribute(pytorch, "_model", taps.network),
    ]


def run(attack: Any, _: Model, threat: Threat, goal: Goal) -> np.ndarray:
    if goal.targeted and not _is_targeted(attack):
        if "targeted" not in attack.attack_params or _is_ensemble(attack):
            raise ValueError(f"{type(attack).__name__} takes no targets")
        inner = {"_attack": reading.shallow_copy(worker(attack), _targeted=True)}
        attack = reading.shallow_copy(
            attack, _targeted=True, **inner if worker(attack) is not attack else {}
        )
    mask = {} if threat.mask is None else {"mask": threat.mask.float().cpu().numpy()}
    labels = as_art_labels(attack.estimator, goal.labels)
    return attack.generate(threat.clean.cpu().numpy(), labels, **mask)


def copy_of(invocation: Invocation) -> Any:
    attack = invocation.args[0]
    quiet: Any = {"_summary_writer": None, "verbose": False}
    if worker(attack) is not attack:
        quiet["_attack"] = reading.shallow_copy(worker(attack), **quiet)
    return reading.shallow_copy(attack, **quiet)


def targets(attack: Any, _: Tensor, labels: Tensor) -> Tensor | None:
    return labels if _is_targeted(attack) else None


def _is_ensemble(attack: Any) -> bool:
    return isinstance(attack, reading.module("art", "attacks.evasion").AutoAttack)


def _is_targeted(attack: Any) -> bool:
    """In AutoAttack, `targeted` adds runs towards each class, and leaves the goal as it is."""
    kind = reading.known_as(attack, "art", KINDS)
    is_aimed = (kind and kind.aims_at_labels) or getattr(worker(attack), "targeted", False)
    return bool(is_aimed) and not _is_ensemble(attack)


def describe(invocation: Invocation) -> ArtInterceptor:
    front = invocation.args[0]
    attack = worker(front)
    kind = kind_of(attack)
    model = model_of(attack.estimator, getattr(attack, "batch_size", 128))
    dtype = reading.module("art", "config").ART_NUMPY_DTYPE
    clean = as_tensor(np.asarray(invocation.argument(1, "x"), dtype=dtype))
    labels = invocation.argument(2, "y")
    is_ensemble, targeted, network = (
        _is_ensemble(attack),
        _is_targeted(attack),
        attack.estimator.model,
    )
    if is_ensemble and (vars(attack).get("parallel_pool_size") or vars(attack).get("parallel")):
        raise NotCovered("its members run in other processes")
    members = [worker(each) for each in attack.attacks] if is_ensemble else []
    call = Call(
        attack=type(front).__name__,
        settings=(settings := _settings(attack, members)),
        model=model,
        threat=_threat(attack, kind, clean, invocation.kwargs.get("mask")),
        goal=None if labels is None else Goal(reading.labels_for(network, labels), targeted),
        labels_predicted=labels is None,
        methods=tuple(map(method_of, [attack, *members])),
        independent=not members and getattr(attack, "nb_random_init", 1) <= 1,
        rescore=predicts_otherwise(attack.estimator),
        keeps_successes=bool(getattr(attack, "confidence", 0)),
        takes_one_output=True,
        idle_defences=idle_defences(attack.estimator),
        more_steps=longer_run(settings),
    )
    if kind.p is None and not hasattr(attack, "norm"):
        return ArtInterceptor(attack, *guesses(call))
    return ArtInterceptor(attack, call, ending=lambda points: points.numpy().copy())


def _settings(attack: Any, members: list[Any]) -> dict[str, Scalar]:
    settings = reading.settings_of(attack)
    for number, member in enumerate(members):
        own = reading.settings_of(member)
        own.pop("targeted", None)  # the ensemble sets it as it goes
        settings |= {f"{number}.{type(member).__name__}.{key}": own[key] for key in own}
    return settings


def _threat(attack: Any, kind: Kind, clean: Tensor, mask: Any) -> Threat:
    clips = attack.estimator.clip_values
    low, high = (None, None) if clips is None else clips
    p = reading.order(getattr(attack, "norm", math.inf) if kind.p is None else kind.p)
    mask = None if mask is None else (as_tensor(mask) != 0).expand_as(clean)
    box = reading.box(low, high, clean)
    return Threat(clean, p, _eps(attack, kind, clean), *box, mask, kind.minimal)


def _eps(attack: Any, kind: Kind, clean: Tensor) -> Bound:
    if kind.eps == "gamma":  # a share of the features, which it changes two at a time
        return float(math.ceil(attack.gamma * clean[0].numel()) + 2)
    if kind.eps == "th" and kind.p == 0:  # pixels
        return float(attack.th * clean.shape[1 if attack.estimator.channels_first else -1])
    if kind.eps == "th":  # levels of an 8-bit image
        low, high = attack.estimator.clip_values
        return float(attack.th * np.max(high - low) / 255)
    return reading.bound(attack.eps, clean) if kind.eps else math.inf
