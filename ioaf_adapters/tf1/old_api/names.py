"""Gives a program the API of TensorFlow 1 under the name `tensorflow`.

TensorFlow still has that API as `tensorflow.compat.v1`. But TensorFlow itself, Keras and our back
end import `tensorflow` too, and expect today's API. So the module answers by who is asking.
"""

import importlib
import os
import sys
from types import ModuleType
from typing import Any

import wrapt

_WANT_TODAYS_API = ("tensorflow", "tensorboard", "keras", "tf_keras", "importlib", "ioaf_adapters")
_OUR_SUBMODULES = ("contrib", "examples")
# The package tf-slim, like much old code, looks for these public names in these inner modules.
_MOVED_FROM = {
    "tensorflow.python.framework.ops": ["Tensor"],
    "tensorflow.python.ops.array_ops": ["stack", "unstack"],
    "tensorflow.python.ops.control_flow_ops": ["Assert", "case", "cond", "while_loop"],
}
_NO_LAYERS = (
    "tf.layers has moved to the package tf-keras, which is not installed: "
    "pip install --no-deps tf-keras=={}.{}.*"
)


def restore(tensorflow: Any) -> None:
    """Switch to graphs and sessions, and let the program find the old names in this module."""
    old_api = tensorflow.compat.v1
    old_api.disable_v2_behavior()
    for module, names in _MOVED_FROM.items():
        for name in names:
            vars(importlib.import_module(module)).setdefault(name, getattr(old_api, name))
    wrapt.register_post_import_hook(_restore_first_call, "tf_keras.src.engine.functional")

    class TensorFlow1(ModuleType):
        def __getattribute__(self, name: str) -> Any:
            asker = str(sys._getframe(1).f_globals.get("__name__")).partition(".")[0]
            if name.startswith("_") or asker in _WANT_TODAYS_API:
                return super().__getattribute__(name)
            if name in _OUR_SUBMODULES:
                return importlib.import_module(f"tensorflow.{name}")
            if name == "layers" and not os.environ.get("TF_USE_LEGACY_KERAS"):
                raise AttributeError(_NO_LAYERS.format(*tensorflow.__version__.split(".")))
            if hasattr(old_api, name):
                return getattr(old_api, name)
            return super().__getattribute__(name)

    tensorflow.__class__ = TensorFlow1


def _restore_first_call(functional: Any) -> None:
    """Count a Keras model's own inputs and outputs as its first call, as CleverHans expects."""

    def with_first_call(side: str) -> Any:
        of_later_call = getattr(functional.Functional, f"get_{side}_at")

        def at_call(model: Any, node_index: int) -> Any:
            if node_index == 0 or not model._inbound_nodes:
                return getattr(model, side)
            return of_later_call(model, node_index - 1 if node_index > 0 else node_index)

        return at_call

    functional.Functional.get_input_at = with_first_call("input")
    functional.Functional.get_output_at = with_first_call("output")
