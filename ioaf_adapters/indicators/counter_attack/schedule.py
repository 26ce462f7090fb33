"""When the counter-attack spends an evaluation's budget, and on which survivors."""

import numpy as np

from ..budget import Budget

# Nothing tells which batch is the last, so the budget is released as survivors come: half of it
# by this many, and never all. The first call gets enough rows for a sample on any model.
_HALF_SPENT_AT, _FIRST_ROWS, _ROWS_PER_SURVIVOR = 25, 300, 150
# Only this share of it goes to calls with no success of ours and no near miss, whose margin is
# below that share of a typical input's.
_UNPROMISING, _NEAR_MISS = 0.6, 0.15
_MISSES, _LEAST_MISSES = 1 / 3, 10  # we stop once this share of the survivors has resisted us
# In small batches a row takes three times as long as the attack's. So we use only this share of a
# budget beyond its floor, and wait for an instalment of that share of what has been spent.
_ABOVE_FLOOR, _LARGE_INSTALMENT = 0.25, 0.5
_SMALL_INSTALMENT = 0.05  # within the floor
_SPREAD = 4  # one in so many attacked samples represents the farther ones
# An epoch must show how far its accuracy fell. While none of so many has resisted, we sample all
# survivors, by steps of the golden ratio so that small batches are covered evenly too.
_ALL_BROKEN, _GOLDEN = 3, 0.618


class Schedule:
    def __init__(self, budget: Budget) -> None:
        self._budget, self._spent, self._attacked, self._missed = budget, 0, 0, 0
        self._margins: list[float] = []  # of all survivors so far
        self._call_ends_at, self._is_promising = 0, False

    def begin_call(self, margins: np.ndarray, clean_margins: np.ndarray) -> None:
        """From the margins of its survivors, and those of all its clean inputs."""
        self._margins += margins.tolist()
        self._call_ends_at = self._spent + max(_FIRST_ROWS, _ROWS_PER_SURVIVOR * len(margins))
        typical = np.sort(np.abs(clean_margins))[(len(clean_margins) - 1) // 2]
        self._is_promising = not (margins > _NEAR_MISS * typical).all()

    @property
    def rows(self) -> int:
        """How many may be sent now."""
        budget, seen, floor = self._budget, len(self._margins), self._budget.floor
        unused = (1 - _ABOVE_FLOOR) * (budget.limit - floor)
        whole = (budget.left + self._spent - unused) * (1 if self._is_promising else _UNPROMISING)
        released = int(whole * seen / (seen + _HALF_SPENT_AT)) - self._spent
        if not self._spent:
            released = max(released, min(_FIRST_ROWS, budget.left))
        share = _LARGE_INSTALMENT if budget.limit > floor else _SMALL_INSTALMENT
        if released < min(floor, share * self._spent):
            return 0
        return min(released, self._call_ends_at - self._spent)

    def choose(self, margins: np.ndarray, affordable: int, evenly: bool) -> np.ndarray:
        """Flags among a call's sorted margins: the closest, and others at ever wider gaps."""
        chosen, done, seen = np.zeros(len(margins), bool), self._attacked, self._margins
        count = min(affordable, max(_LEAST_MISSES, int(_MISSES * len(seen))) - self._missed)
        if count < 1 or not len(margins):
            return chosen
        if evenly:
            chosen[((np.arange(count) + 0.5) * len(margins) / count).astype(int)] = True
            return chosen
        if self._budget.is_shared and done >= _ALL_BROKEN and not self._missed:
            chosen[(np.arange(done, done + count) * _GOLDEN % 1 * len(margins)).astype(int)] = True
            return chosen
        spread = (done + count) // _SPREAD - done // _SPREAD
        seen.sort()  # a batch with no close miss leaves its rows to a later one
        close = min(count - spread, int((margins <= seen[min(done + count, len(seen)) - 1]).sum()))
        steps = np.arange(spread := min(spread, len(margins) - close))
        places = (close + 1) * (len(margins) / (close + 1)) ** ((steps + 1) / (spread + 0.5))
        chosen[:close] = chosen[np.maximum(places.astype(int) - 1, close + steps)] = True
        return chosen

    def spend(self, rows: int) -> None:
        self._spent += rows
        self._budget.spent += rows

    def count(self, attacked: int, broken: int) -> None:
        self._attacked += attacked
        self._missed += attacked - broken
        self._is_promising |= broken > 0
