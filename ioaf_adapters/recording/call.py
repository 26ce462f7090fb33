"""Describes one call of an attack, in terms that do not depend on its library.

An adapter reads a library's attack into a `Call`, and `handwritten/` does the same for a program's
own loop. The recorder and the indicators know an attack only by this description.
"""

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Protocol

from torch import Tensor

from ..core import Goal, Loss, Model, Threat
from ..core.goals import Unjudged
from ..reporting import Scalar

Family = Literal["iterative", "single_step", "minimum_norm", "black_box", "observed", "unseen"]
"""An "observed" attack is one that we do not know: its queries tell its family and loss.

Of an "unseen" attack we have only the results. It may have used gradients, and its loss is ours.
"""


class Visit(Protocol):
    """A rerun shows such a function the points of each model query before it is made."""

    def __call__(self, points: Tensor, is_iterate: bool = True) -> None: ...


Rerun = Callable[[Threat, Goal, Visit], Tensor]
"""Such a function runs a copy of the attack in a larger ball, and returns its result.

The step grows with the ball and the random start does not.
"""


@dataclass(frozen=True)
class Method:
    """Describes how an attack, or one member of an ensemble, searches."""

    family: Family
    loss: Loss | None = None
    rerun: Rerun | None = None
    # Each step makes `averaged` gradient queries, whose mean loss is the step's, and then `skipped`
    # others.
    averaged: int = 1
    skipped: int = 0
    on_path_only: bool = False  # A query's loss counts only if its point is feasible.
    aligned: bool = True  # A query with one row per sample has them in order.
    unbounded: bool = False  # Its iterates ignore eps, so its own path shows I6.
    reach: float = math.inf  # This is its number of steps times its step size.
    step: float = 0.0  # This is its step size, if that never shrinks.
    classes: int = 2  # Its settings assume a model with so many outputs.


def stepping(steps: int) -> Family:
    """Return the family of a gradient attack that takes so many steps within a fixed ball."""
    return "iterative" if steps > 1 else "single_step"


@dataclass(frozen=True)
class ChannelAxis:
    """Says where a library, or the user through it, has declared the channels of an image to be.

    `declaration` is a clause that names the setting, and `cure` the sentence that corrects it.
    """

    is_first: bool  # The axis comes directly after the samples. Otherwise it is the last.
    declaration: str
    cure: str
    is_read: bool = True  # The attack or a defence acts on it.


@dataclass(frozen=True)
class Call:
    """Describes one attack on one batch under one threat model."""

    attack: str
    settings: Mapping[str, Scalar]
    model: Model
    threat: Threat
    goal: Goal | None  # It is None while the library has yet to choose the labels.
    methods: tuple[Method, ...]
    # The missing labels are the predictions on the clean inputs. Otherwise the adapter gives them.
    labels_predicted: bool = False
    given_labels: Any = None  # These are the labels, or whatever stands for them, as they came.
    why_unjudged: str | None = None  # The model is no classifier, so we need a stated margin.
    # The result has the library's own predictions or success flags beside the points.
    returns_predictions: bool = False
    # The scores that we see the attack get are not those of `model`, so we score each query again.
    rescore: bool = False
    # The user wants more than a small norm, such as confidence. So a success of a minimum-norm
    # attack is not traded for a closer one.
    keeps_successes: bool = False
    # What the attack does to one sample does not depend on its results for the others. Otherwise
    # `early_stop` would change it.
    independent: bool = True
    # The attack's scores come from a trace, which may be of the model as it was in an earlier call.
    has_traced_scores: bool = False
    # We hold a copy of the latest iterates, which only a random model makes worth having.
    keeps_last: bool = True
    stopped_early: bool = False
    # The library's own flags count a sample as broken once any of several passes misclassifies it.
    flags_take_worst: bool = False
    inferred: tuple[str, ...] = ()  # This names the settings that we worked out ourselves.
    ambiguity: str | None = None  # This says what we could not work out.
    takes_one_output: bool = False  # The attack can work on a model with a single output.
    idle_defences: tuple[str, ...] = ()  # The model has these defences, and is set not to run them.
    channel_axes: tuple[ChannelAxis, ...] = ()
    has_ball: bool = True  # Without one, eps is merely as far as the attack went.
    # This is the stage of a hand-written attack's sweep, which stands for its threat and settings.
    stage: Hashable = None
    # This maps the attack's input space to the one that the user's own tensors are in.
    to_user: Callable[[Tensor], Tensor] | None = None
    # These are the arguments for a longer run, in the library's own terms.
    more_steps: str | None = None

    def as_given(self, points: Tensor) -> Tensor:
        """Return points of the attack's input space in the space of the user's own tensors."""
        return self.to_user(points) if self.to_user else points

    @property
    def is_judged(self) -> bool:
        """This is false if we do not know what a success is."""
        return not isinstance(self.model.readout.criterion, Unjudged)

    @cached_property
    def families(self) -> set[Family]:
        return {method.family for method in self.methods}

    @property
    def uses_gradients(self) -> bool:
        return bool(self.families & {"iterative", "single_step", "minimum_norm", "unseen"})

    @property
    def losses(self) -> list[Loss]:
        """These are the distinct losses of its methods."""
        return list(dict.fromkeys(method.loss for method in self.methods if method.loss))
