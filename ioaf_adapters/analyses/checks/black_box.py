"""Gradient-free attacks, against which the attack under test is held."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from torch import Tensor

from ...attacks import Attack, Batch, Descent, Problem, RandomSearch, Surrogate
from ...attacks.descent import usual_loss
from ...core import Goal, losses
from ..library_attacks import LibraryModel, hop_skip_jump, spsa, square
from .effort import Effort

_SQUARE_START = 0.8  # its p_init in AutoAttack


def attacks(problem: Problem, effort: Effort) -> dict[str, Attack]:
    """The libraries', or our own for a task that theirs do not take."""
    if not problem.is_plain or problem.model.readout.detector:
        given, (steps, pairs) = (Surrogate(problem), usual_loss(problem)), effort.spsa
        search = RandomSearch(*given, effort.square, problem.threat.clean, _SQUARE_START)
        return {"nes": Descent(*given, steps, estimates=pairs), "random_search": search}
    clean_scores = cache(lambda: problem.clean_scores().float())

    def from_other_class(model: LibraryModel) -> Tensor:
        """Each sample starts at an input that the model clearly gives another label."""
        scores = clean_scores()
        other = Goal.predicted(scores)[None] != model.y.to(scores.device)[:, None]
        starts = (-scores.topk(2).values.diff()[:, 0] * other).argmax(1)
        return hop_skip_jump(model, problem.threat.clean[starts], *effort.hop_skip_jump)

    def on_batch(attack: Callable[[LibraryModel], Any], batch: Batch) -> Tensor:
        model = LibraryModel(Surrogate(problem), batch)
        return model.attacked_by(partial(attack, model))

    found: dict[str, Callable[[LibraryModel], Any]] = {
        "spsa": lambda model: spsa(model, *effort.spsa),
        "square": lambda model: square(model, losses.logit_margin, effort.square, _SQUARE_START),
        "hop_skip_jump": from_other_class,
    }
    return {name: partial(on_batch, attack) for name, attack in found.items()}
