"""Finds what keeps a user's `margin` from guiding our checks: it may have no gradient.

Our probes of the model's gradient go through the margin. If that has no gradient itself, they would
blame the model, so they are left unmeasured. Our attacks bridge the cut as they do one in a model.
"""

from ..core import Model, StatedMargin
from ..reporting import Finding
from ..reporting.data import MARGIN_WITHOUT_GRADIENT

GAP = "the margin has no gradient, so we cannot test the model's"

_MESSAGE = (
    "The margin `{}` has no gradient with respect to the model's output. We attack it as any cut "
    "graph, by a smooth stand-in or without gradients, which is slower and may miss more. If you "
    "can, write it in PyTorch's operations, with no detach, NumPy, argmax, rounding or comparison."
)


def lacks_gradient(model: Model) -> bool:
    """Return whether the model has been scored by a margin that has no gradient."""
    criterion = model.readout.criterion
    return isinstance(criterion, StatedMargin) and not criterion.has_gradient


def finding(model: Model) -> Finding | None:
    criterion = model.readout.criterion
    if not isinstance(criterion, StatedMargin) or criterion.has_gradient:
        return None
    return Finding(MARGIN_WITHOUT_GRADIENT, _MESSAGE.format(criterion.name))
