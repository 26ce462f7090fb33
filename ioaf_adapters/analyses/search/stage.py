"""One attack of a sequence: a backbone with its parameters, its loss and its time."""

import itertools
import math
import time
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...attacks import BROKEN_BELOW, Batch, Surrogate
from ...core import BestPoints, as_logits
from ..library_attacks import LibraryModel, library
from .backbones import BACKBONES, BackboneRun
from .losses import LossChoice

_LEAST_SAMPLES = 8  # a pass over fewer takes no less time


@dataclass(frozen=True)
class Stage:
    """`seconds` is per sample. When they are up, it hands in what it has."""

    backbone: str
    parameters: dict[str, float] = field(default_factory=dict)
    loss: LossChoice = field(default_factory=LossChoice)
    draws: int = 1
    repeat: int = 1
    seconds: float = 1.0

    def __str__(self) -> str:
        settings = ", ".join(
            f"{name}={value:.3g}" if isinstance(value, float) else f"{name}={value}"
            for name, value in self.parameters.items()
        )
        words = [f"{self.backbone}({settings})", str(self.loss)]
        words += [f"EOT {self.draws}"] * (self.draws > 1)
        words += [f"{self.repeat} times"] * (self.repeat > 1)
        return ", ".join([*words, f"for {self.seconds:g} s a sample"])


class Runner:
    """A stage as an attack on the problem."""

    def __init__(self, stage: Stage, surrogate: Surrogate) -> None:
        if stage.backbone not in BACKBONES:
            raise ValueError(f"the backbone {stage.backbone!r} is not registered")
        if needs := BACKBONES[stage.backbone].needs:
            library(needs)  # here, where it takes none of the attack's time
        self.timed_out = False
        self._stage, self._surrogate, problem = stage, surrogate, surrogate.problem
        if not problem.is_plain and not BACKBONES[stage.backbone].is_ours:
            raise ValueError(f"the backbone {stage.backbone} does not take this task: search again")
        scores, goal = problem.goal.as_classes(problem.clean_scores())
        scores = as_logits(scores)
        # For logit matching: the scores of the natural sample that is most clearly of each class.
        self._loss = stage.loss.function(scores[scores.log_softmax(1).argmax(0)])
        # DeepFool weighs its rivals itself.
        aimed = stage.loss.aim != "untargeted" and stage.backbone != "DeepFool"
        self._rivals = list(goal.likeliest_rivals(scores, stage.loss.targets * aimed))

    def __call__(self, batch: Batch) -> Tensor:
        stage = self._stage
        deadline = time.monotonic() + stage.seconds * max(_LEAST_SAMPLES, len(batch.rows))
        best = BestPoints.none(batch.threat.clean)
        going = torch.arange(len(best.rank), device=best.rank.device)
        aims: list[Any] = list(enumerate(self._rivals, 1)) or [(None, None)]
        for repetition, (place, rivals) in itertools.product(range(stage.repeat), aims):
            part = batch.select(going).aimed_at(rivals)
            found, timed_out = self._run(part, place, repetition, deadline)
            best.offer(found, going)
            going = going[found.robust > BROKEN_BELOW]
            self.timed_out |= timed_out
            if timed_out or not len(going):
                break
        return best.points

    def _run(
        self, batch: Batch, place: int | None, repetition: int, deadline: float
    ) -> tuple[BestPoints, bool]:
        """With whether its time ran out."""
        stage, problem = self._stage, self._surrogate.problem
        backbone = partial(BACKBONES[stage.backbone].run, **stage.parameters)
        if not BACKBONES[stage.backbone].is_ours:
            model = LibraryModel(self._surrogate, batch, stage.draws, deadline)
            run = BackboneRun(model, self._loss, stage.loss, place, repetition)
            points = model.attacked_by(partial(backbone, run))
            return problem.verify(batch.rows, points), model.timed_out
        problem.deadline = deadline
        try:
            points = backbone(self._surrogate, self._loss, stage.draws)(batch)
        finally:
            problem.deadline = math.inf
        return problem.judge(batch.rows, points), time.monotonic() > deadline
