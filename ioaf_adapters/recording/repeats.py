"""Tells from its queries whether an unknown attack averages several gradients at each step.

On a random model, an attack that averages enough gradients is not at fault for the model's noise
(I2). Such an attack queries the same points several times in a row, and the recorder counts that.
"""

import torch
from torch import Tensor


class Repeats:
    """`count` is the number of gradients at the second iterate, once a third has come.

    A hand-written attack is recognised only after its first step, so we may miss some at the first.
    """

    def __init__(self) -> None:
        self.count = 1
        self._gradients_by_iterate: list[int] = []
        self._latest_points: Tensor | None = None

    def observe(self, points: Tensor) -> None:
        """Take the points of one gradient query."""
        counts = self._gradients_by_iterate
        if len(counts) > 2:
            return
        if self._latest_points is None or not torch.equal(points, self._latest_points):
            counts.append(0)
            self._latest_points = points.detach().clone()
        counts[-1] += 1
        if len(counts) > 2:
            self.count = counts[1]
            self._latest_points = None
