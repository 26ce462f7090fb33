"""Reads AutoAttack's ensemble and its members, each of which holds its own model and eps."""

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
from . import MODEL_ATTRIBUTES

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
    found: list[Hook] = []
    own = reading.defined_in(module)
    if "AutoAttack" in own:
        ensemble = module.AutoAttack
        found.append(Entry(ensemble, "run_standard_evaluation", _describe_ensemble, (1,)))
        state = getattr(module, "EvaluationState", None)  # early releases have none
        if hasattr(state, "to_disk"):
            found.append(Tap(module.EvaluationState, "to_disk", _note_robust_flags))
    for name in own & MODEL_ATTRIBUTES.keys():
        member = getattr(module, name)
        # FAB's loops are in a base class that it shares with its TensorFlow form.
        loops = next(cls for cls in member.__mro__ if "perturb" in vars(cls))
        found += [
            Entry(loops, "perturb", _describe_member, inputs=(1,)),
            Tap(loops, "attack_single_run", _restart),
            Attribute(member, MODEL_ATTRIBUTES[name], _tapped),
        ]
    return found


def run(attack: Any, _: Model, threat: Threat, goal: Goal) -> Any:
    if goal.targeted:
        raise ValueError("AutoAttack's attacks take no targets")
    method = getattr(attack, "run_standard_evaluation", None) or attack.perturb
    return method(threat.clean, goal.labels)


def copy_of(invocation: Invocation) -> Any:
    """One that keeps out of the user's log file, as its members do."""

    def silent(attack: Any) -> Any:
        members = {it: silent(vars(attack)[it]) for it in _MEMBERS.values() if it in vars(attack)}
        return reading.shallow_copy(attack, logger=_NoLog(), **members)

    return silent(invocation.args[0])


def targets(*_: Any) -> None:
    """Its targeted members try each wrong class, and so leave the goal as it is."""


def setting_names(_: Any) -> SettingNames:
    """APGD works out its schedule once, when it is built."""
    schedule = (("n_iter_orig", 1), ("n_iter_2", 0.22), ("n_iter_min", 0.06), ("size_decr", 0.03))
    return SettingNames(radii=("eps_orig",), members=tuple(_MEMBERS.values()), schedule=schedule)


class _Interceptor(Interceptor):
    robust_flags: Tensor | None = None  # the ensemble's own, from which it logs its accuracy

    def observe(self, points: Any, output: Any, step: bool) -> None:
        """Outside their runs, members query only clean inputs and results."""
        if self.recorder.in_run or self.recorder.goal is None:
            super().observe(points, output, step)

    def returned(self, result: Any) -> list[Tensor]:
        return super().returned(result[0] if isinstance(result, tuple) else result)

    def successes(self, result: Any) -> Tensor | None:
        return None if self.robust_flags is None else ~self.robust_flags[None]


def _note_robust_flags(interceptor: _Interceptor, invocation: Invocation) -> Steps:
    """The ensemble calls `to_disk` on its state at the end, even if that state has no file."""
    interceptor.robust_flags = invocation.args[0].robust_flags
    yield


def _tapped(interceptor: _Interceptor, _: Any, model: Any) -> Any:
    is_attacked = model is interceptor.recorder.call.model.source
    return ModelProxy(model, interceptor.query) if is_attacked else model


def _restart(interceptor: _Interceptor, invocation: Invocation) -> Steps:
    member, clean, labels = (invocation.argument(position) for position in range(3))
    method = None
    # L1 APGD first runs in larger balls. Only its last stretch has to converge.
    if _is_apgd(member) and member.eps <= interceptor.recorder.call.threat.largest_eps:
        method = _method(member, member.loss)
        if member.loss == "dlr-targeted":
            rivals = member.y_target
            method = replace(method, loss=losses.aimed_at(lambda: rivals))
    with interceptor.run(interceptor.recorder.locate(clean, labels), method):
        yield


def _is_apgd(member: Any) -> bool:
    return hasattr(member, "eot_iter")


def _model(member: Any) -> Any:
    return member.model if _is_apgd(member) else member.predict


def _eps(member: Any) -> float:
    return float(member.eps_orig if getattr(member, "use_largereps", False) else member.eps)


def _steps(member: Any) -> int:
    return member.n_iter_orig if getattr(member, "use_largereps", False) else member.n_iter


def _settings(member: Any) -> dict[str, Scalar]:
    changed_by_runs = {"n_iter": _steps(member), "eps": _eps(member)} if _is_apgd(member) else {}
    return reading.settings_of(member) | changed_by_runs


