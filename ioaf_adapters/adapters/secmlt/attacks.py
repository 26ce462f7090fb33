"""The adapter for SecML-Torch: it lists the hooks, and reads a call of `_run` into a `Call`.

An attack of SecML-Torch has one of three back ends. Its own modular attacks are read in
`native.py`. Others hand their work to Foolbox or to Adversarial Library. We see the queries at the
model's `decision_function`, except Foolbox's: it is given the bare network, and so gets a proxy.
"""

import math
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ...core import CPU, Goal, Model, Threat, as_tensor
from ...recording import Call, Method
from .. import reading
from ..arrays import raw
from ..foolbox.attacks import FoolboxInterceptor, calls_of, foolbox_model
from ..hooks import Entry, Hook, Invocation, NotCovered, Steps, Tap, record_query
from ..interceptor import Interceptor, ModelProxy
from ..norms import guesses
from ..reconfigure import SettingNames, longer_run
from . import native

# These functions of Adversarial Library have no argument `norm`.
_ADV_LIB_NORMS = {"pgd_linf": math.inf, "ddn": 2, "carlini_wagner_l2": 2}


def hooks(module: ModuleType) -> list[Hook]:
    """Return what to hook, given the module of the attacks' base class."""
    return [
        Entry(module.BaseEvasionAttack, "_run", _describe, inputs=(2,), nested=_initialiser),
        Tap(_base_model(), "decision_function", _query),
    ]


def run(attack: Any, model: Model, threat: Threat, goal: Goal) -> Tensor:
    """Run a copy of the attack on our model, in the threat's ball."""
    model_device = threat.clean.device
    # Its own attacks keep their state on the CPU, and raise on samples that are elsewhere.
    device = CPU if hasattr(attack, "manipulation_function") else model_device
    # SecML-Torch reads the device off a network's weights, so our stand-in needs some.
    network = nn.Linear(1, 1, device=device).eval()
    vars(network)["forward"] = lambda points: model(points.to(model_device)).to(device)
    copy = native.resized(attack, threat.largest_eps)
    if goal.targeted:
        if len(goal.labels.unique()) > 1:
            raise ValueError("SecML-Torch's attacks take one target class for all samples")
        copy = reading.shallow_copy(copy, y_target=int(goal.labels[0]))
    wrapped = copy._ensure_wrapped(network)
    points, _ = copy._run(wrapped, threat.clean.to(device), goal.labels.to(device))
    return points.to(model_device)


def targets(attack: Any, _: Tensor, labels: Tensor) -> Tensor | None:
    """Return the attack's one target class for each sample, or None if it is untargeted."""
    target = getattr(attack, "y_target", None)
    if target is None:
        return None
    return torch.zeros_like(labels) + target


def setting_names(attack: Any) -> SettingNames:
    """Return the library's own names. Only in a fixed ball does `step_size` go with eps."""
    step_sizes: tuple[str, ...] = ("absolute_step_size",)
    if native.has_fixed_eps(attack):
        step_sizes = ("step_size", *step_sizes)
    return SettingNames(
        steps=("num_steps",), step_sizes=step_sizes, members=("foolbox_attack", "advlib_attack")
    )


def bypasses_processing(model: Any) -> bool:
    """Return whether the model does more than its network, which is all that Foolbox is given."""
    stages = [type(stage).__name__ for stage in (model._preprocessing, model._postprocessing)]
    methods = ("decision_function", "_decision_function")
    is_stock = all(reading.is_stock(model, name, "secmlt") for name in methods)
    return not is_stock or any(name != "IdentityDataProcessing" for name in stages)


def _base_model() -> Any:
    return reading.module("secmlt", "models.base_model").BaseModel


class _SecmltInterceptor(FoolboxInterceptor):
    """It inherits Foolbox's `forward`, which lets the early stop work on wrapped tensors."""

    initialiser: Any = None  # This is the attack that gives the watched one its start, if any.

    def observe(self, points: Any, output: Any, step: bool) -> None:
        # Foolbox's queries come wrapped. All that we see are within a run, so none is left out.
        Interceptor.observe(self, raw(points), raw(output), step)

    def returned(self, result: Any) -> list[Tensor]:
        return [as_tensor(result[0])]

    def successes(self, result: Any) -> None:
        """SecML-Torch returns no flags, even where Foolbox computed some for it."""


def _query(interceptor: _SecmltInterceptor, invocation: Invocation) -> Steps:
    """Record a call of `decision_function`, if it is the attacked model's."""
    model = invocation.args[0]
    attacked = interceptor.calls[0].model.source
    # With trackers, the attack queries a second wrapper of the same network.
    if model is attacked or getattr(model, "_model", model) is getattr(attacked, "_model", None):
        yield from record_query(interceptor, invocation)


def _initialiser(interceptor: _SecmltInterceptor, invocation: Invocation) -> Steps:
    """Record the attack that finds the start. Its queries are candidates, but are no steps."""
    if invocation.args[0] is interceptor.initialiser:
        with interceptor.run(None, None):
            yield


