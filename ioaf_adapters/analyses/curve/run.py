"""Conducts one call of `robustness_curve`, from the problem to the evaluation that it reports."""

import math
from dataclasses import replace

from torch import Tensor

from ...attacks import Problem
from ...attacks.minimum_norm import THOROUGH, Nearest, Shortfall, minimise
from ...core import Threat, is_broken, per_row
from ...core.progress import Show
from ...core.time_limit import TimeLimit
from ...reporting import Accuracy, Evaluation, Finding, Report, tell, with_findings
from ...reporting.answer import counted
from ...reporting.data import ROBUSTNESS_CURVE
from ..arguments import examples_of
from ..best_points import examples_in
from ..checks.results import finite_or_none
from ..evaluations import identifying_records, without_indicators
from .result import RobustnessCurve

# The search's first radius is this share of the box's diameter, as 8/255 is under Linf.
_FIRST_GUESS = 0.03
_FIRST_SPARSE_GUESS = 0.005  # Under L1 and L0, few features move.
_REACH_OF_PERTURBATION = 100  # times the inputs' range, for each feature of a manipulation's delta
_FINAL_DRAWS = 192  # These measure a random model's share of successes to about 0.03.

_TOO_LARGE = "so the distances may be too large"
_DOUBT_OF_SHORTFALL = {
    Shortfall.NO_GRADIENT: f"The search found no gradient to follow, {_TOO_LARGE}.",
    Shortfall.INDIRECT_GRADIENT: (
        f"The search followed the gradient of a stand-in for the whole model, {_TOO_LARGE}."
    ),
    Shortfall.OUTDONE: f"A random search came nearer than the model's gradient did, {_TOO_LARGE}.",
    Shortfall.UNFINISHED: (
        f"The search had not converged when it ended, {_TOO_LARGE}. Give it a larger `budget`."
    ),
}
_INTERRUPTED = f"The search was interrupted, {_TOO_LARGE}."
_OUT_OF_TIME = f"The search ran out of time, {_TOO_LARGE}. Give it more `seconds`."
_RANDOM = (
    "The model is random, so a distance is that of a point which succeeds on about two draws in "
    "three. The expected accuracy may be lower than the curve: `repair` measures it at one eps."
)


def run(problem: Problem, budget: int | None, limit: TimeLimit, show: Show) -> RobustnessCurve:
    """Search a problem that has not been entered, and return its curve."""
    problem.threat = _with_first_guess(problem.threat)
    doubts = []
    interrupted = False
    with problem.entered():
        if problem.mixes_rows:
            raise ValueError(
                "this model's scores for a sample depend on the others in its batch, so a sample "
                "has no distance of its own. repair measures such a model at one eps"
            )
        nearest = Nearest(problem)
        final_draws = _FINAL_DRAWS if problem.random else 1
        if budget is not None:
            # The last run's points are verified after the search has ended, and then all again.
            budget = max(
                0, budget - 2 * final_draws - math.ceil(problem.model.queries / len(problem))
            )
        try:
            with limit.enforced():
                shortfall = minimise(nearest, replace(THOROUGH, queries=budget), show)
                if shortfall:
                    doubts.append(_DOUBT_OF_SHORTFALL[shortfall])
        except KeyboardInterrupt:
            interrupted = True
            doubts.append(_INTERRUPTED)
        if limit.was_reached:
            doubts.append(_OUT_OF_TIME)
        distances, robust = _confirmed(nearest, final_draws)
        evaluation = _evaluation(problem, distances, robust, doubts)
    if interrupted:
        tell("the search was interrupted: its curve has what was found so far")
    return RobustnessCurve(
        norm=problem.threat.norm,
        distances=problem.as_given(distances),
        interrupted=interrupted,
        cut_short=limit.was_reached,
        queries=problem.model.queries,
        passes=problem.model.passes,
        report=Report([evaluation]),
        **examples_of(problem, problem.best.points),
    )


def _with_first_guess(threat: Threat) -> Threat:
    """Return the threat model with an eps at which the search can start."""
    inputs = threat
    if threat.feed and threat.is_manipulated:
        inputs = Threat(threat.inputs, threat.p, 0, threat.feed.low, threat.feed.high)
        if threat.p:  # The perturbation's box would otherwise follow from an eps.
            reach = _REACH_OF_PERTURBATION * inputs.span
            threat = replace(threat, low=-reach, high=reach)
    share = _FIRST_SPARSE_GUESS if threat.p in (0, 1) else _FIRST_GUESS
    eps = share * threat.corner
    if threat.p:
        eps *= inputs.span
    if not threat.p or threat.integer is not None:
        eps = math.ceil(eps)
    return replace(threat, eps=eps)


def _confirmed(nearest: Nearest, draws: int) -> tuple[Tensor, Tensor]:
    """Make the points the problem's best, and score them afresh in the batches that a user would.

    Return each sample's distance, and the share of passes that it withstands. A point that fails
    here is dropped.
    """
    problem = nearest.problem
    robust = problem.verify(problem.all_rows, nearest.points, draws).robust
    has_failed = ~is_broken(robust) & (nearest.distances > 0)
    clean = problem.threat.clean
    problem.best.points.copy_(clean.where(per_row(has_failed, clean), nearest.points))
    distances = nearest.distances.masked_fill(has_failed, math.inf)
    is_clean = has_failed | (distances == 0)
    return distances, (1 - problem.wrong).where(is_clean, robust)


def _evaluation(
    problem: Problem, distances: Tensor, robust: Tensor, doubts: list[str]
) -> Evaluation:
    """Return the curve's evaluation. With any doubts, its verdict is "not_checked"."""
    unbroken = int(distances.isinf().sum())
    if problem.random:
        doubts = [*doubts, _RANDOM]
    if unbroken and not doubts:
        samples = counted(unbroken, "sample")
        doubts = [f"No adversarial example was found for {samples}, but one may exist."]
    records = identifying_records(problem) | {
        "clean": problem.correct.tolist(),
        "reported": robust.tolist(),
        "best_point": robust.tolist(),
        "distance": finite_or_none(distances),
    }
    evaluation = without_indicators(problem, ROBUSTNESS_CURVE, None, accuracy=Accuracy.of(records))
    evaluation = replace(evaluation, examples=examples_in(problem, robust))
    findings = [Finding("not-measured", doubt, "not_checked") for doubt in doubts]
    return with_findings(
        evaluation,
        [*evaluation.findings, *findings],
        records=records,
        eps=None,
        minimum_norm=True,
        bounds=problem.threat.plain_bounds,
        settings={"seed": problem.seed},
        queries=problem.model.queries,
        passes=problem.model.passes,
    )
