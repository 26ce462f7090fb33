"""The table of moves: every strong attack of ours, each written down once.

A move says what to minimise, where to start, and how to step. It says nothing of how long to run or
on which samples. That is for the schedules that use it: the counter-attack's, repair's, the minimum
distances' and the search's first trials.

The settings were tuned with benchmarks/repair.py and benchmarks/verdicts.py.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from ..core import CPU, LossFunction, losses
from ..core.goals.segmentation import Column
from ..core.image_layout import in_layout_of, with_channels_first
from .descent import Descent
from .problem import Batch, Problem
from .random_search import RandomSearch
from .soft_relu import FIRM, SOFT
from .surrogates import Landscape

_REDRAWN_SHARE = 0.3  # of the features
_PATCHES_PER_SIDE = 5  # of an image


class Start(Enum):
    """Where a descent begins."""

    RANDOM = auto()
    CLEAN = auto()
    BEST = auto()  # the sample's best point so far
    REDRAWN = auto()  # that point, with some patches drawn anew
    RIVAL_SAMPLE = auto()  # another sample, of the class that the descent aims at


@dataclass(frozen=True)
class DescentMove:
    """A gradient descent. The fields from `first_step` on are explained in `Descent`.

    If `is_aimed`, the schedule should give each sample a rival class to aim at. If
    `uses_temperature`, the loss is given the landscape's temperature.
    """

    loss: Callable[..., Tensor]
    start: Start = Start.RANDOM
    is_aimed: bool = False
    uses_temperature: bool = False
    first_step: float = 2.0
    softness: float = 0.0
    noise: float = 0.0
    reach: float = 0.0
    by_sign: bool = True
    one_draw: bool = False
    estimates: int = 0

    def attack(
        self,
        landscape: Landscape,
        steps: int,
        *,
        draws: int = 1,
        rivals: Tensor | None = None,
        best_points: Tensor | None = None,
    ) -> Descent:
        """Return the move as an attack of so many steps, each of which averages `draws` gradients.

        `rivals` and `best_points` have a row for each sample of the problem. The best points are
        the problem's, unless the caller keeps its own.
        """
        problem = landscape.surrogate.problem
        loss: LossFunction = self.loss
        if self.uses_temperature:
            loss = partial(self.loss, temperature=landscape.temperature)
        return Descent(
            landscape.surrogate,
            loss,
            steps,
            draws=draws,
            noise=self.noise,
            estimates=self.estimates,
            first=self.first_step,
            softness=self.softness if landscape.softens else 0.0,
            reach=self.reach,
            by_sign=self.by_sign,
            one_draw=self.one_draw,
            start=self._start(problem, best_points),
            rivals=rivals,
        )

    def _start(
        self, problem: Problem, best_points: Tensor | None
    ) -> Tensor | Callable[[Batch], Tensor] | None:
        if self.start is Start.BEST:
            return problem.best.points if best_points is None else best_points
        if self.start is Start.CLEAN:
            return _clean_inputs
        if self.start is Start.REDRAWN:
            return partial(_partly_redrawn, problem)
        if self.start is Start.RIVAL_SAMPLE:
            return partial(_sample_of_rival_class, problem)
        return None


@dataclass(frozen=True)
class SearchMove:
    """A random search from the best points, whose first `window` has this share of the features."""

    window: float
    loss: LossFunction = losses.logit_margin

    def attack(
        self, landscape: Landscape, queries: int, *, best_points: Tensor | None = None
    ) -> RandomSearch:
        """Return the move as an attack with so many queries for each sample."""
        surrogate = landscape.surrogate
        if best_points is None:
            best_points = surrogate.problem.best.points
        return RandomSearch(surrogate, self.loss, queries, best_points, self.window)


def _by_pixel(column: Column) -> LossFunction:
    return partial(losses.by_pixel, column=column)


# From a random point, away from the label. The log-odds are a cross-entropy that cannot saturate.
ODDS = DescentMove(losses.log_odds, uses_temperature=True)
SOFT_ODDS = replace(ODDS, softness=SOFT)

# The gradient is averaged over noise at the input, which smooths out a model's jumps.
SMOOTHED = replace(ODDS, noise=0.5)
SMOOTHED_DRAWS = 4

# From a random point, towards one rival class.
RIVAL = DescentMove(losses.logit_lead, is_aimed=True)
FIRM_RIVAL = replace(RIVAL, softness=FIRM)
MEDIUM_RIVAL = replace(RIVAL, softness=0.5)
SOFT_RIVAL = replace(RIVAL, softness=SOFT)

# A model that picks among a few networks is attacked on one. Their mean gradient may fool none.
ON_ONE_DRAW = replace(FIRM_RIVAL, one_draw=True)

# From the best points, with long steps that can leave a local minimum.
CONTINUE = DescentMove(losses.logit_margin, Start.BEST, first_step=1)
SOFT_CONTINUE = replace(CONTINUE, softness=SOFT)
CONTINUE_ODDS = replace(ODDS, start=Start.BEST)
SCREENING = replace(CONTINUE_ODDS, softness=SOFT)

# From the best points, with short steps. On a random model, the chance of failure puts the weight
# on the draws that are near the decision boundary.
POLISH = replace(CONTINUE, first_step=0.5)
POLISH_ODDS = replace(POLISH, loss=losses.log_odds, uses_temperature=True)
POLISH_CHANCE = replace(POLISH_ODDS, loss=losses.chance_of_failure)
POLISH_RIVAL = replace(RIVAL, start=Start.BEST, first_step=1, softness=0.05)

# Where rows depend on their batch, this loss lets hopeless and broken samples serve the close ones.
# A sharper count leaves more of them to serve fewer.
JOINT_CHANCE = replace(POLISH_CHANCE, first_step=1.0)
SHARP_CHANCE = replace(POLISH, loss=partial(losses.chance_of_failure, temperature=0.5))
SHARPEST_CHANCE = replace(
    POLISH, loss=partial(losses.chance_of_failure, temperature=0.25), first_step=0.25
)

# Steps by the gradient's sign stall on a ridge, where a goal needs several things at once.
ALONG_RIDGES = replace(POLISH, by_sign=False)

# A gate may look for noise. These steps move each feature only as far as its gradient asks.
GENTLE = replace(ODDS, start=Start.CLEAN, first_step=0.3, by_sign=False)
GENTLE_RIVAL = replace(GENTLE, loss=losses.logit_lead, is_aimed=True, uses_temperature=False)

# Restarts that reach other basins than a random point does.
REDRAWN = DescentMove(losses.logit_margin, Start.REDRAWN, softness=SOFT)
FROM_AFAR = replace(FIRM_RIVAL, start=Start.RIVAL_SAMPLE, reach=1)

# For a search whose ball shrinks (`minimum_norm/`). It keeps the radius near the decision boundary,
# where the margin's own gradient is the right one, and the steps of 2 eps would overshoot.
OUTWARDS = DescentMove(losses.logit_margin, Start.CLEAN, first_step=1, softness=0.5)
# Soft ReLUs mislead where the nearest success is so close that few units switch on the way.
EXACT_OUTWARDS = replace(OUTWARDS, softness=0.0)
OUTWARDS_TO_RIVAL = replace(MEDIUM_RIVAL, start=Start.CLEAN, first_step=1)
# Along a ridge the points zigzag, and only very short steps keep them all successes.
FINE_RIDGES = replace(ALONG_RIDGES, first_step=0.03)

# In a ball that covers the whole box, long steps would leap over every success.
UNBOUNDED = replace(SOFT_ODDS, first_step=0.1)

# On a segmentation. The first loss pulls on the pixels that are still right, as in SEA (Croce et
# al., 2024). The others count those through a sigmoid, and a narrower one heeds fewer, closer ones.
PIXEL_MASKED = DescentMove(_by_pixel(Column.MASKED_CROSS_ENTROPY), softness=SOFT, reach=1)
PIXEL_RESTART = DescentMove(_by_pixel(Column.WIDE_COUNT), softness=SOFT, reach=1)
PIXEL_WIDE = DescentMove(_by_pixel(Column.WIDE_COUNT), Start.BEST, softness=FIRM)
PIXEL_POLISH = DescentMove(_by_pixel(Column.MEDIUM_COUNT), Start.BEST, first_step=1, softness=FIRM)
PIXEL_FINISH = DescentMove(_by_pixel(Column.NARROW_COUNT), Start.BEST, first_step=0.25)
PIXEL_SEARCH = SearchMove(window=0.02, loss=_by_pixel(Column.MEDIUM_COUNT))

# Without gradients. NES estimates one from pairs of queries.
FINE_SEARCH = SearchMove(window=0.02)
MEDIUM_SEARCH = SearchMove(window=0.1)
COARSE_SEARCH = SearchMove(window=0.3)
QUICK_NES = DescentMove(losses.logit_margin, Start.BEST, estimates=6)
THOROUGH_NES = replace(QUICK_NES, estimates=25, first_step=4.0)


def on_pixels(move: DescentMove, landscape: Landscape, steps: int) -> Descent | RandomSearch:
    """Return a segmentation's move as an attack, or a random search if there is no gradient."""
    if landscape.has_gradients:
        return move.attack(landscape, steps)
    return PIXEL_SEARCH.attack(landscape, steps)


