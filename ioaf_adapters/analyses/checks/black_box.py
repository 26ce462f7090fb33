"""The gradient-free attacks of the sanity checks.

If one of them beats the attack under test, the model's gradients mislead. They are the libraries'
SPSA, Square and HopSkipJump, which reviewers know. Those take only one label under one Lp ball,
and no detector function, so any other task gets our own NES and random search.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from torch import Tensor

from ...attacks import Attack, Batch, Descent, Problem, RandomSearch, Surrogate
from ...attacks.descent import usual_loss
from ...core import Goal, losses
from ..library_attacks import LibraryModel, hop_skip_jump, spsa, square
from .effort import CheckEffort

_SQUARE_START = 0.8  # The first square covers this share of the image, as in AutoAttack.


def attacks(problem: Problem, effort: CheckEffort) -> dict[str, Attack]:
    """Return the gradient-free attacks that take this problem, by name."""
    if problem.is_plain and not problem.model.readout.detector:
        return _library_attacks(problem, effort)
    surrogate = Surrogate(problem)
    loss = usual_loss(problem)
    steps, pairs = effort.spsa
    search = RandomSearch(surrogate, loss, effort.square, problem.threat.clean, _SQUARE_START)
    return {"nes": Descent(surrogate, loss, steps, estimates=pairs), "random_search": search}


def _library_attacks(problem: Problem, effort: CheckEffort) -> dict[str, Attack]:
    @cache
    def clean_scores() -> Tensor:
        return problem.clean_scores().float()

    def run_spsa(model: LibraryModel) -> Tensor:
        return spsa(model, *effort.spsa)

    def run_square(model: LibraryModel) -> Tensor:
        return square(model, losses.logit_margin, effort.square, _SQUARE_START)

    def run_hop_skip_jump(model: LibraryModel) -> Tensor:
        starts = problem.threat.clean[_clearest_of_other_class(clean_scores(), model.y)]
        return hop_skip_jump(model, starts, *effort.hop_skip_jump)

    def on_batch(attack: Callable[[LibraryModel], Any], batch: Batch) -> Tensor:
        model = LibraryModel(Surrogate(problem), batch)
        return model.attacked_by(partial(attack, model))

    return {
        "spsa": partial(on_batch, run_spsa),
        "square": partial(on_batch, run_square),
        "hop_skip_jump": partial(on_batch, run_hop_skip_jump),
    }


def _clearest_of_other_class(scores: Tensor, labels: Tensor) -> Tensor:
    """Return, for each label, the row of `scores` that most clearly has another class."""
    is_other_class = Goal.predicted(scores)[None] != labels.to(scores.device)[:, None]
    return Goal.top_gap(scores).where(is_other_class, 0).argmax(1)
