"""The libraries' gradient-free attacks, against which the attack under test is held."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from torch import Tensor

from ..engine import borrowed, objectives
from ..engine.arena import Arena, Task
from ..engine.surrogate import Surrogate
from .effort import Effort


def attacks(arena: Arena, effort: Effort) -> dict[str, Callable[[Task], Tensor]]:
    clean_scores = cache(lambda: arena.model.scores(arena.threat.clean).float())
    borrowing: dict[str, Callable[[borrowed.Bench], Any]] = {
        "spsa": lambda bench: borrowed.spsa(bench, *effort.spsa),
        "square": lambda bench: borrowed.square(bench, objectives.margin, effort.square, 0.8),
        "hop_skip_jump": lambda bench: borrowed.hop_skip_jump(
            bench, _starts(arena.threat.clean, clean_scores(), bench.task), *effort.hop_skip_jump
        ),
    }
    return {name: partial(_run, arena, attack) for name, attack in borrowing.items()}


def _run(arena: Arena, attack: Callable[[borrowed.Bench], Any], task: Task) -> Tensor:
    bench = borrowed.Bench(Surrogate(arena), task)
    with bench.running():
        bench.hand_in(attack(bench))
    return bench.best()


def _starts(clean: Tensor, scores: Tensor, task: Task) -> Tensor:
    """For each sample, an input that the model clearly gives another label."""
    lead = -scores.topk(2).values.diff()[:, 0]
    other = scores.argmax(1)[None] != task.goal.labels.to(scores.device)[:, None]
    return clean[(lead * other).argmax(1)]
