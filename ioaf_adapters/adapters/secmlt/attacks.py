"""Reads SecML-Torch's attacks, and those that it hands to Foolbox or Adversarial Library."""

import math
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ...core import Goal, Model, Threat, as_tensor
from ...recording import Call, Method
from .. import reading
from ..foolbox.attacks import FoolboxInterceptor, calls_of, foolbox_model
from ..hooks import Entry, Hook, Invocation, NotCovered, Steps, Tap, record_query
from ..interceptor import Interceptor, ModelProxy
from ..norms import guesses
from ..reconfigure import SettingNames, longer_run
from . import native

_ADV_LIB_NORMS = {"pgd_linf": math.inf, "ddn": 2, "carlini_wagner_l2": 2}


def hooks(module: ModuleType) -> list[Hook]:
    return [
        Entry(module.BaseEvasionAttack, "_run", _describe, inputs=(2,), nested=_initialiser),
        Tap(_base_model(), "decision_function", _query),
    ]


def run(attack: Any, model: Model, threat: Threat, goal: Goal) -> Tensor:
    network = nn.Linear(1, 1, device=threat.clean.device).eval()  # it reads the device off weights
    vars(network)["forward"] = model
    copy = native.resized(attack, threat.largest_eps)
    if goal.targeted:
        if len(goal.labels.unique()) > 1:
            raise ValueError("SecML-Torch's attacks take one target class for all samples")
        copy = reading.shallow_copy(copy, y_target=int(goal.labels[0]))
    return copy._run(copy._ensure_wrapped(network), threat.clean, goal.labels)[0]


def targets(attack: Any, _: Tensor, labels: Tensor) -> Tensor | None:
    target = getattr(attack, "y_target", None)
    return None if target is None else torch.zeros_like(labels) + target


def setting_names(attack: Any) -> SettingNames:
    sizes = ("step_size",) * native.has_fixed_eps(attack) + ("absolute_step_size",)
    return SettingNames(("num_steps",), sizes, members=("foolbox_attack", "advlib_attack"))


def bypasses_processing(model: Any) -> bool:
    """Whether the model does more than its network, which is all that Foolbox is given."""
    stages = (type(each).__name__ for each in (model._preprocessing, model._postprocessing))
    methods = ("decision_function", "_decision_function")
    is_stock = all(reading.is_stock(model, name, "secmlt") for name in methods)
    return not is_stock or any(name != "IdentityDataProcessing" for name in stages)


def _base_model() -> Any:
    return reading.module("secmlt", "models.base_model").BaseModel


class _Interceptor(FoolboxInterceptor):
    """`initialiser` is the attack that gives the watched one its start, if there is one."""

    initialiser: Any = None

    def observe(self, points: Any, output: Any, step: bool) -> None:
        """Foolbox's queries come wrapped, and all are within a run."""
        points, output = (getattr(each, "raw", each) for each in (points, output))
        Interceptor.observe(self, points, output, step)

    def returned(self, result: Any) -> list[Tensor]:
        return [as_tensor(result[0])]

    def successes(self, result: Any) -> None:
        """SecML-Torch returns no flags, even where Foolbox computed some for it."""


def _query(interceptor: _Interceptor, invocation: Invocation) -> Steps:
    """With trackers, the attack queries a second wrapper of the same network."""
    model, attacked = invocation.args[0], interceptor.calls[0].model.source
    if model is attacked or getattr(model, "_model", model) is getattr(attacked, "_model", None):
        yield from record_query(interceptor, invocation)


def _initialiser(interceptor: _Interceptor, invocation: Invocation) -> Steps:
    if invocation.args[0] is interceptor.initialiser:
        with interceptor.run(None, None):  # its queries are candidates, and no steps of the attack
            yield