def _describe_ensemble(invocation: Invocation) -> Interceptor:
    ensemble, given = invocation.args[0], invocation.by_name()
    if given.get("state_path") is not None and given["state_path"].exists():
        raise NotCovered("it resumes from state_path, so it returns only part of its results")
    names = list(ensemble.attacks_to_run or ())
    if not names or not set(names) <= set(_MEMBERS):
        raise NotCovered(f"its list of attacks is {names}")
    members = [getattr(ensemble, _MEMBERS[name]) for name in names]
    if getattr(ensemble, "is_tf_model", False):
        raise NotCovered("TensorFlow models are not covered")
    if any(_model(member) is not ensemble.model for member in members):
        raise NotCovered("its members attack another model than the ensemble's")
    settings: dict[str, Scalar] = {"version": ensemble.version, "attacks": ", ".join(names)}
    methods = []
    for name, member in zip(names, members, strict=True):
        loss = "dlr-targeted" if name == "apgd-t" else name.removeprefix("apgd-")
        methods.append(_method(member, loss))
        own = _settings(member)
        kept = [key for key in own if key not in ("loss", "targeted")]  # the ensemble sets those
        settings |= {f"{_MEMBERS[name]}.{key}": own[key] for key in kept}
    batch_size = given.get("bs", given.get("batch_size"))
    model = Model(ensemble.model, ensemble.model, torch.device(ensemble.device), batch_size)
    return _interceptor(invocation, members, model, settings, methods)


def _describe_member(invocation: Invocation) -> Interceptor:
    member = invocation.args[0]
    has_model = hasattr(member, "model" if _is_apgd(member) else "predict")
    if getattr(member, "is_tf_model", False) or not has_model:
        raise NotCovered("TensorFlow models are not covered")
    device = member.device and torch.device(member.device)
    model = Model(lambda points: _model(member)(points.float()), _model(member), device)
    method = _method(member, getattr(member, "loss", ""))
    return _interceptor(invocation, [member], model, _settings(member), [method])


def _interceptor(
    invocation: Invocation, members: list[Any], model: Model, settings: Any, methods: list[Method]
) -> Interceptor:
    attack, labels = invocation.args[0], invocation.argument(2)
    clean = reading.inputs(invocation.argument(1), model.batch_size)
    alone = attack is members[0]
    # FAB's `targeted` only says how it searches. Square's changes the goal.
    targeted = alone and methods[0].family == "black_box" and attack.targeted
    if targeted and labels is None:
        raise NotCovered("it draws its own target classes")
    p, eps = reading.order(members[0].norm), max(map(_eps, members))
    averages = any(method.averaged > 1 for method in methods)
    return _Interceptor(
        Call(
            attack=type(attack).__name__,
            settings=settings,
            model=model,
            threat=Threat(clean, p, eps, 0.0, 1.0, minimal=alone and methods[0].unbounded),
            goal=None if labels is None else Goal(reading.labels(labels), targeted),
            labels_predicted=labels is None,
            methods=tuple(methods),
            keeps_last=len(clean) <= (model.batch_size or math.inf) or averages,
            more_steps=longer_run(settings) if alone else None,
        )
    )


def _method(member: Any, loss: str) -> Method:
    sweeps = loss in ("dlr-targeted", "fab-t") or (not loss and member.targeted)
    classes = getattr(member, "n_target_classes", 1) + 1 if sweeps else 2
    if not _is_apgd(member):
        fab = Method("minimum_norm", losses.MARGIN, unbounded=True, classes=classes)
        return Method("black_box") if hasattr(member, "n_queries") else fab
    own, rerun = _LOSSES.get(loss, losses.UNKNOWN), _rerun(member, loss)
    return Method(stepping(_steps(member)), own, rerun, averaged=member.eot_iter, classes=classes)


class _NoLog:
    """AutoAttack's own logger appends to the user's log file."""

    def __getattr__(self, _: str) -> Any:
        return lambda *args, **kwargs: None


def _rerun(member: Any, loss: str) -> Rerun:
    def rerun(threat: Threat, goal: Goal, visit: Visit) -> Tensor:
        def attack_single_run(clean: Tensor, labels: Tensor) -> Any:
            noise = 2 * torch.rand_like(clean) - 1
            start = clean + _eps(member) * threat.unit(noise)
            return type(member).attack_single_run(copy, clean, labels, x_init=start)

        copy = reading.shallow_copy(
            member,
            model=visiting(member.model, visit),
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
