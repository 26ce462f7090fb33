"""Our attack that needs no gradient, for models whose gradient is missing or misleading.

Each query tries a random change to the present point, and keeps it unless the loss rises. As in
Andriushchenko et al.'s Square attack, the change is confined to a window that shrinks over the run.
Under Linf the window's features jump to a random corner of the ball, and under L2 and L1 they take
a step of random signs. Under L0 there is no window: some changed features give way to others, as in
Croce et al.'s Sparse-RS (2022).
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core import CPU, LossFunction, Threat, flat, per_row, precise
from ..core.image_layout import has_channels_last, in_layout_of, with_channels_first
from ..core.tensors import largest
from .active_set import ActiveSet
from .problem import Batch
from .surrogate import Surrogate

_SHRINKAGE = 200  # The window's area shrinks by this factor over a run, and Square's by 512.
_FIRST_STEP = 0.5  # Under L2 and L1, the first step is this share of eps.


@dataclass
class RandomSearch:
    """An attack that is called with a batch, and returns the best point of each of its samples.

    Attributes:
        surrogate: What is queried in the place of the model.
        loss: What is minimised.
        queries: How many times each sample is queried at most.
        start: The first point of each sample of the whole problem.
        first: The share of the features in the first window.
    """

    surrogate: Surrogate
    loss: LossFunction
    queries: int
    start: Tensor
    first: float

    def __call__(self, batch: Batch) -> Tensor:
        return self.best_from(batch, self.start[batch.rows])

    def best_from(self, batch: Batch, start: Tensor) -> Tensor:
        """Search from a point for each row of the batch, and return the best on each path."""
        with ActiveSet(batch, self.surrogate).kept_if_stopped() as active:
            self._search(active, start.to(batch.threat.clean))
        return active.best.points

    def _search(self, active: ActiveSet, points: Tensor) -> None:
        lowest_loss = torch.full((len(points),), math.inf, device=points.device)
        for number in range(self.queries):
            done = number / self.queries
            trial = points if number == 0 else self._trial(active.batch.threat, points, done)
            scores, output = active.surrogate(trial.clone())
            loss = self.loss(scores, active.batch.goal).float()
            # A tie moves too, or a flat stretch could never be left.
            points = trial.where(per_row(loss <= lowest_loss, trial), points)
            lowest_loss = lowest_loss.fmin(loss)
            # For a random model the active set keeps the latest points, so it gets no failed trial.
            candidates = points if self.surrogate.problem.random else trial
            kept = active.observe(candidates, output, is_last=number == self.queries - 1)
            if active.is_spent or not len(active.rows):
                return
            if kept is not None:
                points = points[kept]
                lowest_loss = lowest_loss[kept]

    def _changed_share(self, done: float) -> float:
        """Return the share of the features that a trial changes, after this share of the run."""
        return self.first * _SHRINKAGE ** -math.sqrt(done)

    def _trial(self, threat: Threat, points: Tensor, done: float) -> Tensor:
        """Return the points with one random change each."""
        if threat.p == 0:
            return self._with_swapped_features(threat, points, done)
        window, signs = self._window(with_channels_first(points), done)
        if has_channels_last(points.shape):
            window = (window[0], *window[2:], window[1])
            signs = in_layout_of(points, signs)
        if threat.p == math.inf:
            trial = points.clone()
            trial[window] = threat.confine(threat.clean + signs * threat.radius)[window]
            return trial
        direction = torch.zeros_like(precise(points))
        direction[window] = signs.to(direction).expand_as(direction)[window]
        length = _FIRST_STEP * (1 - done) * threat.radius
        return threat.project(points + length * threat.unit(direction))

    def _with_swapped_features(self, threat: Threat, points: Tensor, done: float) -> Tensor:
        count = max(1, round(self._changed_share(done) * threat.largest_eps))
        corner = threat.confine(threat.clean + threat.radius * threat.random_direction().sign())
        is_changed = points != threat.clean
        is_free = ~is_changed & (corner != threat.clean)
        luck = torch.rand_like(precise(points))
        luckiest = largest(flat(luck * is_free), count, most=count)
        is_new = luckiest.view_as(luck) & is_free
        # The budget goes to the new features, then to those already changed, and then to any other
        # free ones. Luck, which is below 1, orders the features within each group.
        priority = luck * (is_changed | is_free) + is_changed + 2 * is_new
        return points.where(is_changed, corner).where(
            threat.most_valuable_features(priority), threat.clean
        )

    def _window(self, points: Tensor, done: float) -> tuple[tuple[slice, ...], Tensor]:
        """Return the index of a random window, the same for all samples, and random signs.

        An image's window spans all channels, with one sign for each. Other inputs get one sign for
        each feature.
        """
        is_image = points.ndim > 3
        whole_dimensions = 2 if is_image else 1
        sides = points.shape[whole_dimensions:]
        share_of_side = self._changed_share(done) ** (1 / len(sides))
        window = [slice(None)] * whole_dimensions
        for side in sides:
            length = max(1, round(side * share_of_side))
            start = int(torch.randint(side - length + 1, (), device=CPU))
            window.append(slice(start, start + length))
        sign_shape = tuple(points.shape)
        if is_image:
            sign_shape = sign_shape[:whole_dimensions] + (1,) * len(sides)
        signs = torch.randint(2, sign_shape, device=points.device) * 2 - 1
        return tuple(window), signs
