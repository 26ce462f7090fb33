"""Decides when the counter-attack spends an evaluation's budget, and on which survivors.

An evaluation arrives batch by batch, and nothing tells which batch is the last. So the queries
are released in instalments as survivors come, and never all of them. Most go to the survivors
with the lowest margins, which are the likeliest to break. A few farther ones are attacked too, so
that the report can estimate how many of the rest would break.

A call gets the same share of the remaining passes as of the queries in three cases: it is the first
to be attacked, the budget is raised, or most samples break. Otherwise a few passes are released
each time the number of samples has doubled. All are released if the call seems to be the last, or
if the user's attack is so long that the budget exceeds its *floor*, the limit for a short attack.
"""

import numpy as np

from ...core import Cost
from ..budget import QueryBudget
from .side_by_side import LEAST_PASSES

_HALF_RELEASED_AT = 25  # survivors
_FIRST_QUERIES = 300  # The first survivors get these, which are enough for a sample on any model.
_QUERIES_PER_SURVIVOR = 150  # at most, in one call
# A CPU's time goes by queries, so this share of the floor for each sample keeps a small evaluation
# of a sound model quick.
_FLOOR_PER_SAMPLE = 1 / 200
# These are shares of the floor's passes.
_FIRST_PASSES_SHARE = 0.25  # at least, for the first call that is attacked
_LATER_PASSES_SHARE = 0.125  # each time that the samples have grown by the factor below
_GROWTH = 2

# A call is promising if we break a sample in it, or if it has a near miss: a margin below this
# share of a typical input's. Other calls can draw on only a share of the budget.
_NEAR_MISS = 0.15
_UNPROMISING_SHARE = 0.6

# We stop once this share of the survivors has resisted us, and at least so many.
_RESISTING_SHARE = 1 / 3
_LEAST_RESISTING = 10

# We use only this share of the queries beyond the floor. So that the batches are not too small, we
# wait for an instalment that is a share of what has been spent.
_USED_ABOVE_FLOOR = 0.25
_LARGE_INSTALMENT = 0.5
_SMALL_INSTALMENT = 0.05  # if the budget is no more than its floor

_ONE_FAR_SAMPLE_IN = 4

# An epoch of a training run must show how far its accuracy fell. Once we have attacked so many and
# none has resisted, we sample all survivors, beginning with the farthest. Steps of the golden ratio
# cover small batches evenly.
_ALL_BROKEN = 3
_GOLDEN_RATIO = 0.618


