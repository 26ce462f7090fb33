"""What the counter-attack learns of a model on a few samples, and keeps for all later calls."""

from dataclasses import dataclass

from ...attacks import LayerChange, Problem, Surrogate
from ...attacks.surrogate import Inline
from ...attacks.surrogates import Effort, Landscape, choose_surrogates, obstacles_in
from ...core import Obstacle
from .screening import queries_per_sample, screen

_KEPT_LANDSCAPES = 2
_FAR_STEPS = 3  # In a trial, all samples that stay further from the boundary count alike.


@dataclass(frozen=True)
class _KeptLandscape:
    """A `Landscape` without its problem, so that it does not keep the user's model alive."""

    changes: tuple[LayerChange, ...]
    inline: Inline | None
    inset: bool
    has_gradients: bool
    temperature: float
    softens: bool

    @classmethod
    def of(cls, landscape: Landscape) -> "_KeptLandscape":
        surrogate = landscape.surrogate
        return cls(
            changes=surrogate.changes,
            inline=surrogate.inline,
            inset=surrogate.inset,
            has_gradients=landscape.has_gradients,
            temperature=landscape.temperature,
            softens=landscape.softens,
        )

    def on(self, problem: Problem) -> Landscape:
        surrogate = Surrogate(problem, self.changes, self.inline, inset=self.inset)
        return Landscape(surrogate, self.has_gradients, self.temperature, self.softens)


@dataclass(frozen=True)
class Survey:
    """The surrogates to attack, and what they say about the model.

    Attributes:
        landscapes: The strongest surrogate and, on a model with a gate or the like, the next one.
        inline_methods: What the surrogates do beyond changing layers, such as forcing a gate.
        trusts_margins: Whether the margins that the user's attack has left tell which samples are
            close to breaking.
        is_saturated: Whether the scores hardly move within the ball.
        obstacles: The lines of the model that the surrogates get past.
    """

    landscapes: list[_KeptLandscape]
    inline_methods: list[Inline]
    trusts_margins: bool
    is_saturated: bool
    obstacles: list[Obstacle]

    @classmethod
    def of(cls, problem: Problem, queries: int, *, misleading: bool) -> "Survey":
        """Choose the surrogates on all of the problem's samples, with at most so many queries.

        `misleading` says that the indicators distrust the model's own gradient.
        """
        last_query = problem.model.queries + queries
        choice = choose_surrogates(
            problem, problem.all_rows, Effort.LOW, queries=queries // 2, misleading=misleading
        )
        landscapes = [*choice.supplements, choice.best]
        affordable = [landscape for landscape in landscapes if landscape.surrogate.queries == 1]
        trial_queries = len(problem) * sum(
            queries_per_sample(tried.surrogate) for tried in affordable
        )
        queries_left = last_query - problem.model.queries
        if len(affordable) > 1 and not problem.random and trial_queries <= queries_left:
            affordable.sort(key=_trial)
        inline_methods = [tried.surrogate.inline for tried in landscapes if tried.surrogate.inline]
        strongest = affordable[0]
        is_hindered = inline_methods or strongest.surrogate.changes or choice.is_saturated
        margins_mislead = misleading or is_hindered
        return cls(
            landscapes=[_KeptLandscape.of(kept) for kept in affordable[:_KEPT_LANDSCAPES]],
            inline_methods=inline_methods,
            trusts_margins=not (margins_mislead and strongest.has_gradients),
            is_saturated=choice.is_saturated,
            obstacles=obstacles_in(problem, landscapes) if inline_methods else [],
        )

    @property
    def strongest(self) -> _KeptLandscape:
        return self.landscapes[0]

    @property
    def is_hindered(self) -> bool:
        """Whether the model's own gradient will not do."""
        strongest = self.strongest
        is_changed = bool(self.inline_methods or strongest.changes or strongest.inset)
        return is_changed or not strongest.has_gradients

    def landscapes_on(self, problem: Problem) -> list[Landscape]:
        """Return the landscapes for other samples on the same model."""
        return [kept.on(problem) for kept in self.landscapes]


def _trial(landscape: Landscape) -> tuple[float, float]:
    """Return how many samples survive a screening, and how far off they stay. Lower is better."""
    problem = landscape.surrogate.problem
    best_before = problem.best
    problem.best = best_before.select(problem.all_rows)
    steps = screen(landscape, problem).steps
    survivors = float(problem.best.robust.sum())
    problem.best = best_before
    return survivors, float(steps.clamp(0, _FAR_STEPS).sum())
