"""What an attack's path shows of its threat model, in a few numbers for each sample."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core import BestPoints, closeness, flat, is_safe_success, precise
from .matching import Sighting, is_near

# In steps: the farthest that the next one goes in L2 and in Linf, and the leap of a restart.
_NEXT_STEP, _NEXT_SIZE, _RESTART = 2, 1.5, 3
_BARELY = 0.25  # of a sample's largest margin: its result has only just crossed the boundary
_RETREAT = 0.9  # of its farthest adversarial point


@dataclass(frozen=True)
class Motion:
    """`steps` is the longest run, and `step` its size in Linf, as a share of the farthest move.

    Of the samples that it `broke`, so many `sought` the boundary.
    """

    steps: int = 0
    step: float = 0
    broke: int = 0
    sought: int = 0


class Trail:
    """`latest` has each sample's latest query and `iterate` its latest step, in the model's space.

    A success that lies in the ball is most likely the `closest`. That is not kept where earlier
    calls have shown that the attack queries nothing outside a known ball.
    """

    def __init__(self, clean: Tensor, is_ball_known: bool) -> None:
        self._clean, self.iterate, self._is_ball_known = clean, clean, is_ball_known
        self.latest, self.closest = BestPoints.none(clean), BestPoints.none(clean)
        self.stride = self.step_size = 0.0  # the longest in L2, and a regular one in Linf
        self.last_size = 0.0  # in Linf
        self.steps = self.longest_run = self.total_steps = 0
        self.closest_margin = self._margin = self._farthest = torch.zeros_like(self.latest.rank)
        self._gap: tuple[Sighting, float, float] | None = None  # of the latest sighting

    def _from_iterate(self, seen: Sighting) -> tuple[float, float]:
        known = self._gap and self._gap[0]
        is_known = known and known.query is seen.query and known.samples is seen.samples
        if self._gap is None or not is_known:
            step = precise(seen.points - seen.of_samples(self.iterate))
            low, high = step.aminmax()
            length, size = torch.stack([step.norm(), high.maximum(-low)]).nan_to_num(0).tolist()
            self._gap = seen, length, size
        return self._gap[1:]

    def is_step_away(self, seen: Sighting) -> bool:
        length, size = self._from_iterate(seen)
        return length <= _NEXT_STEP * self.stride and size <= _NEXT_SIZE * self.step_size

    def is_near_iterate(self, result: Tensor) -> bool:
        """Whether its latest step was taken about as far out as its result lies."""
        return is_near(result - self._clean, self.iterate - self._clean) or self.total_steps < 2

    def is_restart(self, seen: Sighting) -> bool:
        return self.steps > 2 and self._from_iterate(seen)[0] > _RESTART * self.stride > 0

    def step(self, seen: Sighting, is_restart: bool) -> None:
        length, size = self._from_iterate(seen)
        self.steps = 0 if is_restart else self.steps
        if self.steps and not length:  # a further gradient at the same point
            return
        if self.steps and self.longest_run < 3:  # the first step may also clip the start
            self.stride, self.step_size = length, size
        elif self.steps > 1:
            self.stride = max(self.stride, length)
        self.last_size = size if self.steps else 0
        self.steps, self.total_steps = self.steps + 1, self.total_steps + 1
        self.longest_run = max(self.longest_run, self.steps)
        self.iterate, self._gap = seen.onto(self.iterate, seen.points), None

    def add(self, seen: Sighting, scored: BestPoints) -> None:
        """Take in any query of the attacked model."""
        if not seen.is_copy:
            self.latest = updated(self.latest, seen, scored)
        if self._is_ball_known:
            return
        change = flat(precise(scored.points - seen.of_samples(self._clean)))
        distance = change.norm(dim=1).nan_to_num(math.inf)
        is_safe = is_safe_success(scored.rank, seen.scores)
        closest = BestPoints(
            scored.points, closeness(distance).where(is_safe, math.inf), scored.predicted
        )
        is_closer = self.closest.offer(closest, seen.samples)
        margin = scored.rank.where(is_closer, seen.of_samples(self.closest_margin))
        self.closest_margin = seen.onto(self.closest_margin, margin)
        margin = seen.of_samples(self._margin).maximum(scored.rank.nan_to_num(0, 0, 0))
        farthest = seen.of_samples(self._farthest).maximum(distance * is_safe)
        self._margin, self._farthest = (
            seen.onto(self._margin, margin),
            seen.onto(self._farthest, farthest),
        )

    def motion(self, result: Tensor, rank: Tensor | None = None) -> Motion:
        """From the attack's result, and its margins if they are known."""
        change = flat(precise(result - self._clean)).nan_to_num(0, 0, 0)
        rank = torch.zeros_like(self._margin) if rank is None else rank
        broken = (rank < 0) & (self._margin > 0)
        seeks = (-rank < _BARELY * self._margin) | (change.norm(dim=1) < _RETREAT * self._farthest)
        extent = float(change.abs().max())
        step = self.step_size / extent if extent else 0
        return Motion(self.longest_run, step, int(broken.sum()), int((broken & seeks).sum()))


def updated(whole: BestPoints, seen: Sighting, scored: BestPoints) -> BestPoints:
    """With these in the place of their samples' points. Neither is changed."""
    parts = ((getattr(whole, it), getattr(scored, it)) for it in ("points", "rank", "predicted"))
    return BestPoints(*(seen.onto(*pair) for pair in parts))
