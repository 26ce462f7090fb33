"""Protects the program's latest passes from our queries, in case its model reuses their memory.

We measure an attack in the middle of the program's own code: often between a forward pass and the
first use of its scores, or between that pass and its backward pass.

A model in a CUDA graph writes each pass into the same buffers, so one of our own passes would
change what the program then reads. Inside `protected`, the latest outputs are saved and put back,
and a pass that still awaits its gradient is made again.
"""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor

from ...core import isolated, state_of
from ...core.cuda import outputs_kept
from . import graphs
from .query import Query

_MOST_MODULES = 4


class LatestPasses:
    """Keeps the latest pass of each of a few modules, by the module's id."""

    def __init__(self) -> None:
        self._passes: dict[int, tuple[list[Tensor], weakref.ref[Query]]] = {}

    def add(self, module: object, outputs: Sequence[Tensor], query: Query) -> None:
        """Keep a module's outputs, and the query that they belong to."""
        tables = [output.detach() for output in outputs if _is_table(output)]
        self._passes.pop(id(module), None)
        self._passes[id(module)] = (tables, weakref.ref(query))
        if len(self._passes) > _MOST_MODULES:
            del self._passes[next(iter(self._passes))]

    @contextmanager
    def protected(self) -> Iterator[None]:
        """Leave these passes as the program made them, whatever we query in the block."""
        with ExitStack() as stack:
            for outputs, reference in reversed(self._passes.values()):
                stack.enter_context(outputs_kept(outputs, partial(_repeat, reference)))
            yield


def _is_table(output: Tensor) -> bool:
    """Return whether the output may be scores. Larger ones would cost memory to keep."""
    is_dense = output.layout == torch.strided and not output.is_nested
    return is_dense and output.ndim <= 2 and not graphs.is_transformed(output)


def _repeat(reference: "weakref.ref[Query]") -> None:
    """Make the pass again if its gradient is still to be taken."""
    query = reference()
    if query is not None and query.takes_gradient and not query.backward.happened:
        with isolated(state_of(query.network.parts), 0), torch.no_grad():
            query.network(query.points.clone())
