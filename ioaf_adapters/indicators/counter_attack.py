"""A short, strong attack on some of an evaluation's survivors, whose successes are proof."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..attacks import Change, Problem, Surrogate
from ..attacks.landscape import TRIAL_QUERIES, Landscape, plain_landscape, survey
from ..attacks.race import queries_per_row, race
from ..core import BestPoints, Model, Threat, flat, is_safe_success, per_row
from ..recording.recording import Recording
from ..reporting import Thresholds
from ..reporting.overstatement import CLEAR_GAIN
from .budget import Budget
from .rule import Evidence
from .setup import with_evident_box

# Nothing tells which batch is the last, so the budget is released as survivors come: half of it
# by this many, and never all.
_HALF_SPENT_AT = 25
# Only this share of it goes to calls with no success of ours and no near miss, whose margin is
# below that share of a typical input's.
_UNPROMISING, _NEAR_MISS = 0.6, 0.15
_MOST_PER_SURVIVOR = 150  # rows
_MISSES, _LEAST_MISSES = 1 / 3, 10  # we stop once this share of the survivors has resisted us
_ABOVE_FLOOR = 0.5  # the share that is used of a budget beyond its floor: small batches are slow
_LEAST_INSTALMENT = 0.05  # of what has been spent, for the same reason
_SPREAD = 4  # one in so many attacked samples represents the farther ones
_SURVEYED, _SURVEY_QUERIES = 6, 10  # samples; and rows for each, apart from trials
_MASKED = (
    0.1  # the share of a point's inner features that an unmasked attack may leave as they were
)


@dataclass(frozen=True)
class Countered:
    """Some `rows` of a call, their best `points`, and the share of passes that each survives."""

    rows: Tensor
    points: Tensor
    robust: Tensor


def threat_of(evidence: Evidence) -> Threat | None:
    """What the user's attack was surely allowed, or None if we have no attack for it."""
    recording = evidence.recording
    call, threat = recording.call, replace(with_evident_box(recording.call.threat), minimal=False)
    if call.ambiguity or not threat.p or not 0 < threat.largest_eps < math.inf:
        return None
    return _as_shown(threat, recording) if "box" in call.inferred else threat


def _as_shown(threat: Threat, recording: Recording) -> Threat:
    """A hand-written attack states no box and no mask, so keep to where it went."""
    clean, results = threat.clean, (recording.returned, recording.last, recording.best.points)
    tried = torch.stack([clean, *(each.to(clean) for each in results)]).nan_to_num(0, 0, 0)
    if not threat.boxed:
        others = [dim for dim in range(tried.ndim) if dim != 2 or clean.ndim < 4]  # than channels
        low, high = tried.amin(others, True)[0], tried.amax(others, True)[0]
        threat = replace(threat, low=low.clamp(min=threat.low), high=high.clamp(max=threat.high))
    if threat.p < 2:  # whose steps leave most features as they are
        return threat
    moved = (tried != clean).any(0)
    stuck = per_row(~flat(moved).any(1), clean)
    inner = (threat.inset(clean) == clean) & ~stuck
    is_masked = (inner & ~moved).sum() > _MASKED * inner.sum()
    return replace(threat, mask=moved | (stuck & moved.any(0))) if is_masked else threat


