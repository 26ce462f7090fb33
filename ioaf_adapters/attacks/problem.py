"""Holds a model, its samples and their threat model, with the best verified point of each sample.

Every attack of ours works on a `Problem`. It hands out batches, has `Judge` verify the points that
come back on the untouched model, and keeps the better ones.
"""

import math
import operator
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..core import (
    CPU,
    BestPoints,
    Goal,
    Judge,
    Model,
    Segmentation,
    Threat,
    beside,
    is_worth_attacking,
    isolated,
    row_numbers,
    unwatched,
)
from ..core.draws import Draw, DrawPlan, Passes, draws_for_scoring, is_ever_random, until_known
from ..core.mixed_rows import mixes_rows
from ..core.model_state import BatchNorm, state_of
from ..core.time_limit import OutOfTime, unlimited
from ..reporting import Thresholds, warn
from .reach import as_attacked
from .whole_batches import keep_better_batches

T = TypeVar("T")

LEAST_ROWS = 8  # A pass over fewer rows takes no less time.


@dataclass(frozen=True)
class Batch:
    """Some `rows` of a problem, on the model's device. A row may come more than once."""

    rows: Tensor
    threat: Threat
    goal: Goal

    def select(self, kept: Tensor) -> "Batch":
        """Return the batch of the rows at these positions."""
        return Batch(self.rows[kept.cpu()], self.threat.select(kept), self.goal.select(kept))

    def aimed_at(self, rivals: Tensor | None) -> "Batch":
        """Return the batch with rivals to aim at, given a class for each row of the problem."""
        return self.towards(None if rivals is None else rivals[self.rows])

    def towards(self, rivals: Tensor | None) -> "Batch":
        """Return the batch with rivals to aim at, given a class for each row of the batch."""
        if rivals is not None:
            rivals = rivals.to(self.goal.labels.device)
        return replace(self, goal=replace(self.goal, rivals=rivals))


Attack = Callable[[Batch], Tensor]
"""An attack returns one point for each row of the batch."""


