"""Makes PyTorch's wrappers, compiler and kernels fit for queries that the program did not plan.

Our queries come in other batch sizes than the program's, take gradients in eval mode, and are made
by one rank alone. So while a block of `isolated` is open:

- Compiled code runs eagerly, or our batch sizes would use up the program's limit of recompilations.
- `DistributedDataParallel` starts no collective, which the other ranks would never join.
- A recurrent layer runs without cuDNN, which refuses its backward pass in eval mode.
- A buffer that was made in inference mode is replaced by a copy, since no graph may hold it.

A model whose weights are sharded over processes cannot be queried at all.
"""

import sys
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from .threads import substitute

_RECURRENT = ("RNN", "LSTM", "GRU")
_SHARDING_CLASSES = ("FullyShardedDataParallel", "FSDPModule", "DTensor")


class Sharded(ValueError):
    """The model's weights are spread over several processes."""


def refuse_sharded(modules: Iterable[nn.Module]) -> None:
    """Raise `Sharded` if a pass through these modules needs other processes to take part."""
    if not torch.distributed.is_available() or not torch.distributed.is_initialized():
        return
    for module in modules:
        class_names = {cls.__name__ for cls in type(module).__mro__}
        class_names |= {type(weight).__name__ for weight in module._parameters.values()}
        if not class_names.isdisjoint(_SHARDING_CLASSES):
            raise Sharded(
                "the model's weights are sharded over processes, as under FSDP, so a query of ours "
                "would wait for the other ranks. Evaluate a copy that holds all its weights"
            )


def run_eagerly(undo: ExitStack) -> None:
    """Run all compiled code as plain Python, until `undo` closes."""
    if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
        undo.enter_context(torch.compiler.set_stance("force_eager"))


def prepare(undo: ExitStack, module: nn.Module) -> None:
    """Make one module fit for our queries, until `undo` closes."""
    if isinstance(module, nn.parallel.DistributedDataParallel):
        _bypass_collectives(undo, module)
    if not hasattr(torch.compiler, "set_stance"):  # It came with PyTorch 2.6.
        _bypass_compiler(undo, module)
    if _is_recurrent(module) and torch.backends.cudnn.enabled:
        undo.callback(setattr, torch.backends.cudnn, "enabled", True)
        torch.backends.cudnn.enabled = False
    for name, buffer in list(module._buffers.items()):
        if buffer is not None and buffer.is_inference():
            undo.callback(module._buffers.__setitem__, name, buffer)
            module._buffers[name] = buffer.clone()


def _is_recurrent(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return getattr(module, "original_name", None) in _RECURRENT
    return isinstance(module, nn.RNNBase)


def _bypass_collectives(undo: ExitStack, module: nn.parallel.DistributedDataParallel) -> None:
    """Call the wrapped module directly, and keep our backward passes from its weights' hooks."""
    undo.callback(_restore_attributes, vars(module), dict(vars(module)))
    vars(module)["forward"] = module.module.__call__
    for weight in module.parameters():
        undo.callback(weight.requires_grad_, weight.requires_grad)
        weight.requires_grad_(False)


def _bypass_compiler(undo: ExitStack, module: nn.Module) -> None:
    """Run one module eagerly, whether `torch.compile(module)` or `module.compile()` made it."""
    attributes = vars(module)
    if "_orig_mod" in module._modules and "forward" in attributes:
        substitute(undo, attributes, "forward", module._modules["_orig_mod"])
    if attributes.get("_compiled_call_impl") is not None:
        substitute(undo, attributes, "_compiled_call_impl", None)


def _restore_attributes(attributes: dict[str, Any], saved: dict[str, Any]) -> None:
    for name in attributes.keys() - saved.keys():
        del attributes[name]
    attributes.update(saved)
