"""Follows the steps of CleverHans' attacks for TensorFlow 2, which are compiled.

FGM, PGD and MIM take each gradient through `compute_gradient`, a `tf.function` that is traced for
each model. A proxy for the model would get a trace of its own, with other random numbers. So we
leave the model alone, and listen to `compute_gradient`. The logits of a step come from
`gradient_graph.py` where that is possible, and otherwise from a pass of our own.

This module is loaded only once the program has imported these attacks, and TensorFlow with them.
"""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import tensorflow as tf
from torch import Tensor
from torch.nn import functional

from ..._interruptions import ignoring
from ...core import Cost, Goal, Loss, Model, NoGradient, as_tensor, losses
from ...core.frameworks import backend_named
from ...core.restoring import assigned
from ...recording import Call, Visit
from .. import reading
from ..arrays import is_tape_recording
from ..hooks import Invocation, Steps
from ..interceptor import Interceptor, ModelProxy
from . import gradient_graph

BACKEND = backend_named("tensorflow")
_CROSS_ENTROPIES = (
    None,  # This is the default, which is the next one.
    tf.nn.sparse_softmax_cross_entropy_with_logits,
    tf.nn.softmax_cross_entropy_with_logits,
)


class CompiledInterceptor(Interceptor):
    """Records one call, and also shows the steps of our own reruns to their `visit`."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self.visit_of_rerun: Visit | None = None
        self._has_stepped = False
        self._scored_gradient: gradient_graph.ScoredGradient | None = None

    @property
    def listening(self) -> bool:
        return self.visit_of_rerun is not None or super().listening

    def close(self, returned: Tensor) -> None:
        if self.calls[0].labels_predicted:  # The attack may have taken no step.
            with self.paused():
                self.recorder.predict_labels()
        super().close(returned)

    def record_step(self, invocation: Invocation) -> Steps:
        """Record a call of `compute_gradient`. All those of one attack have the same signature."""
        arguments = invocation.by_name()
        points = arguments["x"]
        if self.recorder.goal is None:  # The attack has taken its predictions for the labels.
            self.recorder.set_goal(Goal(reading.labels(arguments["y"])))
        compiled = invocation.function
        if tf.config.functions_run_eagerly():
            proxy = ModelProxy(arguments["model_fn"], self.query)
            invocation.function = lambda *_, **__: compiled(**arguments | {"model_fn": proxy})
            yield
            return

        scored_gradient = self._scored_gradient
        logits = None

        def through_copy(*_: Any, **__: Any) -> Any:
            nonlocal logits
            assert scored_gradient is not None
            gradient, logits = scored_gradient(*map(tf.convert_to_tensor, (points, arguments["y"])))
            return gradient

        if scored_gradient:
            invocation.function = through_copy
        with self.paused():
            gradient = yield
            if not self._has_stepped:
                self._has_stepped = True
                with ignoring(Exception):  # A graph may be too large to copy, for one.
                    logits = self._try_copy(compiled, arguments, gradient)
        if logits is None:
            self.visit(points, step=True)
        else:
            with self.paused():
                self.observe(points, logits, step=True)

    def _try_copy(self, compiled: Any, arguments: dict[str, Any], gradient: Any) -> Any:
        """Return the first step's logits, and keep the graph's copy, if it gives the same gradient.

        A tape would differentiate the copy, which has lost the original's custom gradients.
        """
        if self.calls[0].losses != [losses.CROSS_ENTROPY] or is_tape_recording():
            return None
        scored_gradient = gradient_graph.with_logits(compiled.get_concrete_function(**arguments))
        if scored_gradient is None:
            return None
        points = tf.convert_to_tensor(arguments["x"])
        gradient_of_copy, logits = scored_gradient(points, tf.convert_to_tensor(arguments["y"]))
        is_same = gradient_of_copy.numpy().tobytes() == gradient.numpy().tobytes()
        if not is_same or len(logits) != len(points):  # A segmentation has a row for each pixel.
            return None
        self._scored_gradient = scored_gradient
        return logits

    def rerun(self, attack: Callable[..., Any], visit: Visit, **arguments: Any) -> Tensor:
        """Run the attack with tensors for `x` and `y`, and show each of its steps to `visit`."""
        arguments["x"] = BACKEND.array(arguments["x"])
        arguments["y"] = _labels_like(self.calls[0].given_labels, arguments["y"])
        with assigned(self, "visit_of_rerun", visit):
            return as_tensor(attack(**arguments))


def gradient_step(interceptor: Interceptor, invocation: Invocation) -> Steps:
    """Surround a call of `compute_gradient`, in the watched attack or in our rerun of it."""
    is_attacked = invocation.argument(0, "model_fn") is interceptor.calls[0].model.source
    if not is_attacked or not isinstance(interceptor, CompiledInterceptor):
        return
    visit = interceptor.visit_of_rerun
    if visit is None:
        yield from interceptor.record_step(invocation)
        return
    points = as_tensor(invocation.by_name()["x"])
    compiled = invocation.function

    def visit_and_step(*args: Any, **kwargs: Any) -> Any:
        visit(points)
        return compiled(*args, **kwargs)

    invocation.function = visit_and_step
    with assigned(interceptor, "visit_of_rerun", None):
        yield


def optimiser_step(interceptor: Interceptor, invocation: Invocation) -> Steps:
    """Record a call of `attack_step` in C&W, which returns its points and their logits."""
    if invocation.args[0].model_fn is interceptor.calls[0].model.source:
        with interceptor.paused():
            points, _, logits, _ = yield
            interceptor.observe(points, logits, step=True)


def run(attack: Callable[..., Any], model: Model, clean: Tensor, labels: Tensor) -> Tensor:
    """Run an attack whose settings are all bound, for the checks, and count its compiled steps."""
    if model.backend is not BACKEND:
        raise ValueError("CleverHans' attacks for TensorFlow need a model of TensorFlow")
    parameters = inspect.signature(attack).parameters
    settings = {name: parameter.default for name, parameter in parameters.items()}
    if settings.get("loss_fn") is not None:  # We cannot know in which form it takes the labels.
        raise ValueError(
            "with loss_fn=, give a function of (model, x, y, eps) that calls the attack"
        )
    model.charge(Cost(len(clean), passes=1) * settings.get("nb_iter", 1))
    return as_tensor(attack(model_fn=model.source, x=BACKEND.array(clean), y=BACKEND.array(labels)))


def inputs(values: Any) -> Tensor:
    """Return the clean inputs in single precision. These attacks also take NumPy's arrays."""
    reading.refuse_tracing(BACKEND)
    return reading.inputs(as_tensor(values)).float()


def _labels_like(given: Any, labels: Tensor) -> Any:
    """Return these labels in the form of the `given` ones, which the user's loss expects."""
    if given is None:
        return BACKEND.array(labels)
    given = as_tensor(given)
    if given.ndim > labels.ndim:
        labels = (
            functional.one_hot(labels, given.shape[1]) if given.shape[1] > 1 else labels[:, None]
        )
    return BACKEND.array(labels.to(given.dtype))


def loss_of(arguments: dict[str, Any]) -> Loss:
    """Return the attack's loss. Of a user's own loss, we have only the gradient."""
    loss_fn = arguments.get("loss_fn")
    if any(loss_fn is known for known in _CROSS_ENTROPIES):
        return losses.CROSS_ENTROPY
    assert loss_fn is not None

    def gradient(points: Tensor, goal: Goal) -> Tensor:
        x = BACKEND.array(points)
        labels = _labels_like(arguments["y"], goal.labels)
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = loss_fn(labels=labels, logits=arguments["model_fn"](x))
        of_points = tape.gradient(loss, x)
        if of_points is None:
            raise NoGradient("TensorFlow gives None for the gradient of the loss")
        return losses.signed(as_tensor(of_points), goal)

    return replace(losses.UNKNOWN, gradient=gradient)
