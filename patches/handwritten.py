"""A hand-written attack's result: the caller knows where in the return value the points go."""

from ioaf_adapters.adapters.hooks import Invocation
from ioaf_adapters.indicators.defects import Dossier

from ._tensors import write_back

__all__ = ["examine", "write_back"]


def examine(invocation: Invocation, dossier: Dossier) -> None:
    """Nobody's own loop has known defects."""
