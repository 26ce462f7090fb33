"""Reads an ART attack and the arguments of its `generate`."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from ...report.data import Scalar
from ...tracing.call import Call
from ...tracing.goal import Goal
from ...tracing.model import as_tensor
from ...tracing.threat import Bound, Threat
from .. import reading
from ..hooks import Invocation, NotCovered
from ..norms import guesses
from .estimator import model_of, predicts_otherwise
from .kinds import Kind, kind_of, method_of, worker
from .taps import ArtWatch

_ADVICE = {
    "I1": 'In ART, use AutoProjectedGradientDescent(loss_type="difference_logits_ratio"), and '
    "pass a defence without a gradient as preprocessing_defences=.",
    "I2": "In ART, add an EoT preprocessor to preprocessing_defences=, or average in the model.",
    "I4": "In ART, raise max_iter= and tune eps_step=.",
    "I5": "In ART, build the attack with the defended model as estimator=.",
    "I6": "In ART, raise max_iter= or eps_step=, or give the classifier another loss=.",
}
_MINIMAL_ADVICE = _ADVICE | {"I6": "In ART, raise max_iter=, or use another attack."}


def inputs(invocation: Invocation) -> Any:
    return invocation.argument(1, "x")


def describe(invocation: Invocation) -> ArtWatch:
    front = invocation.args[0]
    attack = worker(front)
    kind = kind_of(attack)
    model = model_of(attack.estimator, getattr(attack, "batch_size", 128))
    clean = as_tensor(
        np.asarray(inputs(invocation), dtype=reading.module("art", "config").ART_NUMPY_DTYPE)
    )
    labels = invocation.argument(2, "y")
    # In AutoAttack, `targeted` adds runs towards each class, and leaves the goal as it is.
    is_ensemble = isinstance(attack, reading.module("art", "attacks.evasion").AutoAttack)
    targeted = not is_ensemble and (kind.aims_at_labels or bool(getattr(attack, "targeted", False)))
    if is_ensemble and (vars(attack).get("parallel_pool_size") or vars(attack).get("parallel")):
        raise NotCovered("its members run in other processes")
    members = [worker(each) for each in attack.attacks] if is_ensemble else []
    call = Call(
        attack=type(front).__name__,
        settings=_settings(attack, members),
        model=model,
        threat=_threat(attack, kind, clean, invocation.kwargs.get("mask")),
        goal=None if labels is None else Goal(reading.labels(labels), targeted),
        labels_predicted=labels is None,
        methods=tuple(map(method_of, [attack, *members])),
        sparable=not members and getattr(attack, "nb_random_init", 1) <= 1,
        rescore=predicts_otherwise(attack.estimator),
        keeps_successes=bool(getattr(attack, "confidence", 0)),
        advice=_MINIMAL_ADVICE if kind.minimal else _ADVICE,
    )
    if kind.p is None and not hasattr(attack, "norm"):
        return ArtWatch(attack, *guesses(call), guessing=True)
    watch = ArtWatch(attack, call)
    watch.ending = lambda points: points.numpy().copy()
    return watch


def _settings(attack: Any, members: list[Any]) -> dict[str, Scalar]:
    settings = reading.settings_of(attack)
    for number, member in enumerate(members):
        own = reading.settings_of(member)
        own.pop("targeted", None)  # the ensemble sets it as it goes
        settings |= {f"{number}.{type(member).__name__}.{key}": own[key] for key in own}
    return settings


def _threat(attack: Any, kind: Kind, clean: Tensor, mask: Any) -> Threat:
    box = attack.estimator.clip_values
    low, high = (None, None) if box is None else box
    return Threat(
        clean,
        reading.order(getattr(attack, "norm", math.inf) if kind.p is None else kind.p),
        _eps(attack, kind, clean),
        reading.bound(low, clean, -math.inf),
        reading.bound(high, clean, math.inf),
        None if mask is None else (as_tensor(mask) != 0).expand_as(clean),
        kind.minimal,
    )


def _eps(attack: Any, kind: Kind, clean: Tensor) -> Bound:
    if kind.eps == "gamma":  # a share of the features, which it changes two at a time
        return float(math.ceil(attack.gamma * clean[0].numel()) + 2)
    if kind.eps == "th" and kind.p == 0:  # pixels
        return float(attack.th * clean.shape[1 if attack.estimator.channels_first else -1])
    if kind.eps == "th":  # levels of an 8-bit image
        low, high = attack.estimator.clip_values
        return float(attack.th * np.max(high - low) / 255)
    return reading.bound(attack.eps, clean) if kind.eps else math.inf
