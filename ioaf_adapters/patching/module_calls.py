"""Hooks `nn.Module` and the optimisers, so that hand-written attacks can be seen."""

import inspect
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ..handwritten import queries
from ..handwritten.frame_variables import instance_of
from .replacements import Replacements

_lock = threading.Lock()
_replacements = Replacements()
_users = 0
_INPUTS = 3  # their position among the arguments of a backward pass, after the outputs
_TRACED = ("FakeTensor", "FunctionalTensor")  # a compiler's, which have no values
_compiling = getattr(torch.compiler, "is_compiling", lambda: False)


class _Engine(torch._C._ImperativeEngine):
    """All backward passes come here. TorchScript must find `autograd.grad` itself unchanged."""

    def run_backward(self, outputs: Any, *args: Any, **kwargs: Any) -> Any:
        run = partial(super().run_backward, outputs, *args, **kwargs)
        inputs = args[_INPUTS] if len(args) > _INPUTS else kwargs.get("inputs")
        is_traced = _compiling() or any(type(each).__name__ in _TRACED for each in outputs)
        return run() if is_traced else queries.tap_backward(run, outputs, inputs)


def follow_program() -> None:
    """For good, and with the gradients that it takes and the batches that its loaders yield."""
    hook()
    load = _BaseDataLoaderIter.__next__

    def __next__(loader: Any) -> Any:
        queries.thread.loaded = None
        batch = queries.thread.loaded = load(loader)
        return batch

    _replacements.set(torch.autograd.Variable, "_execution_engine", _Engine())
    _replacements.set(_BaseDataLoaderIter, "__next__", __next__)


def hook() -> None:
    global _users
    with _lock:
        _users += 1
        if _users == 1:
            _install()


@contextmanager
def hooked() -> Iterator[None]:
    global _users
    hook()
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _replacements.restore()


def _install() -> None:
    call, load = nn.Module.__call__, nn.Module.load_state_dict

    def __call__(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if _compiling() or queries.thread.depth:
            return call(module, *args, **kwargs)
        is_layer = partial(_is_inside_a_model, sys._getframe(1))
        return queries.tap(module, partial(call, module), args, kwargs, is_layer)

    def load_state_dict(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if listener := queries.active_listener():
            listener.before_weights_change(module.parameters())
        return load(module, *args, **kwargs)

    def before_step(optimiser: Any, *_: Any) -> None:
        weights = [each for group in optimiser.param_groups for each in group["params"]]
        # An attack's optimiser has the one perturbation, or plain tensors.
        is_model = sum(isinstance(each, nn.Parameter) for each in weights) > 1
        if is_model and (listener := queries.active_listener()):
            listener.before_weights_change(weights, stepped=True)

    _replacements.set(nn.Module, "__call__", __call__)
    _replacements.set(nn.Module, "load_state_dict", load_state_dict)
    _replacements.on_restore(register_optimizer_step_pre_hook(before_step).remove)


def _is_inside_a_model(caller: FrameType) -> bool:
    """`model.forward(x)` gets past us, and its layers do not. We tap that method from now on."""
    owner = instance_of(caller) if caller.f_code.co_name == "forward" else None
    if not isinstance(owner, nn.Module) or caller.f_code.co_argcount != 2:
        return False
    kind = next(each for each in type(owner).__mro__ if "forward" in vars(each))
    original = vars(kind)["forward"]
    if inspect.isfunction(original) and original.__code__ is caller.f_code:

        def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if _compiling() or queries.thread.depth:
                return original(module, *args, **kwargs)
            return queries.tap(module, partial(original, module), args, kwargs)

        forward.__wrapped__ = original  # type: ignore[attr-defined]
        _replacements.set(kind, "forward", forward)
    return True
