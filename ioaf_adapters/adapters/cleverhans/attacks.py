"""The adapter for CleverHans: it lists the hooks, and reads a call into a `Call`.

CleverHans' attacks are functions that take all of their settings as arguments. We see their
queries by handing them a proxy in the place of `model_fn`, unless TensorFlow compiles those, for
which there is `tf2.py`. `run` and `copy_of` let the checks run such an attack by themselves.
"""

import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ...attacks import PGD_STEP
from ...core import Goal, Loss, Model, Threat, as_tensor, losses
from ...recording import Call, Method, Rerun, Visit, stepping
from .. import reading
from ..hooks import Entry, Hook, Invocation, NotCovered, Tap
from ..interceptor import Interceptor, ModelProxy, visiting
from ..reconfigure import longer_run
from . import ATTACKS, framework_of

# Every other attack with a model takes steps of a fixed size on the cross-entropy.
_SPECIAL_METHODS = {
    "carlini_wagner_l2": Method("minimum_norm", losses.HINGE, unbounded=True),
    "hop_skip_jump_attack": Method("black_box", aligned=False, unbounded=True),
    "spsa": Method("black_box", aligned=False),
}
_WITHOUT_MODEL = ("noise", "semantic")
_FIXED_NORMS = {"carlini_wagner_l2": 2, "sparse_l1_descent": 1}
_DEFAULT_STEPS = 40
_UNSET = (inspect.Parameter.empty, None, math.inf, -math.inf)  # Such a default is no real value.


def hooks(module: ModuleType) -> list[Hook]:
    """Return an entry for each attack that this module of the library defines."""
    framework = framework_of(module.__name__)
    wanted: list[Hook] = []
    if framework == "tf2":
        from . import tf2

        if "CarliniWagnerL2" in vars(module):  # The function of that attack only calls this class.
            return [
                Entry(module.CarliniWagnerL2, "attack", _describe_carlini_wagner, inputs=(1,)),
                Tap(module.CarliniWagnerL2, "attack_step", tf2.optimiser_step),
            ]
        if "compute_gradient" in vars(module):
            wanted.append(Tap(module, "compute_gradient", tf2.gradient_step))
    describe = {"torch": _describe, "tf2": _describe_for_tensorflow, "jax": _refuse_jax}[framework]
    for name in reading.defined_in(module) & set(ATTACKS):
        position = 0 if name in _WITHOUT_MODEL else 1
        wanted.append(Entry(module, name, describe, inputs=(position, "x")))
    return wanted


def run(attack: Any, model: Model, threat: Threat, goal: Goal) -> Tensor:
    """Run the function, with values of ours for the arguments that have no default."""
    eps = threat.largest_eps
    ours = {"norm": threat.p, "eps_iter": PGD_STEP * eps, "nb_iter": _DEFAULT_STEPS}
    if threat.boxed:
        ours["clip_min"], ours["clip_max"] = threat.edges
    parameters = inspect.signature(attack).parameters
    options = {}
    for name, value in ours.items():
        if name in parameters and parameters[name].default in _UNSET:
            options[name] = value
    if "sanity_checks" in parameters:
        options["sanity_checks"] = False
    if goal.targeted:
        options["targeted"] = True
    if framework_of(getattr(attack, "func", attack).__module__) != "tf2":
        return attack(model_fn=model, x=threat.clean, y=goal.labels, eps=eps, **options)
    from . import tf2

    return tf2.run(partial(attack, eps=eps, **options), model, threat.clean, goal.labels)


def copy_of(invocation: Invocation) -> Any:
    """Return the called function with its settings bound, and without what `run` supplies."""
    if invocation.function.__name__ not in ATTACKS:  # This is the method of C&W, which has no eps.
        return None
    supplied = ("model_fn", "x", "y", "eps")
    settings = {name: value for name, value in invocation.by_name().items() if name not in supplied}
    return partial(invocation.function, **settings)


def _describe(invocation: Invocation) -> Interceptor:
    """Read a call, and replace its model with a proxy."""
    name = invocation.function.__name__
    arguments = invocation.by_name()
    if "model_fn" not in arguments:
        raise NotCovered("it is given no model, so there is nothing to measure")
    model = arguments["model_fn"]
    clean = reading.inputs(arguments["x"])

    def in_single_precision(points: Tensor) -> Any:
        return model(points.float())

    if name in _SPECIAL_METHODS:
        method = _SPECIAL_METHODS[name]
        forward = model
    else:
        method = _descent(arguments, losses.CROSS_ENTROPY, partial(_visiting, invocation.function))
        forward = in_single_precision  # These attacks cast their inputs so.
    call = _call(name, arguments, Model(forward, model), clean, method)
    interceptor = Interceptor(call, ending=torch.clone)
    invocation.replace(0, ModelProxy(model, interceptor.query))
    return interceptor


