"""One attack of a sequence: a backbone with its parameters, its loss and its time."""

import time
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..engine import objectives
from ..engine.arena import BEATEN, Task
from ..engine.borrowed import Bench, library
from ..engine.surrogate import Surrogate
from ..tracing.threat import per_row
from .backbones import BACKBONES, Turn
from .losses import LossChoice

_MODULES = {
    "foolbox": ["foolbox"],
    "pyautoattack": ["pyautoattack.autopgd_base", "pyautoattack.fab_pt", "pyautoattack.square"],
    "art": ["art.attacks.evasion"],
}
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
        words += [f"EOT {self.draws}"] * (self.draws > 1) + [f"{self.repeat} times"] * (
            self.repeat > 1
        )
        return ", ".join([*words, f"for {self.seconds:g} s a sample"])


class Runner:
    """A stage as an attack on the arena."""

    def __init__(self, stage: Stage, surrogate: Surrogate) -> None:
        if stage.backbone not in BACKBONES:
            raise ValueError(f"the backbone {stage.backbone!r} is not registered")
        for module in _MODULES.get(BACKBONES[stage.backbone].needs or "", ()):
            library(module)  # here, where it takes none of the attack's time
        self.timed_out = False
        self._stage, self._surrogate, arena = stage, surrogate, surrogate.arena
        scores = objectives.as_logits(arena.model.scores(arena.threat.clean))
        # For logit matching: the scores of the natural sample that is most clearly of each class.
        self._examples = scores[scores.log_softmax(1).argmax(0)]
        # DeepFool weighs its rivals itself.
        aimed = stage.loss.aim != "untargeted" and stage.backbone != "DeepFool"
        self._rivals = list(objectives.rivals_of(scores, arena.goal, stage.loss.targets * aimed))

    def __call__(self, task: Task) -> Tensor:
        stage, arena = self._stage, self._surrogate.arena
        deadline = time.monotonic() + stage.seconds * max(_LEAST_SAMPLES, len(task.rows))
        best = task.threat.clean.clone()
        lowest = torch.full((len(best),), torch.inf, device=best.device)
        going = torch.arange(len(best), device=best.device)
        for repetition in range(stage.repeat):
            for place, rivals in enumerate(self._rivals, 1) if self._rivals else [(None, None)]:
                part = task.select(going)
                bench = Bench(self._surrogate, part, stage.draws, deadline)
                own = None if rivals is None else rivals[part.rows].to(best.device)
                turn = Turn(
                    bench,
                    stage.loss.objective(rivals, self._examples),
                    stage.loss,
                    own,
                    place,
                    repetition,
                )
                with bench.running():
                    bench.hand_in(BACKBONES[stage.backbone].run(turn, **stage.parameters))
                standing, margin = arena.judge(part.rows, points := bench.best())
                rank = standing + 1e-3 * margin.atan()
                best[going] = points.where(per_row(rank < lowest[going], points), best[going])
                lowest[going] = lowest[going].minimum(rank)
                going = going[standing > BEATEN]
                self.timed_out |= bench.timed_out
                if bench.timed_out or not len(going):
                    return best
        return best
