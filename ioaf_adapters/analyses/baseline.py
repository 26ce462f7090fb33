"""Plain PGD with cross-entropy, as most evaluations run it, measured like any attack."""

from functools import partial

from torch import Tensor

from ..attacks import Batch, Problem, pgd
from ..core import losses
from ..evaluation.measure import measure
from ..evaluation.options import Options
from ..evaluation.totals import Totals
from ..recording import Call, Method, Recorder
from ..reporting import Evaluation, Thresholds
from .evaluations import heading_of

_STEPS = 50


def run_baseline(
    problem: Problem, name: str, rows: Tensor | None = None, *, pictures: bool = False
) -> Evaluation:
    """Attack these rows or all, and leave the best points in the problem."""
    model = problem.model
    loss = losses.BINARY_CROSS_ENTROPY if problem.goal.has_tags else losses.CROSS_ENTROPY
    settings = {"baseline": "PGD", "steps": _STEPS, "seed": problem.seed}
    totals = Totals(heading_of(problem, name, loss=loss.name, settings=settings), Thresholds())
    totals.noise = model.noise
    options = Options(counter_attack=False, pictures=pictures)

    def attack(batch: Batch) -> Tensor:
        threat, goal, methods = batch.threat, batch.goal, (Method("iterative", loss),)
        ours = model.apart()
        call = Call(name, {}, ours, threat, goal, methods, takes_one_output=True)
        recorder = Recorder(call, model.under(threat).scores, reject=goal.reject)
        returned = pgd(model, batch, _STEPS, observe=partial(recorder.observe, step=True))
        recorder.visit(returned := threat.rounded(returned))
        ours.batch_size = model.batch_size  # which may have been halved
        recording, before = recorder.finish(returned), totals.budget.scoring + totals.budget.spent
        points = measure(recording, totals, problem.state, options).outcome.fix.points
        totals.count_fixed()
        model.queries += totals.budget.scoring + totals.budget.spent - before
        return points

    problem.attack(attack, problem.all_rows if rows is None else rows)
    return totals.evaluation()
