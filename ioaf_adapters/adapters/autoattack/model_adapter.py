"""Follows AutoAttack on a model of TensorFlow 2, which its class `ModelAdapter` holds.

The attacks stay in PyTorch. They call the adapter's methods with tensors whose channels come first,
and get tensors back. Those methods run compiled code, so we listen to them and not to the model.
"""

from typing import Any

from ...core import Model
from ...core.frameworks import backend_named
from ..hooks import Hook, Invocation, NotCovered, Steps, Tap
from ..interceptor import Interceptor

# Each of these methods takes a gradient, and returns the logits first.
_STEPS = (
    "grad_logits",
    "get_logits_loss_grad_xent",
    "get_logits_loss_grad_dlr",
    "get_logits_loss_grad_target",
)


def taps(adapter_class: type) -> list[Hook]:
    """Return the hooks for the class `ModelAdapter`."""
    return [
        Tap(adapter_class, "predict", _prediction),
        Tap(adapter_class, "get_grad_diff_logits_target", _step_without_logits),
        *(Tap(adapter_class, name, _step) for name in _STEPS),
    ]


def is_adapter(model: Any) -> bool:
    """Return whether this has the methods of an adapter, be it for TensorFlow 1 or 2."""
    return hasattr(type(model), "get_logits_loss_grad_xent")


def behind(predict: Any) -> Any:
    """Return the adapter whose method `predict` this is, and any other model as it is."""
    owner = getattr(predict, "__self__", None)
    is_of_adapter = is_adapter(owner) and predict.__name__ == "predict"
    return owner if is_of_adapter else predict


def model_of(adapter: Any, batch_size: int | None) -> Model:
    """Return the adapter as a `Model` of channels-first points, or raise `NotCovered`."""
    owner_of_predict = next(
        (cls for cls in type(adapter).__mro__ if "predict" in vars(cls)), object
    )
    if owner_of_predict.__name__ != "ModelAdapter" or not hasattr(adapter, "tf_model"):
        raise NotCovered(
            "of AutoAttack's adapters we cover only utils_tf2.ModelAdapter, with its own predict. "
            "Pass the results to ioaf.check_examples"
        )

    def logits(points: Any) -> Any:
        import tensorflow as tf

        points = tf.cast(points, tf.float32)
        if adapter.data_format == "channels_last":
            points = tf.transpose(points, [0, 2, 3, 1])
        return adapter.tf_model(points, training=False)

    return Model.in_framework(backend_named("tensorflow"), logits, adapter, batch_size)


def _is_attacked(interceptor: Interceptor, invocation: Invocation) -> bool:
    return invocation.args[0] is interceptor.recorder.call.model.source


def _prediction(interceptor: Interceptor, invocation: Invocation) -> Steps:
    if _is_attacked(interceptor, invocation):
        with interceptor.paused():
            logits = yield
            interceptor.observe(invocation.argument(1), logits, step=False)


def _step(interceptor: Interceptor, invocation: Invocation) -> Steps:
    if _is_attacked(interceptor, invocation):
        with interceptor.paused():
            logits, *_ = yield
            interceptor.observe(invocation.argument(1), logits, step=True)


def _step_without_logits(interceptor: Interceptor, invocation: Invocation) -> Steps:
    """Record a step of targeted FAB. It gets only the difference of two logits, so we score it."""
    if _is_attacked(interceptor, invocation):
        interceptor.visit(invocation.argument(1), step=True)
        with interceptor.paused():
            yield