class CounterAttackSchedule:
    """What one evaluation's counter-attack has spent and seen so far."""

    def __init__(self, budget: QueryBudget) -> None:
        self._budget = budget
        self._spent = 0
        self._reserved = Cost()
        self._passes_for_later = 0
        self._call_sizes: set[int] = set()
        self._seems_last = False  # This call is the first that is smaller than the others.
        self._samples = 0
        self._samples_at_attack = 0
        self._attacked = 0
        self._resisted = 0
        self._sampled = 0  # by steps of the golden ratio
        self._survivors = 0
        self._seen_margins: list[float] = []  # of all survivors that were ranked so far
        self._has_begun = False  # Some survivor has had its rounds, and was not just surveyed.
        self._queries_for_call = 0
        self._call_ends_at = 0
        self._is_promising = False

    def begin_call(self, margins: np.ndarray, clean_margins: np.ndarray) -> None:
        """Take the margins of a new call's survivors, and those of all its clean inputs."""
        is_waiting = self._samples > self._samples_at_attack
        self._seems_last = len(self._call_sizes) == 1 and len(clean_margins) < min(self._call_sizes)
        self._call_sizes.add(len(clean_margins))
        self._samples += len(clean_margins)
        self._survivors += len(margins)
        self._passes_for_later = 0
        self._queries_for_call = max(_FIRST_QUERIES, _QUERIES_PER_SURVIVOR * len(margins))
        self._call_ends_at = self._spent + self._queries_for_call
        typical_margin = np.sort(np.abs(clean_margins))[(len(clean_margins) - 1) // 2]
        has_near_miss = not (margins > _NEAR_MISS * typical_margin).all()
        self._is_promising = has_near_miss or (self._is_promising and is_waiting)

    def note_margins(self, margins: np.ndarray) -> None:
        """Take the margins, or what stands in for them, that rank this call's survivors."""
        self._seen_margins += margins.tolist()

    def expect_success(self) -> None:
        """Treat this call as promising, whatever its margins are."""
        self._is_promising = True

    @property
    def is_easy(self) -> bool:
        """Whether most of the samples that we have attacked have broken.

        An epoch of a training run has too few queries to find that out, so there we presume it.
        """
        if self._budget.is_shared and not self._attacked:
            return True
        return 2 * self._resisted < self._attacked

    @property
    def available(self) -> Cost:
        """How much may be spent now."""
        passes = self._budget.left.passes - self._passes_for_later
        return Cost(self._released_queries(), passes) - self._reserved

    def reserve(self, cost: Cost) -> None:
        """Keep so much out of what is available, in the place of any kept before."""
        self._reserved = cost

    def share_out_passes(self, least_passes: int) -> None:
        """Decide how many of the passes that are left this call has to leave to later ones.

        An attack on this model takes at least `least_passes`.
        """
        budget = self._budget
        if not self._has_begun and budget.left.passes < LEAST_PASSES:
            budget.is_raised = True  # Only an unusual model makes the probes take so many.
        passes = budget.left.passes
        share = self._released_queries() / max(1, self._usable_queries() - self._spent)
        is_same_call = self._samples == self._samples_at_attack
        if not self._has_begun or budget.is_raised:
            for_call = max(least_passes, share * passes, _FIRST_PASSES_SHARE * budget.floor.passes)
        elif self._seems_last or budget.limit.passes > budget.floor.passes:
            for_call = passes
        elif self.is_easy and (is_same_call or share * passes >= least_passes):
            for_call = max(least_passes, share * passes)
        elif self._samples >= _GROWTH * self._samples_at_attack:
            for_call = max(least_passes, _LATER_PASSES_SHARE * budget.floor.passes)
        else:
            for_call = 0
        for_later = int(passes - for_call)
        if for_later < least_passes and for_call:  # So few would serve no later call.
            for_later = 0
        if self._has_begun and not self._is_promising:  # The last ones wait for a near miss.
            for_later = max(for_later, least_passes)
        self._passes_for_later = for_later

    def _usable_queries(self) -> float:
        """Return the most queries that the counter-attack may use, with those already spent."""
        budget = self._budget
        unused = (1 - _USED_ABOVE_FLOOR) * (budget.limit.queries - budget.query_floor)
        return budget.left.queries + self._spent - unused

    def _released_queries(self) -> int:
        budget = self._budget
        total = self._usable_queries()
        if not self._is_promising:
            total *= _UNPROMISING_SHARE
        total *= self._survivors / (self._survivors + _HALF_RELEASED_AT)
        if not budget.is_raised and not self.is_easy:
            total = min(total, _FLOOR_PER_SAMPLE * self._samples * budget.thresholds.query_floor)
        released = int(total) - self._spent
        if not self._has_begun:
            first_queries = min(_FIRST_QUERIES, budget.left.queries)
            return min(max(released, first_queries), self._queries_for_call)
        is_above_floor = budget.limit.queries > budget.query_floor
        instalment = _LARGE_INSTALMENT if is_above_floor else _SMALL_INSTALMENT
        if released < min(budget.query_floor, instalment * self._spent):
            return 0
        return min(released, self._call_ends_at - self._spent)

    def choose(self, margins: np.ndarray, affordable: int) -> np.ndarray:
        """Flag the survivors to attack next, given their margins in ascending order."""
        is_chosen = np.zeros(len(margins), bool)
        may_resist = max(_LEAST_RESISTING, int(_RESISTING_SHARE * self._survivors))
        count = may_resist - self._resisted
        if self.is_easy:  # Then no more than half of them are expected to resist.
            count *= 2
        count = min(affordable, count)
        if count < 1 or not len(margins):
            return is_chosen
        if self._budget.is_shared and self._attacked >= _ALL_BROKEN and not self._resisted:
            numbers = np.arange(self._sampled, self._sampled + count)
            positions = len(margins) - 1 - np.floor(numbers * _GOLDEN_RATIO % 1 * len(margins))
            self._sampled += count
        else:
            positions = self._closest_and_some_farther(margins, count)
        is_chosen[positions.astype(int)] = True
        return is_chosen

    def _closest_and_some_farther(self, margins: np.ndarray, count: int) -> np.ndarray:
        """Return the positions of the lowest margins, and of others at ever wider gaps."""
        attacked_after = self._attacked + count
        far_count = attacked_after // _ONE_FAR_SAMPLE_IN - self._attacked // _ONE_FAR_SAMPLE_IN
        # A margin is close only beside those of all batches so far. So a batch with no near miss
        # leaves its queries to a later one.
        self._seen_margins.sort()
        highest_close = self._seen_margins[min(attacked_after, len(self._seen_margins)) - 1]
        close_count = min(count - far_count, int((margins <= highest_close).sum()))
        far_count = min(far_count, len(margins) - close_count)
        numbers = np.arange(far_count)
        exponents = (numbers + 1) / (far_count + 0.5)
        geometric = (close_count + 1) * (len(margins) / (close_count + 1)) ** exponents
        far_positions = np.maximum(geometric.astype(int) - 1, close_count + numbers)
        return np.concatenate([np.arange(close_count), far_positions])

    def spend(self, cost: Cost) -> None:
        """Charge a cost to the counter-attack and to the evaluation's budget."""
        self._spent += cost.queries
        self._budget.spent += cost

    def note_results(self, attacked: int, broken: int) -> None:
        """Note how many samples were attacked, and how many of those broke."""
        self._has_begun = True
        self._samples_at_attack = self._samples
        self._attacked += attacked
        self._resisted += attacked - broken
        if broken:
            self._is_promising = True
