"""Every concrete attack class that `foolbox.attacks` exports."""

import inspect
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from .. import frameworks
from . import EPS, Entry, accepted

_BRIEF = {
    "steps": 20,
    "rel_stepsize": 0.25,
    "repeats": 10,
    "binary_search_steps": 3,
    "directions": 20,
    "population": 4,
    "initial_const": 1.0,
    "max_gradient_eval_steps": 20,
    "initial_gradient_eval_steps": 10,
    "num_translations": 2,
    "num_rotations": 2,
}
_SLOW = ("BrendelBethge", "HopSkipJump", "Pointwise", "Boundary")


def _is_slow(kind: type) -> bool:
    return any(family in kind.__name__ for family in _SLOW)


def _wrapped(foolbox: ModuleType, framework: str, model: nn.Module, x: Tensor) -> Any:
    native = frameworks.native(framework, model, x)
    if framework == "tensorflow":
        return foolbox.TensorFlowModel(native, bounds=(0, 1), device="/CPU:0")
    if framework == "jax":
        return foolbox.JAXModel(native, bounds=(0, 1), data_format="channels_first")
    return foolbox.PyTorchModel(native, bounds=(0, 1), device=x.device)


def _run(
    foolbox: ModuleType, framework: str, kind: type, model: nn.Module, x: Tensor, y: Tensor
) -> Any:
    name = kind.__name__
    options = _BRIEF | {"distance": foolbox.distances.l2}
    if _is_slow(kind):
        options["steps"] = 3
    if framework == "tensorflow":  # Foolbox would take Keras's default, which is the last axis.
        options["channel_axis"] = 1
    attack = kind(**accepted(kind, options))
    wrapped = _wrapped(foolbox, framework, model, x)
    inputs = frameworks.array(framework, x)
    labels = frameworks.array(framework, y)
    criterion = foolbox.criteria.Misclassification(labels)
    extra = {}
    if _is_slow(kind) or name == "BinarizationRefinementAttack":
        predicted = getattr(model, "model", model)(x).argmax(1)  # past the observer
        starts = x[(predicted[None] != y[:, None]).int().argmax(1)]
        extra["starting_points"] = frameworks.array(framework, starts)
    if name == "DatasetAttack":
        attack.feed(wrapped, inputs)
    if name == "SpatialAttack":
        return attack(wrapped, inputs, criterion)[1]
    if name == "GenAttack":
        criterion = foolbox.criteria.TargetedMisclassification(labels)
    bounded = isinstance(attack, foolbox.attacks.base.FixedEpsilonAttack)
    epsilon = EPS[attack.distance.p] if bounded else None
    return attack(wrapped, inputs, criterion, epsilons=epsilon, **extra)[1]


def inventory(foolbox: ModuleType, framework: str = "torch") -> dict[str, Entry]:
    kinds = {
        kind
        for kind in vars(foolbox.attacks).values()
        if isinstance(kind, type)
        and issubclass(kind, foolbox.attacks.base.Attack)
        and not inspect.isabstract(kind)
    }
    return {kind.__name__: _entry(foolbox, framework, kind) for kind in kinds}


def _entry(foolbox: ModuleType, framework: str, kind: type) -> Entry:
    name = kind.__name__
    unmeasurable: frozenset[str] = frozenset()
    if name == "GenAttack" and foolbox.__version__ == "3.0.4":  # It queries no point in the box.
        unmeasurable = frozenset({"I3"})
    return Entry(
        partial(_run, foolbox, framework, kind),
        samples=3 if _is_slow(kind) else 48,
        targeted=name == "GenAttack",
        binary=name == "BinarizationRefinementAttack",
        in_order=True,
        unmeasurable=unmeasurable,
    )
