"""The adapter for AutoAttack: it lists the hooks, and reads a call into a `Call`.

A call is either the ensemble's `run_standard_evaluation`, or the `perturb` of one member: APGD,
FAB or Square. Each member holds its own model and eps. We see a member's queries by giving it a
proxy when it reads its model, and each call of its `attack_single_run` is one run of the recorder.
`model_adapter.py` has what differs for a model of TensorFlow.
"""

import math
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ...core import Goal, Model, Threat, losses
from ...recording import Call, Method, Rerun, Visit, stepping
from ...reporting import Scalar
from .. import reading
from ..hooks import Attribute, Entry, Hook, Invocation, NotCovered, Steps, Tap
from ..interceptor import Interceptor, ModelProxy, visiting
from ..reconfigure import SettingNames, longer_run
from . import MODEL_ATTRIBUTES, model_adapter

# For each name in `attacks_to_run`, the ensemble keeps the member in this attribute.
_MEMBERS = {
    "apgd-ce": "apgd",
    "apgd-dlr": "apgd",
    "apgd-t": "apgd_targeted",
    "fab": "fab",
    "fab-t": "fab",
    "square": "square",
}
_LOSSES = {"ce": losses.CROSS_ENTROPY, "dlr": losses.DLR, "dlr-targeted": losses.TARGETED_DLR}


def hooks(module: ModuleType) -> list[Hook]:
    """Return the hooks for the classes that this module of the library defines."""
    wanted: list[Hook] = []
    defined = reading.defined_in(module)
    if "AutoAttack" in defined:
        ensemble = module.AutoAttack
        wanted.append(Entry(ensemble, "run_standard_evaluation", _describe_ensemble, inputs=(1,)))
        state = getattr(module, "EvaluationState", None)  # Early releases have none.
        if hasattr(state, "to_disk"):
            wanted.append(Tap(module.EvaluationState, "to_disk", _note_robust_flags))
    if "ModelAdapter" in defined:
        wanted += model_adapter.taps(module.ModelAdapter)
    for name in defined & MODEL_ATTRIBUTES.keys():
        member = getattr(module, name)
        # FAB's loops are in a base class that it shares with its TensorFlow form.
        base = next(cls for cls in member.__mro__ if "perturb" in vars(cls))
        wanted += [
            Entry(base, "perturb", _describe_member, inputs=(1,)),
            Tap(base, "attack_single_run", _restart),
            Attribute(member, MODEL_ATTRIBUTES[name], _tapped_model),
        ]
    return wanted


def run(attack: Any, _: Model, threat: Threat, goal: Goal) -> Any:
    """Run the ensemble or a member on the model that it holds."""
    if goal.targeted:
        raise ValueError("AutoAttack's attacks take no targets")
    if hasattr(attack, "run_standard_evaluation"):
        return attack.run_standard_evaluation(threat.clean, goal.labels)
    return attack.perturb(threat.clean, goal.labels)


def copy_of(invocation: Invocation) -> Any:
    """Return a copy of the called attack. Neither it nor its members write to the user's log."""
    return _without_log(invocation.args[0])


def targets(*_: Any) -> None:
    """Return None: the targeted members try each wrong class, and so leave the goal untargeted."""


def setting_names(_: Any) -> SettingNames:
    """Return the library's own names. APGD works out its schedule only once, when it is built."""
    schedule = (("n_iter_orig", 1), ("n_iter_2", 0.22), ("n_iter_min", 0.06), ("size_decr", 0.03))
    return SettingNames(radii=("eps_orig",), members=tuple(_MEMBERS.values()), schedule=schedule)


class _NoLog:
    """Stands in for AutoAttack's logger, which appends to the user's log file."""

    def __getattr__(self, _: str) -> Any:
        return lambda *args, **kwargs: None


def _without_log(attack: Any) -> Any:
    attributes = vars(attack)
    names = [name for name in _MEMBERS.values() if name in attributes]
    members = {name: _without_log(attributes[name]) for name in names}
    return reading.shallow_copy(attack, logger=_NoLog(), **members)


class _AutoAttackInterceptor(Interceptor):
    robust_flags: Tensor | None = None  # The ensemble logs its accuracy from these flags.

    def observe(self, points: Any, output: Any, step: bool) -> None:
        # Outside their runs, members query only clean inputs and results. We need such a query
        # only if the labels are to be the predictions.
        if self.recorder.in_run or self.recorder.goal is None:
            super().observe(points, output, step)

    def returned(self, result: Any) -> list[Tensor]:
        points = result[0] if isinstance(result, tuple) else result  # It may add the predictions.
        return super().returned(points)

    def successes(self, result: Any) -> Tensor | None:
        if self.robust_flags is None:
            return None
        return ~self.robust_flags[None]