def _describe(invocation: Invocation) -> Interceptor:
    attack, model, inputs, labels = map(invocation.argument, range(4))
    if not isinstance(model, _base_model()):
        raise NotCovered(f"its model, {type(model).__name__}, is no secmlt model")
    clean, goal = reading.inputs(inputs), Goal(reading.labels(labels))
    if (target := getattr(attack, "y_target", None)) is not None:
        goal = Goal(torch.zeros_like(goal.labels) + target, targeted=True)
    call = Call(
        attack=type(attack).__name__,
        settings=(settings := reading.settings_of(attack)),
        model=Model(model, model),
        threat=Threat(clean, math.inf, math.inf),
        goal=goal,
        methods=(Method("observed", aligned=False),),
        independent=not attack.trackers,
        more_steps=longer_run(settings, setting_names(attack)),
    )
    interceptor = _Interceptor(*_calls(attack, call), ending=lambda it: (it, torch.zeros_like(it)))
    interceptor.initialiser = getattr(attack, "initializer", None)
    if hasattr(attack, "foolbox_attack"):
        tapped = _tapped(attack.foolbox_attack, interceptor)
        invocation.replace(0, reading.shallow_copy(attack, foolbox_attack=tapped))
    return interceptor


def _calls(attack: Any, call: Call) -> list[Call]:
    clean, eps = call.threat.clean, getattr(attack, "epsilon", None)
    if hasattr(attack, "foolbox_attack"):
        return [_through_foolbox(attack, call)]
    if hasattr(attack, "advlib_attack"):
        return [_through_adv_lib(attack, call)]
    if hasattr(attack, "manipulation_function"):
        return [native.described(attack, call)]
    if eps is None or eps == math.inf:
        raise NotCovered("it has no epsilon attribute, so its threat model is not known")
    box = reading.box(getattr(attack, "lb", None), getattr(attack, "ub", None), clean)
    return guesses(replace(call, threat=Threat(clean, math.inf, reading.bound(eps, clean), *box)))


def _through_foolbox(attack: Any, call: Call) -> Call:
    model, clean = call.model.source, call.threat.clean.to(call.model.source._get_device())
    assert call.goal is not None
    network = foolbox_model(model.model, (attack.lb, attack.ub), clean.device)
    (own,) = calls_of(attack.foolbox_attack, network, clean, call.goal.labels, [attack.epsilon])
    return replace(
        call,
        settings={**call.settings, **own.settings},
        threat=own.threat,
        methods=own.methods,
        rescore=bypasses_processing(model),
        keeps_successes=own.keeps_successes,
    )


def _tapped(attack: Any, interceptor: _Interceptor) -> Any:
    """A copy of Foolbox's attack whose runs query the model through us."""

    def tapped_run(model: Any, *args: Any, **kwargs: Any) -> Any:
        with interceptor.run(None, interceptor.calls[0].methods[0]):
            points = attack.run(ModelProxy(model, interceptor.query), *args, **kwargs)
        for recorder in interceptor.recorders:
            recorder.observe_final_check()
        return points

    if hasattr(attack, "times"):  # `Repeated`
        return reading.shallow_copy(attack, attack=_tapped(attack.attack, interceptor))
    return reading.shallow_copy(attack, run=tapped_run)


def _through_adv_lib(attack: Any, call: Call) -> Call:
    """Its attacks always clip to [0, 1], whatever `lb` and `ub` say."""
    function = getattr(attack.advlib_attack, "func", attack.advlib_attack)
    given = {**getattr(attack.advlib_attack, "keywords", {}), **attack.kwargs}
    given.pop("ε", None)  # the first call leaves it there
    p = given.get("norm", _ADV_LIB_NORMS.get(getattr(function, "__name__", "")))
    if p is None:
        raise NotCovered("the norm of its Adversarial Library function is not known")
    eps, minimal = float(attack.epsilon), attack.epsilon == math.inf
    return replace(
        call,
        settings={**call.settings, **reading.plain(given)},
        threat=Threat(call.threat.clean, reading.order(p), eps, 0.0, 1.0, minimal=minimal),
        methods=(Method("observed", aligned=False, unbounded=minimal),),
        keeps_successes=bool(given.get("confidence")),
    )
