"""Answers a program's imports of modules that TensorFlow 1 and its Keras had.

| the program imports | it gets |
| --- | --- |
| `tensorflow.contrib` and all below it | what `contrib.py` has |
| `tensorflow.examples.tutorials.mnist.input_data` | `mnist.py` |
| `keras` and `tensorflow.keras` | Keras 2 for graphs, if the package tf-keras is installed |
| `tensorflow_addons` | an empty module, unless it is installed |

CleverHans 3.1 imports the last of these for a single attack, and it runs on no current TensorFlow.
"""

import importlib
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from . import contrib

_KERAS_API = "tf_keras.api._v1.keras"
_MNIST = "tensorflow.examples.tutorials.mnist.input_data"
_ADDONS = "tensorflow_addons"
# TensorFlow looks here for the batch normalisation of tf-slim, but tf-keras has moved it to `src`.
_KERAS_LAYERS = "tf_keras.legacy_tf_layers"


class RemovedModules:
    """An import finder and loader. Each of its modules looks its attributes up on demand."""

    def __init__(self, *, has_old_keras: bool) -> None:
        self._keras_names: tuple[str, ...] = ()
        if has_old_keras:
            self._keras_names = ("keras.", "tensorflow.keras.", f"{_KERAS_LAYERS}.")

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        is_ours = (
            f"{name}.".startswith(("tensorflow.contrib.", *self._keras_names))
            or (name != "tensorflow" and f"{_MNIST}.".startswith(f"{name}."))
            or (name == _ADDONS and PathFinder.find_spec(name) is None)
        )
        loader: Any = self
        return ModuleSpec(name, loader, is_package=True) if is_ours else None

    def create_module(self, _: ModuleSpec) -> None:
        """Let Python make an empty module."""

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if name == _ADDONS:
            vars(module)["__getattr__"] = _missing_addon
        elif name.startswith("tensorflow.contrib"):
            contrib.fill(module)
        elif name.startswith("tensorflow.examples"):
            vars(module)["__getattr__"] = partial(_of_examples, name)
        elif name.startswith(_KERAS_LAYERS):
            moved = importlib.import_module(name.replace("tf_keras.", "tf_keras.src."))
            vars(module)["__getattr__"] = partial(getattr, moved)
        else:
            _fill_keras(module)


def _missing_addon(attribute: str) -> Any:
    raise AttributeError(
        f"tensorflow_addons.{attribute} is missing: that package is not installed, and has no "
        "release for today's TensorFlow"
    )


def _of_examples(module: str, attribute: str) -> Any:
    name = f"{module}.{attribute}"
    if f"{_MNIST}.".startswith(f"{name}."):
        return importlib.import_module(name)
    if name == f"{_MNIST}.read_data_sets":
        return importlib.import_module(".mnist", __package__).read_data_sets
    raise AttributeError(f"{name} is not in today's TensorFlow, and --legacy does not restore it")


def _fill_keras(module: ModuleType) -> None:
    """Give the module the public names of its place in Keras 2, or else those of its parent.

    Old programs import from inner modules, as in `from keras.layers.core import Dense` or
    `from keras.utils import np_utils`. The parent of such a module has the same names.
    """
    parts = module.__name__.removeprefix("tensorflow.").split(".")[1:]
    public = importlib.import_module(_KERAS_API)
    for part in parts:
        inner = getattr(public, part, None)
        if isinstance(inner, ModuleType):
            public = inner
    vars(module).update({name: getattr(public, name) for name in dir(public) if name[0] != "_"})
    if not parts:
        vars(module)["__version__"] = importlib.import_module("tf_keras").__version__