def _note_robust_flags(interceptor: _AutoAttackInterceptor, invocation: Invocation) -> Steps:
    """The ensemble calls `to_disk` on its state at the end, even if that state has no file."""
    interceptor.robust_flags = invocation.args[0].robust_flags
    yield


def _tapped_model(interceptor: _AutoAttackInterceptor, _: Any, model: Any) -> Any:
    attacked = interceptor.recorder.call.model
    if model_adapter.behind(model) is not attacked.source:
        return model
    if not attacked.backend:
        return ModelProxy(model, interceptor.query)
    # A `ModelAdapter` has its own taps, but Square may have taken its `predict` before we came.
    return model if model is attacked.source else attacked.source.predict


def _restart(interceptor: _AutoAttackInterceptor, invocation: Invocation) -> Steps:
    """Record a call of `attack_single_run` as one run. Only APGD's runs have a loss to follow."""
    member, clean, labels = map(invocation.argument, range(3))
    method = None
    # Under L1, APGD first runs in larger balls. Only its last stretch has to converge.
    if _is_apgd(member) and member.eps <= interceptor.recorder.call.threat.largest_eps:
        method = _method(member, member.loss)
        if member.loss == "dlr-targeted":
            rivals = member.y_target
            method = replace(method, loss=losses.aimed_at(lambda: rivals))
    with interceptor.run(interceptor.recorder.locate(clean, labels), method):
        yield


def _is_apgd(member: Any) -> bool:
    return hasattr(member, "eot_iter")


def _is_for_tensorflow(attack: Any) -> bool:
    """Return whether the ensemble or the member is set to use the methods of a `ModelAdapter`."""
    is_fab_for_tensorflow = any(cls.__name__ == "FABAttack_TF" for cls in type(attack).__mro__)
    return is_fab_for_tensorflow or getattr(attack, "is_tf_model", False)


def _model_attribute(member: Any) -> str:
    return "model" if _is_apgd(member) or _is_for_tensorflow(member) else "predict"


def _model(member: Any) -> Any:
    """Return what the member attacks. Under TensorFlow, Square has only the adapter's `predict`."""
    return model_adapter.behind(getattr(member, _model_attribute(member)))


def _starts_in_larger_balls(member: Any) -> bool:
    """Such an APGD overwrites its `eps` and `n_iter` as it goes, and keeps the originals."""
    return getattr(member, "use_largereps", False)


def _eps(member: Any) -> float:
    if _starts_in_larger_balls(member):
        return float(member.eps_orig)
    return float(member.eps)


def _steps(member: Any) -> int:
    if _starts_in_larger_balls(member):
        return member.n_iter_orig
    return member.n_iter


def _settings(member: Any) -> dict[str, Scalar]:
    settings = reading.settings_of(member)
    if _is_apgd(member):
        settings |= {"n_iter": _steps(member), "eps": _eps(member)}
    return settings


def _describe_ensemble(invocation: Invocation) -> Interceptor:
    """Read a call of `run_standard_evaluation`."""
    ensemble = invocation.args[0]
    arguments = invocation.by_name()
    if arguments.get("state_path") is not None and arguments["state_path"].exists():
        raise NotCovered("it resumes from state_path, so it returns only part of its results")
    names = list(ensemble.attacks_to_run or ())
    if not names or not set(names) <= set(_MEMBERS):
        raise NotCovered(f"its list of attacks is {names}")
    members = [getattr(ensemble, _MEMBERS[name]) for name in names]
    if any(_model(member) is not ensemble.model for member in members):
        raise NotCovered("its members attack another model than the ensemble's")

    settings: dict[str, Scalar] = {"version": ensemble.version, "attacks": ", ".join(names)}
    methods = []
    for name, member in zip(names, members, strict=True):
        variant = "dlr-targeted" if name == "apgd-t" else name.removeprefix("apgd-")
        methods.append(_method(member, variant))
        for setting, value in _settings(member).items():
            if setting not in ("loss", "targeted"):  # The ensemble sets those as it goes.
                settings[f"{_MEMBERS[name]}.{setting}"] = value
    batch_size = arguments.get("bs", arguments.get("batch_size"))  # The two packages differ.
    model = Model(ensemble.model, ensemble.model, torch.device(ensemble.device), batch_size)
    if _is_for_tensorflow(ensemble):
        model = model_adapter.model_of(ensemble.model, batch_size)
    return _interceptor(invocation, members, model, settings, methods)


