"""Tells whose code a module or a file is, so that we read only the code that matters.

Code has one of four origins:

- It is *ours* if it belongs to this package. The zoo's models and the mitigations are not counted
  as ours, since they are parts of the model under attack.
- It is *plumbing* if it belongs to the standard library, NumPy, PyTorch, TensorFlow or JAX, or is
  ours. We assume that such code keeps no state of a model in its globals, although its objects may
  hold some.
- It is *installed* if it belongs to any other package that pip has installed.
- All other code is the *user's*.
"""

import functools
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from types import CodeType
from typing import Any

_OUR_PACKAGE = "ioaf_adapters."
_OUR_MODELS = ("ioaf_adapters.zoo.", "ioaf_adapters.mitigations.")
_FRAMEWORKS = {"tensorflow": "tensorflow", "tf_keras": "tensorflow", "jax": "jax", "jaxlib": "jax"}


def framework_of(module: str) -> str | None:
    """Return "tensorflow" or "jax" if the module of this name is a part of that framework.

    Keras counts as a part of the one that it runs on. On PyTorch it is a package like any other.
    """
    package = module.partition(".")[0]
    if package == "keras":
        package = getattr(sys.modules.get("keras.src.backend.config"), "_BACKEND", "tensorflow")
    return _FRAMEWORKS.get(package)


@functools.cache
def is_ours(module: str) -> bool:
    """Return whether the module of this name is ours, and defines no part of a model."""
    dotted_name = f"{module}."
    return dotted_name.startswith(_OUR_PACKAGE) and not dotted_name.startswith(_OUR_MODELS)


def is_of_the_user(code: CodeType, namespace: Mapping[str, Any]) -> bool:
    """Return whether code with these globals is neither plumbing nor an installed package's."""
    module = str(namespace.get("__name__"))
    return not is_plumbing(module) and not is_installed(code.co_filename)


@functools.cache
def is_plumbing(module: str) -> bool:
    """Return whether the module of this name is Python's, NumPy's, a framework's or ours."""
    package = str(module).partition(".")[0]
    if package in sys.stdlib_module_names:
        # The user may have a module with the same name as one of the standard library.
        path = getattr(sys.modules.get(package), "__file__", None)
        return not path or path.startswith(sys.base_prefix) or is_installed(path)
    return package in ("torch", "numpy") or is_ours(module) or bool(framework_of(package))


@functools.cache
def is_installed(path: str | None) -> bool:
    """Return whether a file is in site-packages, or in a folder of `pip install --target`."""
    if not path:
        return False
    if "-packages" in path:
        return True
    parents = {folder for folder in sys.path[1:] if folder and path.startswith(folder + os.sep)}
    parents.discard(os.getcwd())
    return any(any(Path(folder).glob("*.dist-info")) for folder in parents)


def is_installed_class(cls: type) -> bool:
    """Return whether the class is defined in an installed package."""
    module = sys.modules.get(cls.__module__)
    return is_installed(getattr(module, "__file__", None))