def _describe_for_tensorflow(invocation: Invocation) -> Interceptor:
    """Read a call of an attack in the folder `tf2`."""
    from . import tf2

    attack = invocation.function
    name = attack.__name__
    arguments = invocation.by_name()
    clean = tf2.inputs(arguments["x"])
    model_fn = arguments["model_fn"]
    model = Model.in_framework(tf2.BACKEND, model_fn, model_fn)
    if name == "spsa":  # It is not compiled, and has no other norm.
        call = _call(name, arguments | {"norm": math.inf}, model, clean, _SPECIAL_METHODS[name])
        interceptor = Interceptor(call)
        invocation.replace(0, ModelProxy(model_fn, interceptor.query))
        return interceptor

    def rerun(visit: Visit, **changed: Any) -> Tensor:
        return compiled.rerun(attack, visit, **changed)

    method = _descent(arguments, tf2.loss_of(arguments), rerun)
    compiled = tf2.CompiledInterceptor(_call(name, arguments, model, clean, method))
    return compiled


def _describe_carlini_wagner(invocation: Invocation) -> Interceptor:
    """Read a call of the method `attack` of C&W for TensorFlow."""
    from . import tf2

    name = "carlini_wagner_l2"
    attack = invocation.args[0]
    clean = tf2.inputs(invocation.argument(1))
    model = Model.in_framework(tf2.BACKEND, attack.model_fn, attack.model_fn, attack.batch_size)
    method = replace(_SPECIAL_METHODS[name], aligned=len(clean) <= attack.batch_size)
    return Interceptor(_call(name, vars(attack), model, clean, method))


def _refuse_jax(_: Invocation) -> Interceptor:
    raise NotCovered(
        "CleverHans' attacks for JAX do not run on its current releases. Use Foolbox's JAXModel, "
        "or pass the results to ioaf.check_examples"
    )


def _call(
    name: str, arguments: dict[str, Any], model: Model, clean: Tensor, method: Method
) -> Call:
    goal = _goal(arguments)
    settings = reading.plain(arguments)
    return Call(
        attack=name,
        settings=settings,
        model=model,
        threat=_threat(name, arguments, clean),
        goal=goal,
        given_labels=arguments.get("y"),
        labels_predicted=goal is None,
        methods=(method,),
        keeps_successes=bool(arguments.get("confidence")),
        has_traced_scores=model.backend is not None,
        more_steps=longer_run(settings),
    )


def _threat(name: str, arguments: dict[str, Any], clean: Tensor) -> Threat:
    p = reading.order(arguments.get("norm", _FIXED_NORMS.get(name)))
    low, high = reading.box(arguments["clip_min"], arguments["clip_max"], clean)
    eps = float(arguments.get("eps", math.inf))
    return Threat(clean, p, eps, low, high, minimal="eps" not in arguments)


def _goal(arguments: dict[str, Any]) -> Goal | None:
    """Return the goal, or None if the attack takes the model's predictions for the labels."""
    # HopSkipJump has neither `y` nor `targeted`, and is targeted if it is given `y_target`.
    labels = arguments.get("y", arguments.get("y_target"))
    targeted = bool(arguments.get("targeted", labels is not None))
    if labels is not None:
        return Goal(reading.labels_for(arguments["model_fn"], labels), targeted=targeted)
    if targeted:
        raise NotCovered("targeted=True without y= aims at the class that is already predicted")
    return None


def _visiting(attack: Callable[..., Tensor], visit: Visit, **arguments: Any) -> Tensor:
    """Run an attack for PyTorch, and show each of its queries to `visit`."""
    return attack(**arguments | {"model_fn": visiting(arguments["model_fn"], visit)})


def _descent(arguments: dict[str, Any], loss: Loss, attack: Callable[..., Tensor]) -> Method:
    """Return the method of a gradient attack, which `attack(visit, **arguments)` runs again."""
    steps = arguments.get("nb_iter", 1)
    step_size = arguments.get("eps_iter")
    return Method(
        stepping(steps),
        loss,
        _rerun(attack, arguments),
        reach=reading.reach(steps, step_size),
        step=reading.fixed_step(steps, step_size),
    )


def _rerun(attack: Callable[..., Tensor], arguments: dict[str, Any]) -> Rerun:
    """Return a function that runs the attack in a larger ball, from a start in the old one."""

    def rerun(threat: Threat, goal: Goal, visit: Visit) -> Tensor:
        eps = threat.largest_eps
        changes = {
            "x": threat.clean,
            "y": goal.labels,
            "eps": eps,
            "eps_iter": eps * min(1, arguments["eps_iter"] / arguments["eps"]),
            "sanity_checks": False,
        }
        if "rand_minmax" in arguments:
            changes["rand_minmax"] = min(arguments["rand_minmax"] or math.inf, arguments["eps"])
        elif "grad_sparsity" in arguments:
            # This is sparse L1 descent. Its start has no size that we could set, and its sparsity
            # may have a value for each sample of the original batch.
            changes["rand_init"] = False
            changes["grad_sparsity"] = float(as_tensor(arguments["grad_sparsity"]).float().mean())
        return attack(visit, **arguments | changes)

    return rerun
