"""Changes a layer's forward pass for a while, on each GPU that `DataParallel` copies it to."""

import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..core.isolation.threads import pickled_as
from .checkpoints import recomputed_under

Function = Callable[..., Any]

_REPLICATE = "_replicate_for_data_parallel"


class _Override:
    """A function that stands in for a method. A copy or a pickle of the layer has the method."""

    def __init__(self, function: Function, method: Function) -> None:
        self._function = function
        self._method = method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> Any:
        return pickled_as(self._method)


@contextmanager
def overriding(
    layer: nn.Module, around: Function, for_replica: Callable[[int], Function | None] | None = None
) -> Iterator[None]:
    """Meanwhile, in this thread, the layer's forward pass is `around(original, *args)`.

    So is that of its replicas, unless `for_replica(number)` gives each its own, or None.
    """
    saved = {name: vars(layer)[name] for name in ("forward", _REPLICATE) if name in vars(layer)}
    original, make_replica = layer.forward, getattr(layer, _REPLICATE)
    thread, numbers = threading.get_ident(), itertools.count()

    def forward(*args: Any, **kwargs: Any) -> Any:
        is_ours = threading.get_ident() == thread  # the program may be using the model in another
        return around(original, *args, **kwargs) if is_ours else original(*args, **kwargs)

    def replicate() -> nn.Module:
        replica: nn.Module = make_replica()
        if _REPLICATE not in saved:  # or else an enclosing block has done this
            restore(replica)
        is_ours = threading.get_ident() == thread
        if is_ours and (own := for_replica(next(numbers)) if for_replica else around):
            vars(replica)["forward"] = partial(own, replica.forward)
        return replica

    def restore(module: nn.Module) -> None:
        del vars(module)["forward"], vars(module)[_REPLICATE]
        vars(module).update(saved)

    def in_recomputation() -> AbstractContextManager[None]:
        if is_open and threading.get_ident() == thread:
            return nullcontext()
        return overriding(layer, around, for_replica)

    vars(layer)["forward"] = _Override(forward, original)
    vars(layer)[_REPLICATE] = _Override(replicate, make_replica)
    is_open = True
    try:
        with recomputed_under(in_recomputation):
            yield
    finally:
        is_open = False
        restore(layer)


@contextmanager
def taking_output(layer: nn.Module) -> Iterator[Callable[[Tensor], Tensor]]:
    """What follows the layer gets its output off the graph.

    Yields a function from a batch of the model's to the layer's latest output for it.
    """
    outputs: list[list[Tensor]] = []  # of the layer itself, and then of each replica

    def taker(_: int = 0) -> Function:
        outputs.append(own := list[Tensor]())

        def take(original: Function, *args: Any, **kwargs: Any) -> Tensor:
            own[:] = [original(*args, **kwargs).clone()]  # A later pass may reuse its memory.
            return own[0].detach().clone()

        return take

    def latest(batch: Tensor) -> Tensor:
        pieces: list[Tensor] = []
        for own in reversed(outputs):
            if sum(map(len, pieces)) < len(batch):
                pieces = [*(each.to(batch.device) for each in own), *pieces]
        return torch.cat(pieces)

    with overriding(layer, taker(), taker):
        yield latest
