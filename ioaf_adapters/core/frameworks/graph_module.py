"""Lets a `Model` recognise a graph of TensorFlow 1, which `tf1` presents as a module."""

from torch import nn


class GraphModule(nn.Module):
    """A subclass computes what a part of such a graph does."""
