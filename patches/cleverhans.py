"""CleverHans returns its last iterate, as one tensor."""

from ._tensors import write_back

__all__ = ["write_back"]
