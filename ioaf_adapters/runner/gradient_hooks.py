"""Puts the hooks of `handwritten/other_frameworks` into each framework as it is imported."""

from collections.abc import Callable
from functools import partial, update_wrapper
from types import ModuleType

import wrapt

from ..evaluation.session import Watching
from ..handwritten.other_frameworks import in_jax, in_tensorflow
from ..handwritten.other_frameworks.account import ACCOUNT
from ..patching.replacements import Intercept, Replacements

_replacements = Replacements()


def install(watching: Watching) -> None:
    """List the input gradients of those frameworks in this session, until `remove` is called."""
    ACCOUNT.clear()
    ACCOUNT.open(watching)
    hooks_by_module = {
        "tensorflow.python.eager.backprop": _hook_tapes,
        "tensorflow.python.ops.gradients_util": _hook_graphs,
        "jax": _hook_jax,
    }
    for name, hook in hooks_by_module.items():
        wrapt.register_post_import_hook(partial(_guarded, hook), name)


def remove() -> None:
    """Restore every name. A function that the program has kept then only passes its calls on."""
    ACCOUNT.open(None)
    _replacements.restore()


def _guarded(hook: Callable[[ModuleType], None], module: ModuleType) -> None:
    """This runs inside the program's import, which must not fail."""
    with ACCOUNT.guarded():
        hook(module)


def _hook_tapes(backprop: ModuleType) -> None:
    for name in in_tensorflow.TAPE_METHODS:
        _replacements.wrap_methods(backprop.GradientTape, name, in_tensorflow.on_tape)


def _hook_graphs(gradients_util: ModuleType) -> None:
    _wrap(gradients_util, "_GradientsHelper", in_tensorflow.on_graph)


def _hook_jax(jax: ModuleType) -> None:
    for name in in_jax.TRANSFORMS:
        _wrap(jax, name, in_jax.on_transform)
    for name in in_jax.EVALUATIONS:
        _wrap(jax, name, in_jax.on_evaluation)


def _wrap(module: ModuleType, name: str, intercept: Intercept) -> None:
    """Wrap a function, which keeps its name and its signature for whoever inspects it."""
    original = getattr(module, name)
    _replacements.wrap_global(module, name, intercept)
    update_wrapper(getattr(module, name), original)