class CounterAttack:
    """One evaluation's. It holds nothing of the model from one call to the next."""

    def __init__(self, budget: Budget) -> None:
        self._budget, self._spent, self._attacked, self._missed = budget, 0, 0, 0
        self._margins: list[float] = []  # of all survivors so far
        self._changes: tuple[Change, ...] | None = None
        self._temperature, self.inset, self.has_gradients = 1.0, False, True

    def run(self, evidence: Evidence, threat: Threat, misleading: bool) -> Iterator[Countered]:
        """On one call. With `misleading` gradients, it tries other ones and a random search."""
        survivors = evidence.outcome.unbroken.nonzero()[:, 0].cpu()
        margins, order = _margins(evidence).cpu()[survivors].sort(stable=True)
        self._margins += margins.tolist()
        survivors, last_query = survivors[order], self._spent + _MOST_PER_SURVIVOR * len(order)
        typical = evidence.outcome.clean_margin.abs().median().cpu()
        is_promising = not (margins > _NEAR_MISS * typical).all()
        draws = Thresholds.fresh_draws if evidence.random else 1
        while True:  # samples that break at once leave queries for further ones
            left = min(last_query - self._spent, self._released(is_promising))
            surveyed = min(_SURVEYED, len(margins)) * (self._changes is None)
            each = queries_per_row(evidence.random, draws, self.has_gradients) + draws
            worthwhile = max(_LEAST_MISSES, int(_MISSES * len(self._margins))) - self._missed
            affordable = (left - _SURVEY_QUERIES * surveyed) // each
            chosen = self._choose(margins, min(worthwhile, affordable))
            if not chosen.any():
                return
            problem = _problem(evidence, threat, rows := survivors[chosen])
            survivors, margins = survivors[~chosen], margins[~chosen]
            start, before = evidence.outcome.fix.points[rows], problem.best.robust.clone()
            try:
                with torch.no_grad():
                    landscape = self._landscape(problem, misleading, left)
                    left -= problem.model.queries + len(rows) * draws
                    attacked = race(landscape, misleading, left, one_lap=len(survivors) > 0)
                    robust = _confirmed(problem, start, before)
            finally:
                self._spent += problem.model.queries
                self._budget.spent += problem.model.queries
            self._attacked += len(attacked)
            self._missed += int((robust == before)[attacked].sum())
            is_promising |= bool((robust < before).any())
            yield Countered(rows[attacked], problem.best.points[attacked], robust[attacked])

    def _released(self, is_promising: bool) -> int:
        budget, seen = self._budget, len(self._margins)
        unused = (1 - _ABOVE_FLOOR) * (budget.limit - budget.thresholds.query_floor)
        whole = (budget.left + self._spent - unused) * (1 if is_promising else _UNPROMISING)
        released = int(whole * seen / (seen + _HALF_SPENT_AT)) - self._spent
        return 0 if released < _LEAST_INSTALMENT * self._spent else released

    def _choose(self, margins: Tensor, count: int) -> Tensor:
        """Flags among a call's sorted margins: the closest, and others at ever wider gaps."""
        chosen = torch.zeros(len(margins), dtype=torch.bool)
        if count < 1 or not len(margins):
            return chosen
        done, seen = self._attacked, self._margins
        spread = (done + count) // _SPREAD - done // _SPREAD
        # A batch with no close miss leaves its rows to a later one.
        seen.sort()
        close = min(count - spread, int((margins <= seen[min(done + count, len(seen)) - 1]).sum()))
        steps = torch.arange(spread := min(spread, len(margins) - close))
        places = (close + 1) * (len(margins) / (close + 1)) ** ((steps + 1) / (spread + 0.5))
        places = (places.long() - 1).maximum(close + steps)
        return chosen.index_fill(0, torch.cat([torch.arange(close), places]), True)

    def _landscape(self, problem: Problem, misleading: bool, allowance: int) -> Landscape:
        if self._changes is not None:
            surrogate = Surrogate(problem, self._changes, self.inset)
            return Landscape(surrogate, self.has_gradients, self._temperature)
        found = plain_landscape(problem, _SURVEYED)
        if misleading or not found.has_gradients:
            trials = 0 if problem.random else min(_SURVEYED, allowance // (2 * TRIAL_QUERIES))
            found = survey(problem, misleading, trials or _SURVEYED, trials > 1)
        self._changes, self.inset = found.surrogate.changes, found.surrogate.inset
        self.has_gradients, self._temperature = found.has_gradients, found.temperature
        return found


def _margins(evidence: Evidence) -> Tensor:
    """How far each sample is from breaking. A minimum-norm attack's failures say nothing of it."""
    outcome = evidence.outcome
    return outcome.clean_margin if evidence.recording.call.threat.minimal else outcome.margin


def _problem(evidence: Evidence, threat: Threat, rows: Tensor) -> Problem:
    """These rows of the call, on the model that decides success, from the call's best points."""
    outcome, judge = evidence.outcome, evidence.target or evidence.recording.call.model
    model = judge.differentiable()
    model = Model(model.forward, model.source, model.device, model.batch_size)  # to count apart
    problem = Problem(model, threat.select(rows), evidence.recording.goal.select(rows), 0)
    points, rank = problem.threat.project(outcome.fix.points[rows]), _margins(evidence)[rows]
    robust = 1 - outcome.broken_at_best[rows]
    problem.best = BestPoints(
        points, rank.nan_to_num(math.inf), outcome.fix.predicted[rows], robust
    )
    problem.random = evidence.random
    return problem


def _confirmed(problem: Problem, start: Tensor, before: Tensor) -> Tensor:
    """`before`, less each gain that holds on passes that played no part in finding it; (rows,)."""
    robust, after = before.clone(), problem.best.robust
    if len(rows := (before - after >= CLEAR_GAIN).nonzero()[:, 0]):
        if problem.random:  # the user's point was chosen for its low margin, so it is drawn again
            gain = problem.verify(rows, start[rows]).robust - after[rows]
        else:
            scores = problem.model.scores(problem.best.points[rows])
            gain = is_safe_success(problem.goal.select(rows).rank(scores), scores).to(robust)
        robust[rows] = (before[rows] - gain * (gain >= CLEAR_GAIN)).clamp(min=0)
    return robust
