"""Tells from its queries whether an unknown attack averages several gradients at each step."""

import torch
from torch import Tensor


class Repeats:
    """`count` is the number of gradients at the second iterate, once a third has come.

    A hand-written attack is recognised only after its first step, so we may miss some at the first.
    """

    def __init__(self) -> None:
        self.count = 1
        self._counts: list[int] = []
        self._latest: Tensor | None = None

    def observe(self, points: Tensor) -> None:
        if len(self._counts) > 2:
            return
        if self._latest is None or not torch.equal(points, self._latest):
            self._counts.append(0)
            self._latest = points.detach().clone()
        self._counts[-1] += 1
        if len(self._counts) > 2:
            self.count, self._latest = self._counts[1], None
