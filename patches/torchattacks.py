"""Torchattacks returns one tensor. We change it in `forward`, before it is normalised again."""

from ._tensors import write_back

__all__ = ["write_back"]
