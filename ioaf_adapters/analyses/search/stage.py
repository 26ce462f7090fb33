"""Describes and runs a stage, which is one attack in the sequence that the search builds.

A stage is a backbone attack with its parameters, its loss, its surrogate and its limits. It makes
one run of the backbone for each repetition and each class that it aims at.
"""

import math
from collections import deque
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...attacks import Batch, Problem
from ...core import CPU, BestPoints, is_worth_attacking
from ..library_attacks import LibraryModel, library
from .backbones import BACKBONES, BackboneRun
from .losses import STATED_MARGIN, LossChoice
from .surrogates import SurrogateChoice, Surrogates

_FULL_BATCH = 64  # rows; a pass over fewer takes little less time


@dataclass(frozen=True)
class Stage:
    """One attack of a sequence. The names of the fields are keys in saved attacks.

    Each step averages `draws` gradients, and `softness` and `noise` smooth them as in `Descent`.
    `seconds` and `queries` are per sample. When either is spent, the stage hands in what it has.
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
        settings = ", ".join(_setting(name, value) for name, value in self.parameters.items())
        phrases = [f"{self.backbone}({settings})", str(self.loss), *self.surrogate.words()]
        if self.softness:
            phrases.append(f"soft ReLUs of width {self.softness:g}")
        if self.noise:
            phrases.append(f"input noise of {self.noise:g} eps")
        if self.draws > 1:
            phrases.append(f"EOT {self.draws}")
        if self.repeat > 1:
            phrases.append(f"{self.repeat} times")
        limits = []
        if self.queries:
            limits.append(f"{self.queries:,} queries")
        if self.seconds:
            limits.append(f"{self.seconds:g} s")
        if limits:
            phrases.append(f"for {' or '.join(limits)} a sample")
        return ", ".join(phrases)


def _setting(name: str, value: float) -> str:
    return f"{name}={value:.3g}" if isinstance(value, float) else f"{name}={value}"


def closing_queries(problem: Problem) -> int:
    """Return what it takes for one sample to score a run's result, and then to verify it."""
    return 1 + problem.draws


def check_fit(stage: Stage, surrogates: Surrogates) -> None:
    """Raise an error unless the stage can run on this model and this task."""
    if stage.backbone not in BACKBONES:
        raise ValueError(f"the backbone {stage.backbone!r} is not registered")
    backbone = BACKBONES[stage.backbone]
    if backbone.needs:
        library(backbone.needs)  # Imported here, it takes none of the attack's time.
    if not surrogates.problem.is_plain and not backbone.is_ours:
        raise ValueError(f"the backbone {stage.backbone} does not take this task: search again")
    if (stage.loss == STATED_MARGIN) == surrogates.problem.goal.is_classification:
        found = "with" if stage.loss == STATED_MARGIN else "without"
        raise ValueError(
            f"this attack was found {found} margin=, so its loss does not fit: search again"
        )
    surrogates.of(stage.surrogate)


class _Run(NamedTuple):
    """One run of the backbone. `rivals` has the `rival_number`-th rival of each sample."""

    repetition: int
    rival_number: int | None = None
    rivals: Tensor | None = None


