"""Chooses the surrogates that our attacks follow. It alone knows every way to a useful gradient.

The ways are tried in this order, cheapest first:

1. The model's own gradient.
2. BPDA around each layer that gives no gradient, by the identity or by finite differences, and the
   logits from before any squash (`by_layers.py`).
3. The identity's gradient for each class of layer in turn, if the gradient is missing or misleads.
4. BPDA by a small network that has learned to imitate the layer (`learned.py`).
5. Leaving layers out, such as dropout at test time.
6. For a defence that is written inline, tracing its operations, or attacking the networks inside it
   (`inline.py`). Each step then costs a further pass through the model.
7. Forcing the outcome of a gate or a vote (`branches.py`), estimating the gradient of a head that
   has none (`heads.py`), or a shortcut past what saturates the scores (`saturation.py`).

Ways 2 to 5 build on one another, and give one surrogate with changed layers. Way 6 gives several
more. Short descents on a few samples rank them all (`trials.py`). A wrong choice only weakens an
attack, since each adversarial example is verified on the untouched model.

Way 7 gives *supplements*. Each breaks other samples than the ranked surrogates do, often only a
few, so no short trial can judge it. It is attacked beside them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial

from torch import Tensor

from ..estimated_head import EstimatedHead
from ..layer_analysis import LayerCall, layer_calls
from ..problem import Batch, Problem
from ..surrogate import LayerChange, Surrogate
from . import by_layers, heads, inline, learned, saturation, trials
from .branches import branches
from .landscape import Landscape, has_gradients, landscape_on, measure_landscape, with_softening

_KEPT_LANDSCAPES = 3
_REVERSAL_SAMPLES = 4  # on which we look for a reversed gradient
_CLEAR_LEAD = 0.08  # of the samples in a trial
_MEASURING_QUERIES = 5  # for each sample and surrogate, beside its trial
_REFINING_SHARE = 2 / 3  # of the queries that are left; the rest is kept for the final ranking


class Effort(Enum):
    """How much work the chooser may put in, apart from its limit on model queries."""

    LOW = auto()
    """Keep the model's own gradient unless it is suspect, train nothing, and return one surrogate.

    This suits the counter-attack, which runs inside the user's program.
    """

    MEDIUM = auto()
    """Look beyond a gradient that seems sound, and learn BPDA where the identity is poor."""

    HIGH = auto()
    """Also train a substitute for every layer without a gradient, and try leaving layers out.

    This suits the search. It gets no supplements, since it begins with a repair that has used them.
    """


@dataclass(frozen=True)
class ChosenSurrogates:
    """The chosen surrogates, each with what we measured of it.

    `landscapes` has the strongest first. A short trial can rank them wrongly, so the runners-up
    deserve some queries too. Either all have gradients, or there is only one.
    `supplements` are to be attacked as well, and all have gradients.

    `by_layers` is the best surrogate that only changes whole layers, whether or not it was chosen.
    `is_hindered` says whether anything seems to stop or bend the model's own gradient.
    `is_saturated` says that the scores of `by_layers` hardly move within the ball.
    """

    landscapes: list[Landscape]
    supplements: list[Landscape]
    by_layers: Landscape
    is_hindered: bool
    is_saturated: bool

    @property
    def best(self) -> Landscape:
        return self.landscapes[0]


def choose_surrogates(
    problem: Problem,
    rows: Tensor,
    effort: Effort,
    *,
    queries: float = math.inf,
    misleading: bool = False,
    known_changes: Sequence[LayerChange] = (),
) -> ChosenSurrogates:
    """Return the best surrogates for the problem's model, as judged on these `rows`.

    Trials are shortened or left out to keep within `queries` in all. A few queries for each row go
    into measurements in any case. `misleading` says that an attack has already failed on the
    model's own gradient. `known_changes` are those of an earlier choice, which this one builds on.
    """
    return _Chooser(problem, rows, effort, queries, misleading, known_changes).choose()


class _Chooser:
    def __init__(
        self,
        problem: Problem,
        rows: Tensor,
        effort: Effort,
        queries: float,
        misleading: bool,
        known_changes: Sequence[LayerChange],
    ) -> None:
        self._problem = problem
        self._rows = rows
        self._effort = effort
        self._misleading = misleading
        self._known_changes = known_changes
        self._queries = queries
        self._last_query = problem.model.queries + queries
        # On a random model, each result is judged on many draws, which a low effort cannot afford.
        self._skips_extras = effort is Effort.LOW and problem.random
        self._plain: Landscape | None = None  # This is the model as it is, if we have measured it.
        self._saturation: dict[Landscape, bool] = {}

    @property
    def _queries_left(self) -> float:
        return self._last_query - self._problem.model.queries

    def choose(self) -> ChosenSurrogates:
        layered = self._own_gradient_if_sound()
        alternatives: list[Surrogate] = []
        is_saturated = False
        if layered is None:
            layered = self._with_changed_layers()
            alternatives = self._alternatives_to(layered)
            is_saturated = self._seems_saturated(layered)
        supplements = self._supplements(layered, is_saturated=is_saturated)
        is_hindered = bool(alternatives or supplements or layered.surrogate.changes)
        is_hindered |= not layered.has_gradients

        # A network inside the model may be one that it never uses, so a supplement leads instead.
        has_way_through = layered.has_gradients or any(
            not surrogate.is_of_a_part for surrogate in alternatives
        )
        ranked = self._ranked(layered, alternatives)
        if supplements and not has_way_through:
            is_head = isinstance(supplements[0].surrogate.inline, EstimatedHead)
            is_affordable = self._effort is not Effort.LOW or supplements[0].surrogate.queries == 1
            if is_affordable and (is_head or not ranked[0].has_gradients):
                usable = [landscape for landscape in ranked if landscape.has_gradients]
                ranked = [supplements.pop(0), *usable][: self._kept_landscapes]
        return ChosenSurrogates(
            self._with_softening(ranked),
            self._with_softening(supplements),
            layered,
            is_hindered,
            is_saturated,
        )

    @property
    def _kept_landscapes(self) -> int:
        return 1 if self._effort is Effort.LOW else _KEPT_LANDSCAPES

    def _own_gradient_if_sound(self) -> Landscape | None:
        """Return the model as it is, if the effort is low and nothing speaks against it."""
        if self._effort is not Effort.LOW or self._misleading:
            return None
        plain = landscape_on(Surrogate(self._problem), self._rows)
        self._plain = plain
        self._misleading = inline.is_reversed(plain.surrogate, self._rows[:_REVERSAL_SAMPLES])
        if self._misleading or not plain.has_gradients or self._seems_saturated(plain):
            return None
        return plain

    def _seems_saturated(self, landscape: Landscape) -> bool:
        if self._problem.random or not landscape.has_gradients or self._effort is Effort.HIGH:
            return False
        if not self._problem.goal.is_classification:
            return False
        if landscape not in self._saturation:
            test = partial(saturation.seems_saturated, landscape.surrogate)
            self._saturation[landscape] = self._problem.on_one_batch(test, self._rows)
        return self._saturation[landscape]

    def _supplements(self, layered: Landscape, *, is_saturated: bool) -> list[Landscape]:
        """Return what way 7 achieves, with an estimated head first."""
        if self._effort is Effort.HIGH:
            return []
        problem = self._problem

        def on_batch(batch: Batch) -> list[Landscape]:
            surrogates = branches(problem, batch) if batch.goal.is_classification else []
            head = heads.estimated_head(problem, batch, has_gates=bool(surrogates))
            if head:
                surrogates.insert(0, head)
            if is_saturated and not surrogates:
                surrogates += filter(None, [saturation.shortcut(layered.surrogate, batch)])
            return [Landscape(surrogate, True, temperature=1.0) for surrogate in surrogates]

        return problem.on_one_batch(on_batch, self._rows)

    def _with_changed_layers(self) -> Landscape:
        """Return what ways 2 to 5 achieve."""
        rows = self._rows
        affordable_rows = self._queries / by_layers.IDENTITY_TRIAL_QUERIES
        if self._skips_extras:
            affordable_rows = 0
        if 1 <= affordable_rows < len(rows):
            rows = rows[: int(affordable_rows)]
        tries_identities = affordable_rows >= 2  # A class of layer has to break two more samples.
        return self._problem.on_one_batch(partial(self._change_layers, tries_identities), rows)

    def _change_layers(self, tries_identities: bool, batch: Batch) -> Landscape:
        problem = self._problem
        calls = layer_calls(problem)
        surrogate = Surrogate(problem, by_layers.needed_changes(problem, calls, whole_blocks=False))
        plain = self._plain
        if plain and plain.has_gradients and not self._misleading and not surrogate.changes:
            return plain
        is_usable = has_gradients(surrogate, batch)
        if not is_usable:
            changes = by_layers.needed_changes(problem, calls, whole_blocks=True)
            surrogate = Surrogate(problem, changes)
        if self._known_changes:
            surrogate = surrogate.with_changes(self._known_changes)
        if self._known_changes or not is_usable:
            is_usable = has_gradients(surrogate, batch)
        if tries_identities and (self._misleading or not is_usable):
            surrogate = by_layers.with_best_identities(surrogate, calls, batch, is_usable=is_usable)
        has_bpda = any(change.kind != "logits" for change in surrogate.changes)
        is_blocked = has_bpda or not is_usable
        if self._effort is Effort.HIGH or (self._effort is Effort.MEDIUM and is_blocked):
            surrogate = self._refined(surrogate, calls, batch)
        return measure_landscape(surrogate, batch)

    def _refined(self, surrogate: Surrogate, calls: list[LayerCall], batch: Batch) -> Surrogate:
        """Return the surrogate with the learned substitutes and the removals that improve it."""
        is_exhaustive = self._effort is Effort.HIGH
        substitutes = learned.substitutes(surrogate, calls, is_exhaustive=is_exhaustive)
        present = {change.layer: change for change in surrogate.changes}
        options = []
        for layer, forms in substitutes.items():
            options += [[form] for form in forms]
            if layer not in present:
                # Until every such layer has some substitute, there is no gradient to judge one by.
                surrogate = surrogate.with_changes(forms[:1])
            elif is_exhaustive and present[layer].kind == "secant" and not self._known_changes:
                # Finite differences call the layer twice for each channel at every step. In a long
                # search they have to earn that in a trial.
                surrogate = surrogate.with_changes(forms[:1])
                options.append([present[layer]])
        if is_exhaustive:
            options += by_layers.bypasses(calls)
        queries = _REFINING_SHARE * self._queries_left
        return trials.improve_greedily(surrogate, options, batch, queries)

    def _alternatives_to(self, layered: Landscape) -> list[Surrogate]:
        """Return the same surrogate with no layer left out, if any is, and those of way 6."""
        if layered.surrogate.faithful:
            return inline.candidates(layered, self._rows)
        whole = landscape_on(layered.surrogate.without_removals(), self._rows)
        alternatives = inline.candidates(whole, self._rows)
        if whole.has_gradients:
            alternatives.insert(0, whole.surrogate)
        return alternatives

    def _ranked(self, layered: Landscape, alternatives: list[Surrogate]) -> list[Landscape]:
        """Return the strongest landscapes, by as long a trial as the queries allow."""
        queries_per_descent = self._queries_left / ((len(alternatives) + 1) * len(self._rows))
        affordable_steps = queries_per_descent - self._problem.draws - _MEASURING_QUERIES
        steps = int(max(0, min(affordable_steps, trials.STEPS)))
        count = self._kept_landscapes
        # Changed layers are quicker to attack, which matters unless the effort is high. A
        # gradient that has misled already has no such advantage over another of the whole model.
        least_lead = _CLEAR_LEAD
        has_failed = self._misleading and not layered.surrogate.changes
        has_whole_rival = any(not surrogate.is_of_a_part for surrogate in alternatives)
        if self._effort is Effort.HIGH or (has_failed and has_whole_rival):
            least_lead = 0.0
        return trials.strongest(
            layered, alternatives, self._rows, steps=steps, count=count, least_lead=least_lead
        )

    def _with_softening(self, landscapes: list[Landscape]) -> list[Landscape]:
        if self._skips_extras:
            return landscapes
        is_thorough = self._effort is not Effort.LOW
        return [with_softening(landscape, unless_same=is_thorough) for landscape in landscapes]
