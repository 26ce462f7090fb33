"""Hooks the scores and inputs of a forward pass, to see which gradients go through them.

`tap` calls this for each pass, or *query*, whose inputs require a gradient. The gradient at the
scores shows which labels the program's loss uses. The gradient at the inputs shows whether the
program's next query is a step of an attack. Both are kept in the query's `Backward`.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...core.cuda import is_capturing
from . import graphs
from .query import Backward


def await_gradient(
    backward: Backward, inputs: Tensor, scores: Tensor, outputs: Any, reached: set[Backward]
) -> None:
    """Fill in `backward`, and add it to `reached`, when a backward pass gets to the query.

    `outputs` are those of the model's modules, from which the scores were computed.
    """
    for name, tensor in (("score_gradient", scores), ("input_gradient", inputs)):
        on_graph = next((layer for layer in graphs.layers(tensor) if layer.requires_grad), None)
        if on_graph is not None:
            hook = on_graph.register_hook(partial(_note, backward, name, reached))
            if tensor is inputs:
                backward.input_hook = hook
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
    if backward.keeps_gradients and getattr(backward, name) is None:
        with graphs.outside_transforms():
            values = graphs.plain_values(gradient).clone()
            # A single logit stands for two classes.
            if name == "score_gradient" and values.numel() == values.shape[:1].numel():
                values = torch.stack([-values.flatten(), values.flatten()], 1)
            setattr(backward, name, values)