def _describe(invocation: Invocation) -> Interceptor:
    """Read a call of `_run`."""
    attack, model, inputs, labels = map(invocation.argument, range(4))
    if not isinstance(model, _base_model()):
        raise NotCovered(f"its model, {type(model).__name__}, is no secmlt model")
    clean = reading.inputs(inputs)
    labels = reading.labels(labels)
    aimed_at = targets(attack, clean, labels)
    goal = Goal(labels)
    if aimed_at is not None:
        goal = Goal(aimed_at, targeted=True)
    settings = reading.settings_of(attack)
    # The threat model and the method are placeholders, until the back end is read.
    call = Call(
        attack=type(attack).__name__,
        settings=settings,
        model=Model(partial(_scores_beside_points, model), model),
        threat=Threat(clean, p=math.inf, eps=math.inf),
        goal=goal,
        given_labels=labels,
        methods=(Method("observed", aligned=False),),
        independent=not attack.trackers,
        more_steps=longer_run(settings, setting_names(attack)),
    )
    interceptor = _SecmltInterceptor(*_with_back_end(attack, call), ending=_result_of)
    interceptor.initialiser = getattr(attack, "initializer", None)
    if hasattr(attack, "foolbox_attack"):
        tapped = _tapped_foolbox_attack(attack.foolbox_attack, interceptor)
        invocation.replace(0, reading.shallow_copy(attack, foolbox_attack=tapped))
    return interceptor


def _scores_beside_points(model: Any, points: Tensor) -> Tensor:
    """Return the scores on the points' device. The model moves its inputs to its network's."""
    return model(points).to(points.device)


def _result_of(clean: Tensor) -> tuple[Tensor, Tensor]:
    """Return what `_run` does for points that have not moved: those, and their perturbation."""
    return clean, torch.zeros_like(clean)


def _with_back_end(attack: Any, call: Call) -> list[Call]:
    """Complete the call from the attack's back end. Without one, return guesses at its norm."""
    if hasattr(attack, "foolbox_attack"):
        return [_through_foolbox(attack, call)]
    if hasattr(attack, "advlib_attack"):
        return [_through_adv_lib(attack, call)]
    if hasattr(attack, "manipulation_function"):
        return [native.described(attack, call)]
    eps = getattr(attack, "epsilon", None)
    if eps is None or eps == math.inf:
        raise NotCovered("it has no epsilon attribute, so its threat model is not known")
    clean = call.threat.clean
    low, high = reading.box(getattr(attack, "lb", None), getattr(attack, "ub", None), clean)
    threat = Threat(clean, math.inf, reading.bound(eps, clean), low, high)
    return guesses(replace(call, threat=threat))


def _through_foolbox(attack: Any, call: Call) -> Call:
    assert call.goal is not None
    model = call.model.source
    clean = call.threat.clean.to(model._get_device())
    network = foolbox_model(model.model, (attack.lb, attack.ub), clean.device)
    (inner,) = calls_of(attack.foolbox_attack, network, clean, call.goal.labels, [attack.epsilon])
    return replace(
        call,
        settings={**call.settings, **inner.settings},
        threat=inner.threat,
        methods=inner.methods,
        rescore=bypasses_processing(model),
        keeps_successes=inner.keeps_successes,
    )


def _tapped_foolbox_attack(attack: Any, interceptor: _SecmltInterceptor) -> Any:
    """Return a copy of Foolbox's attack whose runs query the model through us."""

    def tapped_run(model: Any, *args: Any, **kwargs: Any) -> Any:
        with interceptor.run(None, interceptor.calls[0].methods[0]):
            points = attack.run(ModelProxy(model, interceptor.query), *args, **kwargs)
        for recorder in interceptor.recorders:
            recorder.observe_final_check()  # Foolbox scores these points next, unseen by us.
        return points

    if hasattr(attack, "times"):  # This is `Repeated`, which holds the real attack.
        repeated = _tapped_foolbox_attack(attack.attack, interceptor)
        return reading.shallow_copy(attack, attack=repeated)
    return reading.shallow_copy(attack, run=tapped_run)


def _through_adv_lib(attack: Any, call: Call) -> Call:
    """Read a function of Adversarial Library, which SecML-Torch may hold as a `partial`."""
    function = getattr(attack.advlib_attack, "func", attack.advlib_attack)
    arguments = {**getattr(attack.advlib_attack, "keywords", {}), **attack.kwargs}
    arguments.pop("ε", None)  # The attack's first call leaves it there.
    norm = arguments.get("norm", _ADV_LIB_NORMS.get(getattr(function, "__name__", "")))
    if norm is None:
        raise NotCovered("the norm of its Adversarial Library function is not known")
    eps = float(attack.epsilon)
    minimal = attack.epsilon == math.inf
    # These attacks always clip to [0, 1], whatever `lb` and `ub` say.
    threat = Threat(call.threat.clean, reading.order(norm), eps, low=0.0, high=1.0, minimal=minimal)
    return replace(
        call,
        settings={**call.settings, **reading.plain(arguments)},
        threat=threat,
        methods=(Method("observed", aligned=False, unbounded=minimal),),
        keeps_successes=bool(arguments.get("confidence")),
    )
