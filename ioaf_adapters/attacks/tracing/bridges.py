"""Joins a tensor that comes back from NumPy, PIL or an inner loop to the one that it resembles."""

from collections import deque
from collections.abc import Iterator

from torch import Tensor
from torch.nn import functional

from ...core import flat, precise

# Between a purified input and the input. Noise of three times the image's contrast leaves 0.3.
_LEAST_CORRELATION = 0.3
_CLEARLY = 0.01  # by which an earlier anchor must beat a later one
_LOOSE_ENDS = 4  # that are remembered


class Bridges:
    """Its anchors are the model's input, and the latest shadows whose gradient was lost."""

    def __init__(self, inputs: Tensor) -> None:
        self._inputs, self._loose = inputs, deque[Tensor](maxlen=_LOOSE_ENDS)

    def __bool__(self) -> bool:
        """Whether anything has left the graph, and so could come back."""
        return bool(self._loose)

    def add(self, shadow: Tensor) -> None:
        if not any(shadow is each for each in self._loose):
            self._loose.append(shadow)

    def to(self, values: Tensor) -> Tensor | None:
        """The anchor that is most like these values, at their scale, if any is like them."""
        found, highest = None, _LEAST_CORRELATION
        for anchor in self._in_shape_of(values):
            ours, theirs = _centred(anchor.to(values.device)), _centred(values)
            scale = theirs.norm() / ours.norm()
            correlation = float((ours * theirs).sum() / (ours.norm() * theirs.norm()))
            if correlation > highest:
                found, highest = anchor.to(values.device) * scale, correlation + _CLEARLY
        return found

    def _in_shape_of(self, values: Tensor) -> Iterator[Tensor]:
        inputs, shape = self._inputs, values.shape
        if shape[1:] == inputs.shape[1:] and len(values) != len(inputs):  # one row, or many copies
            rows = functional.normalize(_centred(inputs))
            yield inputs[(_centred(values).to(rows) @ rows.T).argmax(1)]
            return
        for anchor in (*reversed(self._loose), inputs):
            if anchor.is_complex() or anchor.ndim < 2 or not len(anchor) == shape[0] >= len(inputs):
                continue
            if anchor.numel() == values.numel():
                yield anchor.reshape(shape)
            elif anchor.ndim == values.ndim == 4 and not shape[1] % anchor.shape[1]:
                resized = functional.interpolate(anchor, shape[2:])
                yield resized.repeat_interleave(shape[1] // anchor.shape[1], 1)


def _centred(values: Tensor) -> Tensor:
    rows = flat(precise(values.detach()))
    return rows - rows.mean(1, keepdim=True)