class Runner:
    """A stage as an `Attack` on the problem. It also stops at the model's `last_query`.

    Afterwards `state` is "finished", or says which limit cut it short.
    """

    def __init__(self, stage: Stage, surrogates: Surrogates, last_query: float = math.inf) -> None:
        check_fit(stage, surrogates)
        self.state = "finished"
        self._stage = stage
        self._last_query = last_query
        self._problem = surrogates.problem
        self._surrogate = surrogates.of(stage.surrogate)
        self._clean_logits: Tensor | None = None
        self._rivals: list[Tensor] = []
        # DeepFool weighs its rivals itself.
        is_aimed = stage.loss.aim != "untargeted" and stage.backbone != "DeepFool"
        if is_aimed or stage.loss.formula == "logit matching":
            self._clean_logits = surrogates.clean_logits(stage.surrogate)
            if is_aimed:
                goal = replace(self._problem.goal, labels=self._problem.goal.classes)
                self._rivals = list(goal.likeliest_rivals(self._clean_logits, stage.loss.targets))

    def __call__(self, batch: Batch) -> Tensor:
        with self._problem.time_limit(self._stage.seconds or math.inf, len(batch.rows)):
            return self._attack(batch)

    def _attack(self, batch: Batch) -> Tensor:
        stage = self._stage
        problem = self._problem
        samples = len(batch.rows)
        last_query = self._last_query_for(samples)
        # A step that has begun is finished, and then the run's result is scored and verified.
        reserve_per_row = stage.draws + 1 + closing_queries(problem)
        best = BestPoints.none(batch.threat.clean)
        unbroken = torch.arange(samples, device=best.rank.device)
        pending = deque(self._all_runs())
        is_first = True
        try:
            while pending and len(unbroken):
                queries_left = last_query - problem.model.queries
                room = self._runs_per_batch(len(unbroken), queries_left, is_first=is_first)
                is_first = False
                count = min(len(pending), room)
                runs = [pending.popleft() for _ in range(count)]
                problem.last_query = last_query - reserve_per_row * len(unbroken) * count
                why_spent = problem.spent()
                if why_spent:
                    self.state = why_spent
                    break
                results = self._run_together(batch.select(unbroken), runs)
                for one_run in torch.arange(len(results.rank), device=CPU).split(len(unbroken)):
                    best.offer(results.select(one_run), unbroken)
                unbroken = unbroken[is_worth_attacking(best.robust[unbroken])]
        finally:
            problem.last_query = math.inf
        return best.points

    def _last_query_for(self, samples: int) -> float:
        """Return where the stage has to end, so that its caller can verify the result."""
        problem = self._problem
        stage_limit = problem.model.queries + (self._stage.queries or math.inf) * samples
        verifications = 2 if problem.random else 1
        return min(self._last_query, stage_limit) - problem.draws * verifications * samples

    def _all_runs(self) -> list[_Run]:
        repetitions = range(self._stage.repeat)
        if not self._rivals:
            return [_Run(repetition) for repetition in repetitions]
        return [
            _Run(repetition, number, rivals)
            for repetition in repetitions
            for number, rivals in enumerate(self._rivals, 1)
        ]

    def _runs_per_batch(self, samples: int, queries_left: float, *, is_first: bool) -> int:
        """Return how many runs on so many samples are to share the next batch.

        A library's attack drops no broken sample. So its first run, which breaks the easy ones,
        goes alone, and then only as many go together as can finish within the `queries_left`.
        """
        stage = self._stage
        problem = self._problem
        backbone = BACKBONES[stage.backbone]
        rows = min(_FULL_BATCH, problem.model.batch_size or samples)
        if backbone.is_ours:
            return max(1, rows // samples)
        if not backbone.keeps_rows or is_first or problem.mixes_rows:
            return 1
        steps = stage.parameters[backbone.steps] if backbone.steps else 1
        queries_per_row = (steps + 1) * stage.draws * self._surrogate.queries
        queries_per_row += closing_queries(problem) + 1
        return max(1, int(min(rows, queries_left / queries_per_row)) // samples)

    def _run_together(self, batch: Batch, runs: list[_Run]) -> BestPoints:
        """Make these runs in one batch, and return their verified points, one run after another."""
        stage = self._stage
        backbone = BACKBONES[stage.backbone]
        rivals = [run.rivals[batch.rows] for run in runs if run.rivals is not None]
        batch = batch.select(torch.arange(len(batch.rows), device=CPU).repeat(len(runs)))
        batch = batch.towards(torch.cat(rivals) if rivals else None)
        loss = stage.loss.function(self._clean_logits)
        if backbone.is_ours:
            smoothing = {"draws": stage.draws, "softness": stage.softness, "noise": stage.noise}
            attack = backbone.run(self._surrogate, loss, smoothing, **stage.parameters)
            points = attack(batch)
        else:
            run = runs[0]  # A backbone that reads its numbers gets one run at a time.
            model = LibraryModel(self._surrogate, batch, stage.draws, stage.softness)
            given = BackboneRun(model, loss, stage.loss, run.rival_number, run.repetition)
            points = model.attacked_by(partial(backbone.run, given, **stage.parameters))
        self.state = self._problem.spent() or self.state
        return self._problem.verify_feasible(batch.rows, points)
