"""How much work a search for the nearest adversarial examples does."""

from dataclasses import dataclass

from ..surrogates import ChosenSurrogates

# A step without a gradient stands for so many queries, since each of them gains little.
QUERIES_PER_BLIND_STEP = 5
_OTHER_QUERIES = 60  # for each sample, to choose surrogates, rank rivals and test the gradients
_SHARE_FOR_STEPS = 0.9  # of the remaining queries. The rest verifies points.
_SHARE_IF_RANDOM = 0.4  # There it takes many draws to verify a point.


@dataclass(frozen=True)
class SearchEffort:
    """The size of a search, for each sample.

    Attributes:
        steps: About how many steps it takes.
        steps_if_hindered: How many it takes if something stops or bends the model's gradient.
        most_draws: The most gradients that one step averages, on a random model.
        probes: Whether it tests the gradients against a random search.
        queries: If this is given, it takes as many steps as so many queries pay for.
    """

    steps: int
    steps_if_hindered: int
    most_draws: int
    probes: bool
    queries: int | None = None

    def steps_on(self, choice: ChosenSurrogates, draws: int) -> float:
        """Return the number of steps on these surrogates, if each averages so many gradients."""
        if self.queries is None:
            has_others = len(choice.landscapes) > 1 or bool(choice.supplements)
            return self.steps_if_hindered if has_others else self.steps
        queries_per_step = QUERIES_PER_BLIND_STEP
        if choice.best.has_gradients:
            surrogate = choice.best.surrogate
            queries_per_step = draws * surrogate.queries
            if surrogate.inset or not surrogate.faithful:  # The model itself scores each point too.
                queries_per_step += 1
        share = _SHARE_IF_RANDOM if choice.best.surrogate.problem.random else _SHARE_FOR_STEPS
        return max(1, share * (self.queries - _OTHER_QUERIES) / queries_per_step)


BRIEF = SearchEffort(steps=250, steps_if_hindered=250, most_draws=2, probes=False)
THOROUGH = SearchEffort(steps=800, steps_if_hindered=1600, most_draws=8, probes=True)
