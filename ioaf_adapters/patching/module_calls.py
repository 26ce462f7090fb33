"""Hooks PyTorch itself, so that attacks from no library can be seen.

The hooks pass each call of an `nn.Module` on to `handwritten/`, and tell it before weights change
through an optimiser or `load_state_dict`. `ioaf.watch` keeps them installed for a block, with
`hooked`. `ioaf run` keeps them for the whole program, and also follows its backward passes and the
batches of its data loaders.
"""

import threading
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ..core.restoring import restoring
from ..evaluation.steps import holds_weights
from ..handwritten.observing import queries, threads
from ..handwritten.observing.operations import is_compiling
from .replacements import Replacements

_lock = threading.Lock()
_replacements = Replacements()
_users: set[object] = set()  # The hooks stay installed while there is one.
_INPUTS_POSITION = 3  # This counts the arguments of a backward pass that follow its outputs.
_COMPILER_TENSORS = ("FakeTensor", "FunctionalTensor")  # These have no values.


class _Engine(torch._C._ImperativeEngine):
    """An autograd engine that shows us each backward pass.

    We cannot wrap `autograd.grad` instead, since TorchScript must find that function unchanged.
    """

    def run_backward(self, outputs: Any, *args: Any, **kwargs: Any) -> Any:
        run = partial(super().run_backward, outputs, *args, **kwargs)
        if is_compiling() or any(type(output).__name__ in _COMPILER_TENSORS for output in outputs):
            return run()
        inputs = args[_INPUTS_POSITION] if len(args) > _INPUTS_POSITION else kwargs.get("inputs")
        return queries.tap_backward(run, outputs, inputs)


def follow_program() -> None:
    """Install the hooks for good, with those on backward passes and on data loaders."""
    _hook_for("the whole program")
    next_batch = _BaseDataLoaderIter.__next__

    def __next__(loader: Any) -> Any:
        threads.thread.loaded = None
        batch = next_batch(loader)
        threads.thread.loaded = batch
        return batch

    _replacements.set(torch.autograd.Variable, "_execution_engine", _Engine())
    _replacements.set(_BaseDataLoaderIter, "__next__", __next__)


class hooked(restoring):
    """Keeps the hooks installed for a block. They are removed when the last such block ends."""

    def __enter__(self) -> None:
        super().__enter__()
        _hook_for(self)

    def restore(self) -> None:
        with _lock:
            _users.discard(self)
            if not _users:
                _replacements.restore()


def _hook_for(user: object) -> None:
    with _lock:
        if not _users:
            _install()
        _users.add(user)


def _install() -> None:
    original_call = nn.Module.__call__
    original_load = nn.Module.load_state_dict

    def __call__(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or threads.thread.depth:  # Only the outermost module's call is a query.
            return original_call(module, *args, **kwargs)
        return queries.tap(module, partial(original_call, module), args, kwargs)

    def load_state_dict(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        listener = queries.active_listener()
        if listener:
            listener.before_weights_change(module.parameters())
        return original_load(module, *args, **kwargs)

    def before_step(optimiser: Any, *_: Any) -> None:
        if not holds_weights(optimiser):  # An attack may use an optimiser on its perturbation.
            return
        listener = queries.active_listener()
        if listener:
            weights = [weight for group in optimiser.param_groups for weight in group["params"]]
            listener.before_weights_change(weights, stepped=True)

    _replacements.set(nn.Module, "__call__", __call__)
    _replacements.set(nn.Module, "load_state_dict", load_state_dict)
    _replacements.on_restore(register_optimizer_step_pre_hook(before_step).remove)
