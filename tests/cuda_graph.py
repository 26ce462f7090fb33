"""Emulates on a CPU how a CUDA graph reuses its memory."""

import functools

import torch
from torch import nn

MOST_VALUES = 2**20


@functools.cache
def _pool(graph, part):
    """Return a part of a graph's private memory, which no attribute of the model leads to."""
    with torch.inference_mode(False):
        return torch.empty(MOST_VALUES)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(context, x, graph):
        context.graph = graph
        context.inputs = graph.stored("inputs", x)
        return graph.stored("scores", graph.network.forward(x))

    @staticmethod
    def backward(context, sent):
        graph = context.graph
        with torch.enable_grad():
            inputs = context.inputs.clone().requires_grad_()
            (gradient,) = torch.autograd.grad(graph.network.forward(inputs), inputs, sent)
        return graph.stored("gradient", gradient), None


class Graphed(nn.Module):
    """Each pass overwrites the scores, the activations and the input gradient of the one before.

    So does a module from `torch.cuda.make_graphed_callables`. This one takes any batch size.
    """

    def __init__(self, network):
        super().__init__()
        self.network = network
        self.eval()

    def forward(self, x):
        return _Replay.apply(x, self)

    def stored(self, part, values):
        return _pool(id(self), part)[: values.numel()].view(values.shape).data.copy_(values)


class Copied(Graphed):
    """This is the same model with new memory for each pass, and so the oracle for it."""

    def stored(self, part, values):
        return values.detach().clone()
