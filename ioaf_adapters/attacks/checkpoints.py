"""Keeps our changes to a model in force when gradient checkpointing recomputes a part of it.

A checkpoint runs its function again during the backward pass. By then the block that made our
change has ended, and on a GPU the pass runs in another thread. So each checkpoint that is made
within such a block makes the same changes again around its recomputation.

Programs import `checkpoint` by name, so we replace two names that it looks up at each call. They
are replaced only while a block is open, and act as before in all other threads. The layer
overrides, the soft ReLUs and the tracer all use this module.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from torch.utils import checkpoint as torch_checkpoint

Block = Callable[[], AbstractContextManager[object]]


class _Thread(threading.local):
    blocks: tuple[Block, ...] = ()  # These are to be entered again, the outermost first.
    is_checkpointing = True


_thread = _Thread()
_lock = threading.Lock()
_open_blocks = 0
_CheckpointFunction: Any = torch_checkpoint.CheckpointFunction
_checkpoint_hook = torch_checkpoint._checkpoint_hook


@contextmanager
def recomputed_under(block: Block) -> Iterator[None]:
    """Have each checkpoint that this thread makes meanwhile recomputed inside a new `block()`."""
    outer_blocks = _thread.blocks
    _thread.blocks = (*outer_blocks, block)
    try:
        with _intercepted():
            yield
    finally:
        _thread.blocks = outer_blocks


@contextmanager
def without_checkpoints() -> Iterator[None]:
    """Have each checkpoint in this thread only call its function, which then keeps its graph."""
    was_checkpointing = _thread.is_checkpointing
    _thread.is_checkpointing = False
    try:
        with _intercepted():
            yield
    finally:
        _thread.is_checkpointing = was_checkpointing


@contextmanager
def _intercepted() -> Iterator[None]:
    """Replace PyTorch's two names for as long as any thread has such a block open."""
    global _open_blocks
    with _lock:
        _open_blocks += 1
        if _open_blocks == 1:
            _CheckpointFunction.apply = staticmethod(_apply_reentrant)
            vars(torch_checkpoint)["_checkpoint_hook"] = _hook_for
    try:
        yield
    finally:
        with _lock:
            _open_blocks -= 1
            if _open_blocks == 0:
                del _CheckpointFunction.apply  # It inherits the method.
                vars(torch_checkpoint)["_checkpoint_hook"] = _checkpoint_hook


def _apply_reentrant(function: Any, keeps_random_state: bool, *args: Any) -> Any:
    """A reentrant checkpoint hides its layers' outputs from the graph, so we use the other kind."""
    if not _thread.is_checkpointing:
        return function(*args)
    if _thread.blocks:
        return torch_checkpoint.checkpoint(
            function, *args, use_reentrant=False, preserve_rng_state=keeps_random_state
        )
    apply = super(_CheckpointFunction, _CheckpointFunction).apply
    return apply(function, keeps_random_state, *args)


def _hook_for(frame: Any) -> Any:
    """Return the block in which a checkpoint that is not reentrant runs its function."""
    if not _thread.is_checkpointing:
        return nullcontext()
    if _thread.blocks:
        frame.recompute_fn = partial(_recompute, frame.recompute_fn, _thread.blocks)
    return _checkpoint_hook(frame)


def _recompute(function: Any, blocks: tuple[Block, ...], *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as stack:
        for block in blocks:
            stack.enter_context(block())
        return function(*args, **kwargs)
