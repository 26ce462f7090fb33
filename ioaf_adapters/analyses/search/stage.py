"""One attack of a sequence: a backbone with its parameters, its loss and its limits."""

import itertools
import math
import time
from collections import deque
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...attacks import BROKEN_BELOW, Batch, Problem
from ...core import CPU, BestPoints
from ..library_attacks import LEAST_ROWS, LibraryModel, library
from .backbones import BACKBONES, BackboneRun
from .losses import LossChoice
from .surrogates import SurrogateChoice, Surrogates

_FULL_BATCH = 64  # rows; a pass over fewer takes little less time


@dataclass(frozen=True)
class Stage:
    """`seconds` and `queries` are per sample. When either is spent, it hands in what it has.

    `softness` and `noise` smooth its gradients, as in `Descent`.
    """

    backbone: str
    parameters: dict[str, float] = field(default_factory=dict)
    loss: LossChoice = field(default_factory=LossChoice)
    draws: int = 1
    repeat: int = 1
    seconds: float | None = None
    queries: int | None = None
    surrogate: SurrogateChoice = field(default_factory=SurrogateChoice)
    softness: float = 0.0
    noise: float = 0.0

    def __str__(self) -> str:
        settings = ", ".join(
            f"{name}={value:.3g}" if isinstance(value, float) else f"{name}={value}"
            for name, value in self.parameters.items()
        )
        words = [f"{self.backbone}({settings})", str(self.loss), *self.surrogate.words()]
        words += [f"soft ReLUs of width {self.softness:g}"] * bool(self.softness)
        words += [f"input noise of {self.noise:g} eps"] * bool(self.noise)
        words += [f"EOT {self.draws}"] * (self.draws > 1)
        words += [f"{self.repeat} times"] * (self.repeat > 1)
        limits = [f"{self.queries:,} queries"] if self.queries else []
        limits += [f"{self.seconds:g} s"] if self.seconds else []
        return ", ".join(words + [f"for {' or '.join(limits)} a sample"] * bool(limits))


def closing_queries(problem: Problem) -> int:
    """Per sample: what it takes to score a run's result, and then to verify it."""
    return 1 + problem.draws


def check_fit(stage: Stage, surrogates: Surrogates) -> None:
    """Raises unless the stage can run on this model and this task."""
    if stage.backbone not in BACKBONES:
        raise ValueError(f"the backbone {stage.backbone!r} is not registered")
    if needs := BACKBONES[stage.backbone].needs:
        library(needs)  # here, where it takes none of the attack's time
    if not surrogates.problem.is_plain and not BACKBONES[stage.backbone].is_ours:
        raise ValueError(f"the backbone {stage.backbone} does not take this task: search again")
    surrogates.of(stage.surrogate)


class Runner:
    """A stage as an attack on the problem. It also stops at the model's `last_query`."""

    def __init__(self, stage: Stage, surrogates: Surrogates, last_query: float = math.inf) -> None:
        check_fit(stage, surrogates)
        problem = surrogates.problem
        self.state, self._last_query = "finished", last_query
        self._stage, self._surrogate = stage, surrogates.of(stage.surrogate)
        # DeepFool weighs its rivals itself.
        aimed = stage.loss.aim != "untargeted" and stage.backbone != "DeepFool"
        needs_logits = aimed or stage.loss.formula == "logit matching"
        self._logits = surrogates.clean_logits(stage.surrogate) if needs_logits else None
        self._rivals: list[Tensor] = []
        if aimed and self._logits is not None:
            goal = replace(problem.goal, labels=problem.goal.classes)
            self._rivals = list(goal.likeliest_rivals(self._logits, stage.loss.targets))

    def __call__(self, batch: Batch) -> Tensor:
        stage, problem, samples = self._stage, self._surrogate.problem, len(batch.rows)
        seconds = (stage.seconds or math.inf) * max(LEAST_ROWS, samples)
        last = min(self._last_query, problem.model.queries + (stage.queries or math.inf) * samples)
        # A step that has begun is finished, and our result is verified once more.
        reserve = stage.draws + 1 + closing_queries(problem)
        last -= problem.draws * (1 + problem.random) * samples
        best = BestPoints.none(batch.threat.clean)
        going = torch.arange(samples, device=best.rank.device)
        aims: list[Any] = list(enumerate(self._rivals, 1)) or [(None, None)]
        runs = deque(itertools.product(range(stage.repeat), aims))
        problem.deadline = time.monotonic() + seconds
        try:
            while runs and len(going):
                together = [runs.popleft() for _ in range(min(len(runs), self._width(len(going))))]
                problem.last_query = last - reserve * len(going) * len(together)
                if spent := problem.spent():
                    self.state = spent
                    break
                found = self._run(batch.select(going), together)
                for rows in torch.arange(len(found.rank), device=CPU).split(len(going)):
                    best.offer(found.select(rows), going)
                going = going[best.robust[going] > BROKEN_BELOW]
        finally:
            problem.deadline = problem.last_query = math.inf
        return best.points

    def _width(self, samples: int) -> int:
        """How many runs share a batch. A library's attack tells its rows apart by their inputs."""
        rows = min(_FULL_BATCH, self._surrogate.problem.model.batch_size or samples)
        return max(1, rows // samples) if BACKBONES[self._stage.backbone].is_ours else 1

    def _run(self, batch: Batch, runs: list[Any]) -> BestPoints:
        """Each run is a repetition with a place and its rivals. The results follow one another."""
        stage, problem = self._stage, self._surrogate.problem
        rivals = [each[batch.rows] for _, (_, each) in runs if each is not None]
        batch = batch.select(torch.arange(len(batch.rows), device=CPU).repeat(len(runs)))
        batch = batch.towards(torch.cat(rivals) if rivals else None)
        backbone = partial(BACKBONES[stage.backbone].run, **stage.parameters)
        loss, (repetition, (place, _)) = stage.loss.function(self._logits), runs[0]
        if BACKBONES[stage.backbone].is_ours:
            smoothing = {"draws": stage.draws, "softness": stage.softness, "noise": stage.noise}
            points = backbone(self._surrogate, loss, smoothing)(batch)
        else:
            model = LibraryModel(self._surrogate, batch, stage.draws, stage.softness)
            run = BackboneRun(model, loss, stage.loss, place, repetition)
            points = model.attacked_by(partial(backbone, run))
        self.state = problem.spent() or self.state
        return problem.judge(batch.rows, points)
