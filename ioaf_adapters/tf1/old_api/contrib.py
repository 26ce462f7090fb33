"""Restores the parts of `tf.contrib` that live on elsewhere, and names a missing part plainly.

TensorFlow 2 dropped `tf.contrib`. A few of its functions had become part of TensorFlow's own API by
then. Its layers, with TF-Slim, became the package tf-slim, which we use if it is installed. A
*path* is the name of a part below `tf.contrib`, such as "layers.batch_norm".
"""

import importlib
import importlib.util
import pkgutil
from functools import partial
from types import ModuleType
from typing import Any

_CONTRIB = "tensorflow.contrib"
_OLD_API = "tensorflow.compat.v1"

_MOVED = {
    "framework.get_global_step": f"{_OLD_API}:train.get_global_step",
    "framework.get_or_create_global_step": f"{_OLD_API}:train.get_or_create_global_step",
    "framework.nest": f"{_OLD_API}:nest",
    "learn.python.learn.datasets.mnist.read_data_sets": f"{__package__}.mnist:read_data_sets",
}
# The names in these old modules are now in those of tf-slim. An inner module precedes its parent.
_IN_SLIM = {
    "framework.python.ops": "tf_slim",
    "framework": "tf_slim",
    "layers.python.layers": "tf_slim.layers",
    "layers": "tf_slim",
    "slim.python.slim": "tf_slim",
    "slim": "tf_slim",
}

_GONE = "tf.contrib.{} is not in today's TensorFlow, and --legacy has no stand-in for it"
_NEEDS_SLIM = (
    "tf.contrib.{} is not in today's TensorFlow. Most of that module has moved to the package "
    "tf-slim, which is not installed: pip install tf-slim"
)


def fill(module: ModuleType) -> None:
    """Let a new module of `tensorflow.contrib` find its names, or raise if it has none."""
    path = module.__name__.removeprefix(_CONTRIB).lstrip(".")
    if not _is_parent(path):
        try:
            _find(path)
        except AttributeError as error:
            raise ModuleNotFoundError(str(error), name=_CONTRIB) from None
    vars(module)["__getattr__"] = partial(_attribute, path)


def _attribute(parent: str, name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    path = f"{parent}.{name}".lstrip(".")
    if _is_parent(path):
        return importlib.import_module(f"{_CONTRIB}.{path}")
    return _find(path)


def _is_parent(path: str) -> bool:
    """Return whether the path is that of a module in which we have something."""
    known_paths = [*_MOVED, *(f"{module}." for module in _IN_SLIM)]
    return not path or any(known.startswith(f"{path}.") for known in known_paths)


def _find(path: str) -> Any:
    if path in _MOVED:
        return pkgutil.resolve_name(_MOVED[path])
    for old_module, new_module in _IN_SLIM.items():
        if not path.startswith(f"{old_module}."):
            continue
        if importlib.util.find_spec("tf_slim") is None:
            raise AttributeError(_NEEDS_SLIM.format(path))
        try:
            return pkgutil.resolve_name(new_module + path.removeprefix(old_module))
        except AttributeError:
            break
    raise AttributeError(_GONE.format(path))
