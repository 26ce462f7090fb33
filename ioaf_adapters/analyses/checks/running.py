"""Runs the sanity checks in turn within the time limit, and gathers their outcomes into a result.

sanity.py says what the checks are. This module shows their progress, and notes what each one took.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ...attacks import Problem, accuracy_of
from ...core.progress import Show, expect_passes
from ...core.time_limit import TimeLimit
from ...reporting import Accuracy, Check, Report, describe_error
from ..arguments import examples_of
from ..best_points import examples_in
from ..evaluations import with_checks, without_indicators
from . import binarization
from .cost import not_run, with_cost
from .results import Checked

# The progress bar expects each part to take so many passes, as it does on five samples.
_PASSES_OF_ATTACK = 100
_USUAL_PASSES = {
    "eps_monotonic": 450,
    "convergence": 1300,
    "random_starts": 100,
    "gradient_free": 1350,
    binarization.NAME: 400,
}
_FEW_PASSES = 20


def run_in_turn(
    problem: Problem,
    attack_name: str,
    attack: Callable[[], float],
    tests: dict[str, Callable[[], Check]],
    limit: TimeLimit,
    show: Show,
) -> Checked:
    """Run the attack under test, which returns the accuracy that it leaves, and then each test."""
    passes = {name: _USUAL_PASSES.get(name, _FEW_PASSES) for name in tests}
    all_passes = _PASSES_OF_ATTACK + sum(passes.values())
    passes_done = 0

    def begin(activity: str, expected: int) -> None:
        nonlocal passes_done
        show(activity, passes_done / all_passes)
        passes_done += expected
        batches = math.ceil(len(problem) / (problem.model.batch_size or len(problem)))
        expect_passes(expected * batches, until=passes_done / all_passes)

    # `single_step` is listed first.
    checks = dict.fromkeys(["single_step", *tests], not_run(limit))
    accuracy = Accuracy()
    begin(attack_name, _PASSES_OF_ATTACK)
    with limit.enforced():
        accuracy = Accuracy(reported=attack())
    for name, test in tests.items():
        if not limit.was_reached:
            begin(name.replace("_", " "), passes[name])
            checks[name] = with_cost(partial(_guarded, test), problem.model, limit)

    robust = problem.verified()
    worst = accuracy_of(robust)
    title = f"sanity checks of {attack_name}"
    evaluation = without_indicators(problem, title, None, accuracy=accuracy)
    evaluation = replace(evaluation, examples=examples_in(problem, robust))
    return Checked(
        checks,
        worst,
        **examples_of(problem, problem.best.points),
        queries=problem.model.queries,
        passes=problem.model.passes,
        cut_short=limit.was_reached,
        report=Report([with_checks(evaluation, checks, worst, len(problem))]),
    )


def _guarded(test: Callable[[], Check]) -> Check:
    """Run one check. One that raises is not measured."""
    try:
        return test()
    except Exception as error:
        return Check("not_measured", f"it raised {describe_error(error)}")
