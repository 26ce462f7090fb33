"""Gives a gradient to a tensor that comes back from NumPy, PIL or an inner loop.

The tracer keeps a *shadow* of each tensor that depends on the model's input: the same values, with
a gradient. It cannot follow values that leave PyTorch, as they do in a JPEG defence. But what comes
back usually resembles what left. So we compare a new tensor with some *anchors*, which are the
model's input and the latest shadows whose gradient was lost. If it correlates with one of them, it
takes that anchor's gradient, as in BPDA with the identity. It is then *anchored*.
"""

from collections import deque
from collections.abc import Iterator

from torch import Tensor
from torch.nn import functional

from .precision import precise
from .tensors import flat

# A purified input correlates at least so much with the input. This is what noise of three times the
# image's contrast leaves.
_LEAST_CORRELATION = 0.3
_CLEAR_LEAD = 0.01  # An earlier anchor must correlate better than a later one by this much.
_REMEMBERED_SHADOWS = 4


class Anchors:
    """Holds the anchors of one pass through the model."""

    def __init__(self, inputs: Tensor) -> None:
        self._inputs = inputs
        self._lost = deque[Tensor](maxlen=_REMEMBERED_SHADOWS)

    def __bool__(self) -> bool:
        """Return whether anything has left the graph, and so could come back."""
        return bool(self._lost)

    def add(self, shadow: Tensor) -> None:
        """Make an anchor of a shadow whose gradient was lost."""
        if not any(shadow is known for known in self._lost):
            self._lost.append(shadow)

    def to(self, values: Tensor) -> Tensor | None:
        """Return the anchor that is most like these values, at their scale, or None if none is."""
        best = None
        to_beat = _LEAST_CORRELATION
        for anchor in self._anchors_in_shape_of(values):
            centred_anchor = _centred(anchor.to(values.device))
            centred_values = _centred(values)
            lengths = centred_anchor.norm() * centred_values.norm()
            correlation = float((centred_anchor * centred_values).sum() / lengths)
            if correlation > to_beat:
                scale = centred_values.norm() / centred_anchor.norm()
                best = anchor.to(values.device) * scale
                to_beat = correlation + _CLEAR_LEAD
        return best

    def _anchors_in_shape_of(self, values: Tensor) -> Iterator[Tensor]:
        """Yield each anchor that can be reshaped or resized to fit, the latest first."""
        inputs = self._inputs
        shape = values.shape
        if shape[1:] == inputs.shape[1:] and len(values) != len(inputs):
            # The defence works on one sample, or on many copies. Each row gets its closest input.
            input_rows = functional.normalize(_centred(inputs))
            similarity = _centred(values).to(input_rows) @ input_rows.T
            yield inputs[similarity.argmax(1)]
            return
        if len(values) < len(inputs):
            return
        for anchor in (*reversed(self._lost), inputs):
            if anchor.is_complex() or anchor.ndim < 2 or len(anchor) != len(values):
                continue
            if anchor.numel() == values.numel():
                yield anchor.reshape(shape)
            elif anchor.ndim == values.ndim == 4 and shape[1] % anchor.shape[1] == 0:
                resized = functional.interpolate(anchor, shape[2:])
                yield resized.repeat_interleave(shape[1] // anchor.shape[1], 1)


def _centred(values: Tensor) -> Tensor:
    rows = flat(precise(values.detach()))
    return rows - rows.mean(1, keepdim=True)
