"""Plain PGD with cross-entropy, as most evaluations run it, and its six indicators."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..indicators import assessment
from ..indicators.defects import Dossier
from ..indicators.path import decrement
from ..indicators.tally import Heading, Tally
from ..indicators.thresholds import Thresholds
from ..patching.identity import call_site, model_id
from ..tracing.call import Call, Method, stepping
from ..tracing.losses import CROSS_ENTROPY
from ..tracing.recorder import Recorder
from ..tracing.run import Run
from . import geometry
from .arena import Arena, Task
from .descent import input_gradient


def pgd(
    arena: Arena,
    task: Task,
    steps: int,
    size: float = 0.25,
    random_start: bool = True,
    visit: Callable[[Tensor, Tensor], None] | None = None,
) -> Tensor:
    """Returns its last point. Where the model gives no gradient, it stays where it is."""

    def loss(values: Tensor) -> Tensor:
        scores = arena.forward(values)
        if visit:
            visit(points, scores)
        return CROSS_ENTROPY.of(scores, task.goal)

    points = geometry.random_point(task.threat) if random_start else task.threat.clean
    with contextlib.suppress(RuntimeError):
        for _ in range(steps):
            points = geometry.step(task.threat, points, input_gradient(loss, points), size)
    return points


def best_of_pgd(arena: Arena, task: Task, steps: int, **options: Any) -> Tensor:
    """The same, but returns the best point on its path."""
    run = Run(task.threat, task.goal, None)

    def visit(points: Tensor, scores: Tensor) -> None:
        run.observe(points, scores.detach(), scores.detach(), step=False)

    last = pgd(arena, task, steps, visit=visit, **options)
    visit(last, arena.model.scores(last))
    return last if arena.random else run.best.points


def diagnosed(arena: Arena, attack: str, steps: int = 50) -> Tally:
    """Run the baseline on every sample, keep its best points, and measure it like any attack."""
    threat, thresholds = arena.threat, Thresholds()
    heading = Heading(
        library="ioaf_adapters",
        library_version=None,
        attack=attack,
        site=str(call_site("ioaf_adapters")),
        norm=threat.norm,
        eps=threat.largest_eps,
        loss=CROSS_ENTROPY.name,
        model=model_id(arena.anatomy),
        settings={"baseline": "PGD", "steps": steps, "seed": arena.seed},
    )
    tally = Tally(heading, thresholds)
    progress = partial(decrement, window=thresholds.convergence_window)

    def attempt(task: Task) -> Tensor:
        method = Method(stepping(steps), CROSS_ENTROPY)
        call = Call(
            attack=attack,
            settings={},
            model=arena.model,
            threat=task.threat,
            goal=task.goal,
            methods=(method,),
        )
        recorder = Recorder(call, arena.model.scores, None, task.goal.reject, progress)
        returned = pgd(arena, task, steps, visit=partial(recorder.observe, step=True))
        recorder.observe(returned, arena.model.scores(returned), step=False)
        recorder.finish()
        recorder.steps *= recorder.steps > 1  # one query and no more: its gradient raised
        tally.not_applicable = assessment.not_applicable(call, has_target=False)
        with torch.enable_grad():
            outcome = assessment.measure(
                tally, recorder, returned, None, arena.anatomy, Dossier(None, False)
            )
            assessment.probe(tally, recorder, outcome, None)
        tally.fixed_calls += 1
        return outcome.fix.points

    arena.attack(attempt, arena.everyone)
    return tally