def past_reject(move: DescentMove) -> DescentMove:
    """Return the aimed move with the reject class, if there is one, as one more class to beat."""
    return replace(move, loss=partial(losses.logit_lead, past_reject=True))


def sparse(move: DescentMove) -> DescentMove:
    """Return the move for a shrinking L1 ball, in which it then steps by `soft_thresholded`."""
    return replace(move, by_sign=False, first_step=min(2, 4 * move.first_step))


def unaimed(move: DescentMove) -> DescentMove:
    """Return the aimed move for a goal without rivals: it descends the goal's own margin."""
    return replace(move, loss=losses.logit_margin, is_aimed=False)


def _clean_inputs(batch: Batch) -> Tensor:
    return batch.threat.clean


def _partly_redrawn(problem: Problem, batch: Batch) -> Tensor:
    """Under Linf, the redrawn features go to a random corner, and otherwise to the input."""
    threat = batch.threat
    clean = threat.clean
    chances = torch.rand(clean.shape, device=clean.device)
    if clean.ndim == 4:
        chances = with_channels_first(chances)
        by_patch = chances[:, :1, :_PATCHES_PER_SIDE, :_PATCHES_PER_SIDE]
        chances = in_layout_of(clean, functional.interpolate(by_patch, chances.shape[2:]))
    to_corner = threat.radius * threat.random_direction().sign()
    if threat.p != math.inf:
        to_corner = torch.zeros_like(to_corner)
    redrawn = clean + to_corner
    best_points = problem.best.points[batch.rows].to(redrawn)
    return redrawn.where(chances < _REDRAWN_SHARE, best_points)


def _sample_of_rival_class(problem: Problem, batch: Batch) -> Tensor:
    """Return a random sample of each row's rival class, or of another class if there is none."""
    shuffled = torch.randperm(len(problem), device=CPU)
    sorted_labels, by_label = problem.goal.classes.cpu()[shuffled].sort(stable=True)
    wanted = batch.goal.classes if batch.goal.rivals is None else batch.goal.rivals
    wanted = wanted.cpu()
    first = torch.searchsorted(sorted_labels, wanted)
    end = torch.searchsorted(sorted_labels, wanted, right=True)
    chosen = first + (torch.rand(len(wanted), device=CPU) * (end - first)).long()
    rows = shuffled[by_label[chosen.clamp(max=len(shuffled) - 1)]]
    return problem.threat.clean[rows]