def _describe_member(invocation: Invocation) -> Interceptor:
    """Read a call of `perturb` that the program makes itself."""
    member = invocation.args[0]
    if not hasattr(member, _model_attribute(member)):
        raise NotCovered("it keeps its model in another attribute than the library's members do")
    device = None
    if member.device:
        device = torch.device(member.device)
    # Each member casts its inputs to single precision.
    model = Model(lambda points: _model(member)(points.float()), _model(member), device)
    if _is_for_tensorflow(member) or model_adapter.is_adapter(_model(member)):
        model = model_adapter.model_of(_model(member), batch_size=None)
    method = _method(member, getattr(member, "loss", ""))
    return _interceptor(invocation, [member], model, _settings(member), [method])


def _interceptor(
    invocation: Invocation, members: list[Any], model: Model, settings: Any, methods: list[Method]
) -> Interceptor:
    attack = invocation.args[0]
    clean = reading.inputs(invocation.argument(1), model.batch_size)
    labels = invocation.argument(2)
    is_alone = attack is members[0]
    # FAB's `targeted` only says how it searches. Square's changes the goal.
    targeted = is_alone and methods[0].family == "black_box" and attack.targeted
    if targeted and labels is None:
        raise NotCovered("it draws its own target classes")
    p = reading.order(members[0].norm)
    eps = max(map(_eps, members))
    threat = Threat(clean, p, eps, low=0.0, high=1.0, minimal=is_alone and methods[0].unbounded)
    goal = None
    if labels is not None:
        goal = Goal(reading.labels(labels), targeted=targeted)
    # A copy of the last iterates is costly for a whole test set, and serves only a random model.
    is_one_batch = len(clean) <= (model.batch_size or math.inf)
    expects_random_model = any(method.averaged > 1 for method in methods)
    more_steps = longer_run(settings) if is_alone else None
    runs_square = any(method.family == "black_box" for method in methods)
    call = Call(
        attack=type(attack).__name__,
        settings=settings,
        model=model,
        threat=threat,
        goal=goal,
        given_labels=labels,
        returns_predictions=True,
        labels_predicted=labels is None,
        methods=tuple(methods),
        keeps_last=is_one_batch or expects_random_model,
        flags_take_worst=not is_alone,  # It has a pass on the inputs, and one after each member.
        channel_axes=(reading.channels_first("Square"),) if runs_square else (),
        has_traced_scores=model.backend is not None,
        more_steps=more_steps,
    )
    return _AutoAttackInterceptor(call)


def _method(member: Any, variant: str) -> Method:
    """Return how a member searches.

    `variant` is the member's loss or, for FAB and Square in the ensemble, its name there. It is
    empty for a FAB that runs alone.
    """
    tries_each_class = variant in ("dlr-targeted", "fab-t") or (not variant and member.targeted)
    classes = 2
    if tries_each_class:
        classes = getattr(member, "n_target_classes", 1) + 1
    if _is_apgd(member):
        return Method(
            stepping(_steps(member)),
            _LOSSES.get(variant, losses.UNKNOWN),
            _rerun(member, variant),
            averaged=member.eot_iter,
            classes=classes,
        )
    if hasattr(member, "n_queries"):  # This is Square, and what remains is FAB.
        return Method("black_box")
    return Method("minimum_norm", losses.MARGIN, unbounded=True, classes=classes)


def _rerun(member: Any, loss: str) -> Rerun:
    """Return a function that runs a copy of APGD in a larger ball, from a start in the old one."""

    def rerun(threat: Threat, goal: Goal, visit: Visit) -> Tensor:
        def attack_single_run(clean: Tensor, labels: Tensor) -> Any:
            noise = 2 * torch.rand_like(clean) - 1
            start = clean + _eps(member) * threat.unit(noise)
            return type(member).attack_single_run(copy, clean, labels, x_init=start)

        model = member.model
        if _is_for_tensorflow(member):  # The copy takes the same gradients through our back end.
            model = model_adapter.model_of(model, batch_size=None).forward
        copy = reading.shallow_copy(
            member,
            model=visiting(model, visit),
            is_tf_model=False,
            loss=loss,
            eps=threat.eps,
            n_iter=_steps(member),
            n_restarts=1,
            use_largereps=False,
            logger=_NoLog(),
            attack_single_run=attack_single_run,
        )
        return copy.perturb(threat.clean, goal.labels)

    return rerun
