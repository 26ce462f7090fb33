"""Reads an ART attack and the arguments of its `generate`."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from ...tracing.call import Call, Method, Rerun, Visit, stepping
from ...tracing.goal import Goal
from ...tracing.model import as_tensor
from ...tracing.threat import Threat
from .. import reading
from ..hooks import Invocation, NotCovered
from .estimator import EstimatorModel, loss_of, one_hot, predicts_otherwise
from .schedules import FixedSteps, Schedule, UnbrokenBatches
from .taps import ArtWatch

_SCHEDULES: dict[str, type[Schedule]] = {
    "FastGradientMethod": FixedSteps,  # the PGD classes derive from it
    "AutoProjectedGradientDescent": UnbrokenBatches,
}

_ADVICE = {
    "I1": 'In ART, use AutoProjectedGradientDescent(loss_type="difference_logits_ratio"), and '
    "pass a defence without a gradient as preprocessing_defences=.",
    "I2": "In ART, add an EoT preprocessor to preprocessing_defences=, or average in the model.",
    "I4": "In ART, raise max_iter= and tune eps_step=.",
    "I5": "In ART, build the attack with the defended model as estimator=.",
    "I6": "In ART, raise max_iter= or eps_step=, or give the classifier another loss=.",
}


def inputs(invocation: Invocation) -> Any:
    return invocation.argument(1, "x")


def describe(invocation: Invocation) -> ArtWatch:
    from art.config import ART_NUMPY_DTYPE
    from art.estimators.classification.pytorch import PyTorchClassifier

    front = invocation.args[0]
    # PGD, BIM and MIM hand the work to this object, whose settings are the ones that count.
    attack = vars(front).get("_attack", front)
    schedule = reading.known_as(attack, "art", _SCHEDULES)
    if schedule is None or getattr(attack, "minimal", False):
        raise NotCovered("it is not a fixed-budget gradient attack")
    if not reading.is_stock(front, "generate", "art"):
        raise NotCovered("it has a generate() of its own")
    estimator = attack.estimator
    if not isinstance(estimator, PyTorchClassifier):
        raise NotCovered(f"its estimator is a {type(estimator).__name__}, not a PyTorchClassifier")
    if getattr(attack, "random_eps", False):
        raise NotCovered("random_eps=True draws a new eps for each call")
    clean = as_tensor(np.asarray(inputs(invocation), dtype=ART_NUMPY_DTYPE))
    labels = invocation.argument(2, "y")
    method = Method(stepping(getattr(attack, "max_iter", 1)), loss_of(attack), _rerun(attack))
    call = Call(
        attack=type(front).__name__,
        settings=reading.settings_of(attack),
        model=EstimatorModel(estimator, attack.batch_size),
        threat=_threat(attack, clean, invocation.kwargs.get("mask")),
        goal=None if labels is None else Goal(reading.labels(labels), attack.targeted),
        labels_predicted=labels is None,
        methods=(method,),
        rescore=predicts_otherwise(estimator),
        advice=_ADVICE,
    )
    return ArtWatch(call, attack, schedule)


def _threat(attack: Any, clean: Tensor, mask: Any) -> Threat:
    box = attack.estimator.clip_values
    low, high = (None, None) if box is None else box
    return Threat(
        clean,
        reading.order(attack.norm),
        reading.bound(attack.eps, clean),
        reading.bound(low, clean, -math.inf),
        reading.bound(high, clean, math.inf),
        None if mask is None else (as_tensor(mask) != 0).expand_as(clean),
    )


def _rerun(attack: Any) -> Rerun:
    """APGD draws its random start before the first gradient, so its bound is lifted only then."""

    def rerun(threat: Threat, goal: Goal, visit: Visit) -> Tensor:
        def loss_gradient(x: Any, y: Any, **kwargs: Any) -> Any:
            copy.eps = threat.eps
            visit(as_tensor(x))
            return attack.estimator.loss_gradient(x, y, **kwargs)

        eps = float(np.max(attack.eps))
        copy = reading.twin(
            attack,
            _estimator=reading.twin(attack.estimator, loss_gradient=loss_gradient),
            _summary_writer=None,
            eps=threat.eps if hasattr(attack, "num_random_init") else eps,
            eps_step=float(np.max(attack.eps_step)) * threat.largest_eps / eps,
            num_random_init=0,
            nb_random_init=1,
            batch_size=len(threat.clean),
            verbose=False,
        )
        mask = {} if threat.mask is None else {"mask": threat.mask.float().numpy()}
        return as_tensor(
            copy.generate(threat.clean.numpy(), one_hot(attack.estimator, goal.labels), **mask)
        )

    return rerun
