"""The attack that a repair starts from: plain PGD with cross-entropy, as most evaluations run it.

It is recorded and measured like a watched attack, so its indicators tell the repair what fails.
"""

from functools import partial

from torch import Tensor

from ..attacks import Batch, Problem, pgd
from ..core import Goal, Judge, Loss, losses
from ..evaluation.measure import measure
from ..evaluation.options import Options
from ..evaluation.totals import Totals
from ..recording import Call, Method, Recorder, stepping
from ..reporting import Evaluation, Thresholds
from .evaluations import heading_of

STEPS = 50


def run_baseline(
    problem: Problem,
    name: str,
    rows: Tensor | None = None,
    *,
    steps: int = STEPS,
    pictures: bool = False,
) -> Evaluation:
    """Attack these rows or all, leave the best points in the problem, and return the evaluation.

    The evaluation calls the attack `name`. With `pictures`, it keeps pictures of a few inputs.
    """
    model = problem.model
    loss = _usual_loss(problem.goal)
    methods = (Method(stepping(steps), loss),)
    settings = {"baseline": "PGD", "steps": STEPS, "seed": problem.seed}
    totals = Totals(heading_of(problem, name, loss=loss.name, settings=settings), Thresholds())
    totals.noise = model.noise
    options = Options(counter_attack=False, pictures=pictures)

    def attack(batch: Batch) -> Tensor:
        threat = batch.threat
        measured_model = model.apart()  # The totals count this model's queries.
        call = Call(name, {}, measured_model, threat, batch.goal, methods, takes_one_output=True)
        scorer = Judge(model, threat, batch.goal).scores
        recorder = Recorder(call, scorer, reject=batch.goal.reject)

        def best_so_far() -> Tensor:
            recorder.close()
            return recorder.best.points

        with problem.keeping_if_stopped(batch.rows, best_so_far):
            last_points = pgd(model, batch, steps, observe=partial(recorder.observe, step=True))
            returned = threat.rounded(last_points)
            recorder.visit(returned)
            measured_model.batch_size = model.batch_size  # The attack may have halved it.
            cost_before = totals.budget.ours
            measurement = measure(recorder.finish(returned), totals, problem.state, options)
        totals.count_fixed()
        model.charge(totals.budget.ours - cost_before)
        return measurement.outcome.fix.points

    if rows is None:
        rows = problem.all_rows
    problem.attack(attack, rows)
    return totals.evaluation()


def _usual_loss(goal: Goal) -> Loss:
    """Return the description of `losses.cross_entropy` under this goal."""
    if goal.is_by_pixel:
        return losses.PIXEL_CROSS_ENTROPY
    if not goal.is_classification:
        return losses.MARGIN
    return losses.BINARY_CROSS_ENTROPY if goal.has_tags else losses.CROSS_ENTROPY
