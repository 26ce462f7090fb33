"""Hooks a query's scores and inputs, to see which gradients the program sends through them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...core.cuda import is_capturing
from ...core.scores import is_single
from . import graphs
from .query import Backward


def await_gradient(
    backward: Backward, inputs: Tensor, scores: Tensor, outputs: Any, reached: set[Backward]
) -> None:
    """Fill in `backward`, and add it to `reached`, when a backward pass gets to the query."""
    for name, tensor in (("sent", scores), ("gradient", inputs)):
        on_graph = next((layer for layer in graphs.layers(tensor) if layer.requires_grad), None)
        if on_graph is not None:
            hook = on_graph.register_hook(partial(_note, backward, name, reached))
            if tensor is inputs:
                backward.of_input = hook
    layers = (layer for tensor in (scores, *outputs) for layer in graphs.layers(tensor))
    backward.has_graph = graphs.mark_scores(layers)


def _note(backward: Backward, name: str, reached: set[Backward], gradient: Tensor | None) -> None:
    """Keep the first gradient under this name. On a GPU, this hook runs in another thread."""
    if is_capturing():
        return
    backward.happened = True
    reached.add(backward)
    if gradient is None or graphs.is_vectorised(gradient):
        return
    if backward.keeps and getattr(backward, name) is None:
        with graphs.outside_transforms():
            values = graphs.plain(gradient).clone()
            if name == "sent" and is_single(values):  # A single logit stands for two classes.
                values = torch.stack([-values.flatten(), values.flatten()], 1)
            setattr(backward, name, values)
