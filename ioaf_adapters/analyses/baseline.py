"""Plain PGD with cross-entropy, as most evaluations run it, measured like any attack."""

from functools import partial

from torch import Tensor

from ..attacks import Batch, Problem, pgd
from ..core import Model, losses
from ..evaluation.measure import measure
from ..evaluation.options import Options
from ..evaluation.totals import Totals
from ..recording import Call, Method, Recorder
from ..reporting import Evaluation, Thresholds
from .evaluations import heading_of

_STEPS = 50


def run_baseline(problem: Problem, name: str, rows: Tensor | None = None) -> Evaluation:
    """Attack these rows or all, and leave the best points in the problem."""
    model, loss = problem.model, losses.CROSS_ENTROPY
    settings = {"baseline": "PGD", "steps": _STEPS, "seed": problem.seed}
    totals = Totals(heading_of(problem, name, loss=loss.name, settings=settings), Thresholds())
    totals.noise = model.noise

    def attack(batch: Batch) -> Tensor:
        threat, goal, methods = batch.threat, batch.goal, (Method("iterative", loss),)
        ours = Model(model, model.source, model.device, model.batch_size)  # with a count of its own
        call = Call(name, {}, ours, threat, goal, methods)
        recorder = Recorder(call, model.scores, reject=goal.reject)
        returned = pgd(model, batch, _STEPS, observe=partial(recorder.observe, step=True))
        recorder.visit(returned)
        ours.batch_size = model.batch_size  # which may have been halved
        recording = recorder.finish(returned)
        points = measure(
            recording, totals, problem.state, Options(counter_attack=False)
        ).outcome.fix.points
        totals.count_fixed()
        return points

    problem.attack(attack, problem.all_rows if rows is None else rows)
    return totals.evaluation()
