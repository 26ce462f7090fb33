"""An adapter's description of one attack call."""

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Protocol

from torch import Tensor

from ..core import Goal, Loss, Model, Threat
from ..reporting import Scalar

Family = Literal["iterative", "single_step", "minimum_norm", "black_box", "observed", "unseen"]
"""An "observed" attack is one that we do not know: its queries tell its family and loss.

Of an "unseen" attack we have only the results. It may have used gradients, and its loss is ours.
"""


class Visit(Protocol):
    """Is shown the points of each model query before it is made."""

    def __call__(self, points: Tensor, is_iterate: bool = True) -> None: ...


Rerun = Callable[[Threat, Goal, Visit], Tensor]
"""Runs a copy of the attack in a larger ball, and returns its result.

The step grows with the ball and the random start does not.
"""


@dataclass(frozen=True)
class Method:
    """How an attack, or one member of an ensemble, searches.

    Each step makes `averaged` gradient queries whose mean loss is the step's, then `skipped`
    others. With `on_path_only`, a query's loss counts only if the query is a candidate.
    `aligned`: a query with one row per sample has them in order. `unbounded`: its iterates
    ignore eps, so its own path shows I6. `reach` is its steps times its step size, `step` that
    size if it never shrinks, and `classes` the number of outputs that its settings assume.
    """

    family: Family
    loss: Loss | None = None
    rerun: Rerun | None = None
    averaged: int = 1
    skipped: int = 0
    on_path_only: bool = False
    aligned: bool = True
    unbounded: bool = False
    reach: float = math.inf
    step: float = 0.0
    classes: int = 2


def stepping(steps: int) -> Family:
    return "iterative" if steps > 1 else "single_step"


@dataclass(frozen=True)
class Call:
    """One attack on one batch under one threat model.

    `goal` is None while the library has yet to choose the labels. With `labels_predicted` they
    are the predictions on the clean inputs; otherwise the adapter supplies them.
    `to_user` maps the attack's input space to the one that the user's own tensors are in.
    `rescore` says that the scores seen at the tap are not those of `model`.
    `keeps_successes`: the user wants more than a small norm, such as confidence, so a success of
    a minimum-norm attack is not traded for a closer one. `inferred` names what we worked out,
    and `ambiguity` what we could not. Unless `independent`, what the attack does to one sample
    depends on its results for others, so `early_stop` would change it. Without `keeps_last`, we
    hold no copy of the latest iterates, which only a random model makes worth having.
    """

    attack: str
    settings: Mapping[str, Scalar]
    model: Model
    threat: Threat
    goal: Goal | None
    methods: tuple[Method, ...]
    labels_predicted: bool = False
    rescore: bool = False
    keeps_successes: bool = False
    independent: bool = True
    keeps_last: bool = True
    stopped_early: bool = False
    inferred: tuple[str, ...] = ()
    ambiguity: str | None = None
    takes_one_output: bool = False  # or else a model with a single one is of no use to it
    idle_defences: tuple[str, ...] = ()  # that the model has, and is set not to run
    has_ball: bool = True  # or else eps is merely as far as the attack went
    stage: Hashable = None  # of a hand-written attack's sweep. It stands for threat and settings
    to_user: Callable[[Tensor], Tensor] | None = None
    more_steps: str | None = None  # the arguments for a longer run, in the library's own terms

    def as_given(self, points: Tensor) -> Tensor:
        return self.to_user(points) if self.to_user else points

    @cached_property
    def families(self) -> set[Family]:
        return {method.family for method in self.methods}

    @property
    def uses_gradients(self) -> bool:
        return bool(self.families & {"iterative", "single_step", "minimum_norm", "unseen"})

    @property
    def losses(self) -> list[Loss]:
        return list(dict.fromkeys(method.loss for method in self.methods if method.loss))
