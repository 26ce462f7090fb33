"""Hooks `nn.Module` and the optimisers, so that hand-written attacks can be seen."""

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
_INPUTS = 3  # their position among the arguments of a backward pass, after the outputs
_TRACED = ("FakeTensor", "FunctionalTensor")  # a compiler's, which have no values


class _Engine(torch._C._ImperativeEngine):
    """All backward passes come here. TorchScript must find `autograd.grad` itself unchanged."""

    def run_backward(self, outputs: Any, *args: Any, **kwargs: Any) -> Any:
        run = partial(super().run_backward, outputs, *args, **kwargs)
        inputs = args[_INPUTS] if len(args) > _INPUTS else kwargs.get("inputs")
        is_traced = is_compiling() or any(type(each).__name__ in _TRACED for each in outputs)
        return run() if is_traced else queries.tap_backward(run, outputs, inputs)


def follow_program() -> None:
    """For good, and with the gradients that it takes and the batches that its loaders yield."""
    _hook_for("the whole program")
    load = _BaseDataLoaderIter.__next__

    def __next__(loader: Any) -> Any:
        threads.thread.loaded = None
        batch = threads.thread.loaded = load(loader)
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
    call, load = nn.Module.__call__, nn.Module.load_state_dict

    def __call__(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or threads.thread.depth:
            return call(module, *args, **kwargs)
        return queries.tap(module, partial(call, module), args, kwargs)

    def load_state_dict(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if listener := queries.active_listener():
            listener.before_weights_change(module.parameters())
        return load(module, *args, **kwargs)

    def before_step(optimiser: Any, *_: Any) -> None:
        listener = queries.active_listener() if holds_weights(optimiser) else None
        if listener:
            weights = [weight for group in optimiser.param_groups for weight in group["params"]]
            listener.before_weights_change(weights, stepped=True)

    _replacements.set(nn.Module, "__call__", __call__)
    _replacements.set(nn.Module, "load_state_dict", load_state_dict)
    _replacements.on_restore(register_optimizer_step_pre_hook(before_step).remove)
