"""Which rival each try of a sample aims at."""

import math

import numpy as np
from torch import Tensor

from ...attacks import Batch, Surrogate
from ...attacks.rivals import nearest_rivals, ranking_queries, rival_count
from ...core import beside, losses, on_host
from .state import State


class RivalOrder:
    """A sample's rivals are ranked by their gradients, and then by how close each attack came."""

    def __init__(self, surrogate: Surrogate, softness: float, state: State) -> None:
        self._surrogate, self._softness, self.count = surrogate, softness, rival_count(surrogate)
        shape, arrays = (len(surrogate.problem), self.count), state.arrays
        if any(arrays.get(name, np.empty(0)).shape != shape for name in ("rivals", "leads")):
            arrays |= {"rivals": np.full(shape, -1), "leads": np.full(shape, math.inf, np.float32)}
        self._rivals, self._leads = arrays["rivals"], arrays["leads"]

    def queries(self, rows: np.ndarray) -> int:
        """What `choose` takes for these rows, at most."""
        return len(self._unranked(rows)) * ranking_queries(self._surrogate)

    def choose(self, rows: np.ndarray, tries: np.ndarray, in_turn: bool) -> np.ndarray:
        """A class for each row. Unless they come `in_turn`, the nearer ones come more often."""
        problem = self._surrogate.problem
        problem.in_batches(self._rank, beside(self._unranked(rows), problem.all_rows))
        if in_turn:
            return self._rivals[rows, tries]
        turns = np.arange(1, tries.max() + 2)[:, None] * (np.arange(self.count) + 1)
        places = turns.argsort(None, kind="stable")[tries] % self.count
        columns = self._leads[rows].argsort(1, kind="stable")[np.arange(len(rows)), places]
        return self._rivals[rows, columns]

    def note(self, batch: Batch, scores: Tensor) -> None:
        """The surrogate's scores (n, classes) at the end of an attack on the batch's rivals."""
        assert batch.goal.rivals is not None
        rows, rivals = on_host(batch.rows), on_host(batch.goal.rivals)
        columns = (self._rivals[rows] == rivals[:, None]).argmax(1)
        leads = losses.logit_lead(scores, batch.goal, past_reject=True)
        np.fmin.at(self._leads, (rows, columns), on_host(leads))

    def _unranked(self, rows: np.ndarray) -> np.ndarray:
        return np.unique(rows[self._rivals[rows, 0] < 0])

    def _rank(self, batch: Batch) -> None:
        rivals = nearest_rivals(self._surrogate, batch, self._softness)
        self._rivals[on_host(batch.rows)] = on_host(rivals)
