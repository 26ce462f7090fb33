"""Whose code a module or a file is: ours, plumbing, an installed package's or the user's."""

import functools
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from types import CodeType
from typing import Any

_OURS, _OUR_MODELS = "ioaf_adapters.", ("ioaf_adapters.zoo.", "ioaf_adapters.mitigations.")


def is_ours(module: str) -> bool:
    return f"{module}.".startswith(_OURS) and not f"{module}.".startswith(_OUR_MODELS)


def is_of_the_user(code: CodeType, namespace: Mapping[str, Any]) -> bool:
    """Return whether code with these globals is neither plumbing nor an installed package's."""
    module = str(namespace.get("__name__"))
    return not is_plumbing(module) and not is_installed(code.co_filename)


@functools.cache
def is_plumbing(module: str) -> bool:
    """Its code keeps no state of a model's, but its objects may."""
    root = str(module).partition(".")[0]
    if root in sys.stdlib_module_names:  # unless the user has a module of that name
        path = getattr(sys.modules.get(root), "__file__", None)
        return not path or path.startswith(sys.base_prefix) or is_installed(path)
    return root in ("torch", "numpy") or is_ours(module)


@functools.cache
def is_installed(path: str | None) -> bool:
    """In site-packages, or in a folder that `pip install --target` has filled."""
    if not path or "-packages" in path:
        return bool(path)
    folders = {each for each in sys.path[1:] if each and path.startswith(each + os.sep)}
    return any(any(Path(each).glob("*.dist-info")) for each in folders - {os.getcwd()})