class Problem:
    """What our attacks work on. It has to be `entered` before it is attacked.

    `best.robust`, `correct` and `wrong` have shape (n,). Each value is 1 or 0 or, on a `random`
    model, a share of its draws. The last two describe the clean inputs, and a rejected input is
    neither correct nor wrong. On a random model, `variances` has the variance of the sum of
    `correct` under "clean", and that of the latest `verified` under "repaired".

    Our attacks hand in what they have once the model's count of queries reaches `last_query`, or
    `time.monotonic()` passes the `deadline`. A trial of a surrogate may take `trial_seconds` for
    each sample.
    """

    def __init__(self, model: Model, threat: Threat, goal: Goal, seed: int) -> None:
        self.model = model
        self.threat = threat
        self.goal = goal
        self.seed = seed
        model.readout.tags = goal.has_tags
        self.state = state_of(model.source)
        self.users_attack: object = None  # one that will run on this problem, and is isolated too
        # This turns a tensor into the kind of array that the user works with.
        self.as_given: Callable[[Tensor], Any] = lambda values: values
        self.all_rows = row_numbers(len(threat.clean))
        self.best = BestPoints.none(threat.clean)
        self.random = False
        self.mixes_rows = False  # A row's scores depend on its batch: see `whole_batches.py`.
        self.shares_draws = False  # The rows of a random model's batch do not vary independently.
        self.variances: dict[str, float] = {}
        self.correct = torch.empty(0, device=CPU)
        self.wrong = torch.empty(0, device=CPU)
        self.last_query = math.inf
        self.deadline = math.inf
        self.trial_seconds = math.inf

    def __len__(self) -> int:
        return len(self.all_rows)

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Score the clean inputs, and open the block in which all our queries are made.

        They leave no trace on the user's model or random streams.
        """
        if self.state.mixes_rows():
            warn("BatchNorm is in training mode; it is attacked in eval mode, as it is deployed")
        manipulation = self.threat.feed.manipulation if self.threat.feed else None
        readout = self.model.readout
        margin = getattr(readout.criterion, "function", None)
        companions = [readout.detector, margin, manipulation, self.users_attack]
        isolation = isolated(self.state, self.seed * 1000 + 1, insist=True, companions=companions)
        with isolation as block, unwatched(), Model.without_gradients():
            for module in filter(block.shields, self.state.modules):
                if isinstance(module, BatchNorm):
                    module.training = False
            self._score_clean_inputs()
            yield

    def _score_clean_inputs(self) -> None:
        self.threat = as_attacked(self.model, self.threat)
        clean = self.threat.clean
        model = self.model.under(self.threat)
        scores = model.first_scores(clean)
        self.classes = Goal.class_count(scores)
        self.goal.check_labels(scores, model.readout)
        if model.readout.criterion and self.threat.references:
            model.readout.criterion.check(self.threat.references)
        unscored = int(self.goal.rank(scores).isinf().sum())
        if unscored:
            raise ValueError(f"the model gives NaN or infinity for {unscored} of the inputs")
        self.random = is_ever_random(model, clean, may_reject=self.goal.reject is not None)
        if not self.random:
            model.measure_noise(clean, scores)
        self.mixes_rows = mixes_rows(self.model, self.threat)
        if not self.mixes_rows:
            self.model.keep_to_few_sizes(len(self))
        self.best = self.verify(self.all_rows, clean.clone())
        self.wrong = 1 - self.best.robust
        if not self.random:
            self.correct = self.share_of_passes(self.goal.is_correct, self.all_rows, clean)
            return
        draw = self.make_judge().draw_of(clean, test=self.goal.is_correct)
        passes = self._until_known(draw, clean, Thresholds())
        self.correct = beside(passes.shares, self.wrong)
        self.shares_draws = passes.is_shared
        self.variances["clean"] = passes.variance

    def _until_known(self, draw: Draw, points: Tensor, thresholds: Thresholds) -> Passes:
        with draws_for_scoring(points):
            (passes,) = until_known([draw], DrawPlan.for_samples(len(self), thresholds))
        return passes

    @cached_property
    def classes(self) -> int:
        """The number of the model's outputs."""
        rows = self.all_rows[:2]
        return Goal.class_count(self.make_judge().scores(self.threat.clean[rows], rows))

    @property
    def is_plain(self) -> bool:
        """Whether this is the task that libraries' attacks are made for: one label, one Lp ball."""
        threat = self.threat
        is_ball = threat.p > 0 and threat.mask is None and not isinstance(threat.eps, Tensor)
        return is_ball and threat.is_direct and not self.goal.targeted and self.goal.has_one_label

    @property
    def draws(self) -> int:
        """The number of passes on which a point is verified."""
        return Judge.draws_for(is_random=self.random)

    @property
    def accuracies(self) -> Tensor:
        """Each best point's share of the accuracy: its pixel accuracy, or else `best.robust`."""
        if self.goal.is_by_pixel:
            return self.best.rank.clamp(0, 1)
        return self.best.robust

    @cached_property
    def weights(self) -> Tensor:
        """How much each sample counts, on the CPU. In a segmentation it counts by its pixels."""
        criterion = self.model.readout.criterion
        if isinstance(criterion, Segmentation) and self.threat.references:
            return criterion.counted_pixels(self.threat.references).cpu()
        return torch.ones_like(self.all_rows)

    def accuracy_of(self, shares: Tensor) -> float:
        """Return the accuracy of all the samples, given that of each."""
        weights = self.weights.tolist()
        return math.fsum(map(operator.mul, shares.tolist(), weights)) / sum(weights)

    @property
    def unbroken(self) -> Tensor:
        """The rows that are still worth attacking, on the CPU."""
        return is_worth_attacking(self.best.robust).nonzero()[:, 0].cpu()

    @contextmanager
    def time_limit(self, seconds_per_sample: float, samples: int) -> Iterator[None]:
        """Set the `deadline` for one attack on so many samples."""
        self.deadline = time.monotonic() + seconds_per_sample * max(LEAST_ROWS, samples)
        try:
            yield
        finally:
            self.deadline = math.inf

    def spent(self) -> str | None:
        """Return why our attacks have to hand in what they have, or None if they may go on."""
        if self.model.queries >= self.last_query:
            return "out of queries"
        if time.monotonic() > self.deadline:
            return "out of time"
        return None

    def closest(self, count: int) -> Tensor:
        """Return at most `count` unbroken rows, those closest to breaking first."""
        rows = self.unbroken
        return rows[self.best.rank[rows].argsort().cpu()[:count]]

    def make_judge(self) -> Judge:
        """Return the judge of this problem's points. Entering the problem changes what it needs."""
        return Judge(self.model, self.threat, self.goal, self.draws)

    def model_of(self, rows: Tensor) -> Model:
        """Return the model as it takes one point for each of these rows."""
        return self.make_judge().model_for(rows)

    def clean_scores(self) -> Tensor:
        return self.make_judge().scores(self.threat.clean)

    def share_of_passes(
        self, test: Callable[[Tensor], Tensor], rows: Tensor, points: Tensor
    ) -> Tensor:
        """Return how often `test(scores)` holds for each point, with shape (rows,)."""
        return self.make_judge().share_of_passes(test, points, rows)

    def verify(self, rows: Tensor, points: Tensor, draws: int | None = None) -> BestPoints:
        """Return the points, one for each of these rows, as the untouched model scores them."""
        return self.make_judge().verify(points, rows, draws)

    def verify_feasible(self, rows: Tensor, points: Tensor, draws: int | None = None) -> BestPoints:
        """Verify an attack's points, after replacing each infeasible one by its clean input."""
        return self.make_judge().verify_feasible(points, rows, draws)

    def keep(self, rows: Tensor, candidates: BestPoints, *, careful: bool = False) -> float:
        """Keep the verified points that beat the best ones, and return how many more break."""
        if self.mixes_rows:
            return keep_better_batches(self.make_judge(), self.best, candidates, rows)
        return self.make_judge().keep_better(self.best, candidates, rows, careful=careful)

    @contextmanager
    def keeping_if_stopped(self, rows: Tensor, points: Callable[[], Tensor]) -> Iterator[None]:
        """Open a block for an attack on these rows. If it is stopped, keep its `points()`."""
        try:
            yield
        except (KeyboardInterrupt, OutOfTime):
            with unlimited():
                self.keep(rows, self.verify_feasible(rows, points()))
            raise

    def verified(self, most_draws: int = Thresholds.most_draws) -> Tensor:
        """Return `best.robust` on fresh passes, in the batches that a user would make.

        A random model gets up to `most_draws` passes, until the accuracy is known to about a point.
        """
        points = self.best.points
        if not self.random:
            return self.verify(self.all_rows, points).robust
        draw = self.make_judge().draw_of(points)
        passes = self._until_known(draw, points, Thresholds(most_draws=most_draws))
        self.variances["repaired"] = passes.variance
        return beside(passes.shares, self.best.rank)

    def batch(self, rows: Tensor) -> Batch:
        """Return these rows on the model's device."""
        device = self.model.device
        return Batch(rows, self.threat.select(rows, device), self.goal.select(rows, device))

    def in_batches(self, work: Callable[[Batch], T], rows: Tensor) -> list[T]:
        """Call `work` on each batch of these rows. One that runs out of memory is halved."""
        return self.model.in_batches(lambda part: work(self.batch(rows[part])), len(rows))

    def on_one_batch(self, work: Callable[[Batch], T], rows: Tensor) -> T:
        """Call `work` once, on as many of these rows as fit in a batch."""
        return self.model.on_one_batch(lambda size: work(self.batch(rows[:size])), len(rows))

    def attempt(self, attack: Attack, rows: Tensor) -> BestPoints:
        """Return the attack's verified points on these rows, and keep none of them."""
        clean = self.threat.select(rows).clean
        if not len(rows):
            return BestPoints.none(clean)
        parts = self.in_batches(lambda batch: attack(batch).detach().to(clean), rows)
        return self.verify_feasible(rows, torch.cat(parts))

    def attack(self, attack: Attack, rows: Tensor | None = None) -> float:
        """Attack these rows or the unbroken ones, and return how many more samples broke."""

        def attack_batch(batch: Batch) -> float:
            return self.keep(batch.rows, self.verify_feasible(batch.rows, attack(batch)))

        if rows is None:
            rows = self.unbroken
        return sum(self.in_batches(attack_batch, rows))

    def part(self, rows: Tensor) -> "Problem":
        """Return some of the samples, as a problem that is still to be entered."""
        part = Problem(self.model, self.threat.select(rows), self.goal.select(rows), self.seed)
        part.as_given = self.as_given
        return part

    def fork(self, rows: Tensor | None = None, threat: Threat | None = None) -> "Problem":
        """Return this entered problem as it was before any attack.

        It has only these `rows` if they are given. `threat` is another ball around all samples.
        """
        if rows is None:
            rows = self.all_rows
        fork = self.part(rows)
        if threat is not None:
            fork.threat = threat.select(rows)
        fork.random = self.random
        fork.mixes_rows = self.mixes_rows
        fork.shares_draws = self.shares_draws
        fork.correct = self.correct[rows]
        fork.classes = self.classes
        fork.best = fork.verify(fork.all_rows, fork.threat.clean.clone())
        fork.wrong = 1 - fork.best.robust
        return fork


def accuracy_of(robust: Tensor) -> float:
    """Return the mean of each sample's robustness, summed without rounding errors."""
    return math.fsum(robust.tolist()) / len(robust)
